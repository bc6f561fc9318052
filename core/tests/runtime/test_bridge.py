"""A delegate that the runtime lacks runs from the saved bytes, through its plugin's simulator."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, check, ops_on
from lowerkit.plugin import Simulation
from lowerkit.runtime import bridge_library
from toy import Scaler, simulate

compile_once = functools.cache(bridge_library._compile)


def test_it_is_verified_and_called_simulated():
    axes = [({0: Dim("rows", max=9)},)]
    program = check(
        lambda x: (x * -2.5).sin() * 3, (4, 3), backends=[Scaler()], more=[[(7, 3)]], verify=True, dynamic_shapes=axes
    )
    assert ops_on(program, "scaler") == ["mul", "mul"]
    assert program.report.to_dict()["verification"]["runners"] == {"scaler": "simulated"}
    assert "scaler: simulated" in str(program.report)


def test_branches():
    def forward(x):
        return torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y * -3, (x,))

    program = check(forward, torch.ones(3), backends=[Scaler()], more=[[-torch.ones(3)]], verify=True)
    assert ops_on(program, "scaler") == ["mul", "mul"]


def test_state_and_several_methods():
    owner = nn.Module()
    owner.register_buffer("total", torch.ones(2))
    add, read = Fn(lambda m, x: m.a.total.add_(x * 2) + 0, a=owner), Fn(lambda m, x: m.a.total * 5 + x, a=owner)
    program = lowerkit.lower({"add": add, "read": read}, torch.ones(2), [Scaler()])
    program["add"](torch.ones(2))
    assert program["read"](torch.zeros(2)).tolist() == [15, 15]
    program.reset()
    assert program["read"](torch.zeros(2)).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda inputs: 1 / 0, "ZeroDivisionError"),
        (lambda inputs: [torch.ones(99)], r"returned torch.float32 \[99\].*room for torch.float32 \[3\]"),
        (lambda inputs: [inputs[0].double()], "returned torch.float64"),
    ],
)
def test_a_fault_in_a_simulator_reaches_the_caller(run, message):
    program = lowerkit.lower(
        Fn(lambda x: x * 2), torch.ones(3), [Scaler(lambda blob: Simulation(1, run))], verify=False
    )
    for _ in range(2):
        with pytest.raises(lowerkit.LowerkitError, match=message):
            program(torch.ones(3))


@pytest.mark.slow
def test_an_op_whose_simulator_fails_to_load_is_demoted():
    def picky(blob):
        return blob.named_data("no such key") if blob.compile_specs["sign"] else simulate(blob)

    with pytest.warns(lowerkit.LowerkitWarning, match="does not load.*no such key"):
        program = check(lambda x: (x * -2).sin() * 3, (3,), backends=[Scaler(picky)], verify=True)
    assert ops_on(program, "portable") == ["mul", "sin"]


def test_loading_without_the_plugin_names_its_package():
    program = lowerkit.lower(Fn(lambda x: x * 2), torch.ones(3), [Scaler()], verify=False)
    program(torch.ones(3))  # The bridge now has the id, which must not pass for a built-in one.
    with pytest.raises(lowerkit.LowerkitError, match=r"ScalerBackend.*lowerkit-scaler"):
        lowerkit.load(program.buffer)


@pytest.mark.slow
def test_without_a_compiler_lowering_works_and_says_what_to_install(tmp_path):
    code = "import lowerkit, torch, toy, harness; "
    code += "print(lowerkit.lower(harness.Fn(lambda x: x * 2), torch.ones(3), [toy.Scaler()]).report)"
    changed = {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | changed, capture_output=True, text=True)
    assert done.stdout.startswith("Not ready")
    assert "LowerkitWarning" in done.stderr
    assert "Install g++" in done.stderr


@pytest.fixture
def builds(empty_cache, monkeypatch):
    """Return a list that gains an item each time that the library is built. The compiler itself runs once at most."""
    code, builds = compile_once(), []
    monkeypatch.setattr(bridge_library, "_compile", lambda: builds.append(code) or code)
    return builds


@pytest.mark.parametrize("pattern", ["*.so", "*.sha256"])
@pytest.mark.parametrize(
    "spoil",
    [lambda code: code[: len(code) // 4], lambda code: b"", lambda code: code[:20] + bytes(len(code) - 20)],
    ids=["cut short", "empty", "zeros"],
)
def test_a_damaged_library_is_built_again_and_harms_no_process_that_has_loaded_it(builds, empty_cache, pattern, spoil):
    earlier = bridge_library.load_library()
    [cached] = empty_cache.glob(pattern)
    cached.write_bytes(spoil(cached.read_bytes()))
    libraries = [earlier, bridge_library.load_library(), bridge_library.load_library()]
    assert all(library.lowerkit_register for library in libraries)
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_is_done_without(builds, empty_cache):
    empty_cache.write_text("a file is in the way")
    assert bridge_library.load_library().lowerkit_register
    assert len(builds) == 1
