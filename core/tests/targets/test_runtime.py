"""`runtime=`, and the oldest release that a file needs. runtime_tests/ runs such files on the older wheels."""

from pathlib import Path

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, as_module, check, ops_on, raising
from lowerkit import LowerkitError
from lowerkit.devices.host import older_host
from lowerkit.runtime import plugins, reading
from lowerkit.targets.kernel_bugs import BROADCAST_RANK, CallTensor
from lowerkit.targets.oldest_runtime import find_oldest_runtime
from lowerkit.targets.releases import Release, list_kernels, read_runtime
from lowerkit.upstream import runtime
from older_releases import make_calls_that_meet_bugs
from toy import Scaler

X = torch.randn(3)
IMAGE = torch.randn(1, 2, 7, 7)
MEET_BUGS = make_calls_that_meet_bugs()


def oldest(program):
    return program.report.to_dict()["oldest_runtime"]


@pytest.mark.parametrize(
    ("given", "release", "wheel"),
    [
        (None, (1, 4), None),
        ("1.3", (1, 3), "1.3.1"),
        (1.3, (1, 3), "1.3.1"),
        (" V1.3.0 ", (1, 3), "1.3.1"),
        ("1.4.x", (1, 4), "1.4.1"),
        ("1.4.0", (1, 4), "1.4.0"),
    ],
)
def test_a_release_is_read_as_users_write_it(given, release, wheel):
    assert read_runtime(given) == (release, wheel)


@pytest.mark.parametrize("given", ["1.0", "0.7.0", "1.30", "2", "latest", "", True, (1, 3)])
def test_an_unknown_release_is_refused_with_the_list(given):
    with pytest.raises(LowerkitError, match=r"no runtime .* The choices: 1\.1, 1\.2, 1\.3, 1\.4, 1\.5, 1\.6"):
        lowerkit.lower(nn.ReLU(), X, [], runtime=given)


def test_the_table_has_the_kernels_of_the_installed_wheel():
    own = ("aten::", "dim_order_ops::", "et_copy::", "executorch_prim::")
    installed = {name.rstrip(".") for name in runtime.kernels() if name.startswith(own)}
    assert installed == list_kernels(Release.from_version(runtime.VERSION))


def test_a_kernel_is_used_only_from_its_release_on():
    old, default = (check(nn.AdaptiveAvgPool2d(3), IMAGE, backends=[], runtime=one) for one in ("1.2", None))
    assert oldest(old) == {"release": "1.1", "reasons": [], "unknown": []}
    assert "_adaptive_avg_pool2d" not in ops_on(old, "portable")
    line = "ExecuTorch 1.3 or newer, since it calls the kernel aten::_adaptive_avg_pool2d.out"
    assert f"Runtime: {line}" in str(default.report) and line in default.report.to_html()


def test_no_kernel_is_used_that_some_installed_release_lacks():
    program = lowerkit.lower(as_module(lambda x: x.cummin(0).values), X, [], verify=False, runtime="1.6")
    assert "aten::cummin.out" in list_kernels(Release(1, 6)) - reading.read(program.buffer, "").kernels


@pytest.mark.parametrize("name", ["mul", "resize", "softmax"])
def test_a_kernels_bug_is_avoided_for_the_releases_that_have_it(name):
    bug, function, inputs = MEET_BUGS[name]
    fixed = lowerkit.lower(as_module(function), inputs, [], verify=False, runtime=str(bug.fixed_in))
    assert oldest(fixed)["release"] == str(bug.fixed_in) and bug.symptom in oldest(fixed)["reasons"][0]
    assert oldest(check(function, *inputs, backends=[], runtime="1.3"))["release"] == "1.1"


@pytest.mark.parametrize(
    ("first", "second", "result", "shows"),
    [
        ([4, 5], [1, 1, 5], [1, 4, 5], True),
        ([1, 3, 4, 1], [3, 4, 5], [1, 3, 4, 5], True),
        (["n", "n"], ["b", 1, "n"], ["b", "n", "n"], True),
        ([4, 5], [2, 1, 5], [2, 4, 5], False),
        ([4, 5], [1, 4, 5], [1, 4, 5], False),
        ([4, 5], [1, 1, 1], [1, 4, 5], False),
        ([5], [1, 4, 5], [1, 4, 5], False),
        ([], [1, 4, 5], [1, 4, 5], False),
        ([3, 4, 5], [1, 1, 1, 5], [1, 3, 4, 5], False),
    ],
)
def test_which_broadcasts_meet_the_bug(first, second, result, shows):
    assert BROADCAST_RANK.shows([CallTensor(torch.float32, shape) for shape in (first, second, result)]) == shows


def test_an_op_that_only_a_later_release_runs_is_refused_with_that_release():
    with pytest.raises(LowerkitError, match=r'in ExecuTorch 1\.1 has no complex dtypes.* runs with runtime="1\.2"'):
        lowerkit.lower(as_module(torch.complex), (X, X + 1), [], verify=False, runtime="1.1")


def lower_with_scaler(monkeypatch, find_needs, **options):
    info = plugins.DelegateInfo("scaler", find_needs=find_needs)
    monkeypatch.setattr("lowerkit.targets.oldest_runtime.list_delegates", lambda: {"ScalerBackend": info})
    return lowerkit.lower(as_module(lambda x: x * 2), X, [Scaler()], verify=False, **options)


@pytest.mark.parametrize(
    ("find_needs", "cause"), [(None, "scaler has tried on no older release"), (raising(ValueError("odd")), "odd")]
)
def test_a_payload_that_cannot_be_read_leaves_the_release_unknown(monkeypatch, find_needs, cause):
    program = lower_with_scaler(monkeypatch, find_needs)
    assert cause in oldest(program)["unknown"][0]
    assert "Runtime: the oldest release cannot be known for the delegate ScalerBackend" in str(program.report)


def test_a_payload_for_a_later_release_is_refused(monkeypatch):
    with pytest.raises(LowerkitError, match=r'on ExecuTorch 1\.4, but needs 1\.6, since .* a new node.*runtime="1\.6"'):
        lower_with_scaler(monkeypatch, lambda _: {"a new node": (1, 6)})


def test_what_a_released_file_needs_is_read_from_its_contents():
    released = Path(__file__).parents[1] / "released"
    assert find_oldest_runtime((released / "format1.pte").read_bytes())["release"] == "1.1"


@pytest.fixture
def without_index(empty_cache, monkeypatch):
    """pip finds no package, and nothing is cached."""
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    older_host.install.cache_clear()
    yield empty_cache
    older_host.install.cache_clear()


@pytest.mark.parametrize("options", [{}, {"runtime": runtime.VERSION}, {"runtime": "1.3", "verify": False}], ids=str)
def test_nothing_is_downloaded_unless_an_older_release_is_to_be_verified(without_index, options):
    report = lowerkit.lower(nn.ReLU(), X, [], **options).report
    assert (f"Verified on {runtime.VERSION}" in str(report)) == options.get("verify", True)
    assert not (without_index / "runtimes").exists()


def test_a_wheel_that_cannot_be_had_is_explained(without_index):
    with pytest.raises(
        LowerkitError, match=r"(?s)needs executorch==1\.3\.1, which pip cannot .*No matching.*verify=False"
    ):
        lowerkit.lower(nn.ReLU(), X, [], device="host", runtime="1.3")
    assert not list(without_index.glob("runtimes/executorch*"))


def test_a_simulated_delegate_is_verified_on_the_installed_release(monkeypatch):
    monkeypatch.setattr(older_host, "install", lambda *_: Path())
    facts = lowerkit.lower(as_module(lambda x: x * 2), X, [Scaler()], runtime="1.3").report.to_dict()
    assert (facts["verification"]["status"], facts["verification"]["runtime"]) == ("passed", runtime.VERSION)
    assert "It has not run on ExecuTorch 1.3.1, whose wheel cannot simulate a delegate." in facts["notes"]


def test_the_emitter_of_each_installed_release_writes_the_same_instructions():
    """ExecuTorch 1.6 would write the state back before the `tanh`, and have the two sums share their `alpha`."""
    model = Fn(lambda m, x: (m.total.add_(x) + x).tanh(), total=nn.Buffer(torch.zeros(3)))
    [plan] = reading.parse(lowerkit.lower(model, X, [], verify=False).buffer)[0].execution_plan
    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    assert [plan.operators[call.op_index].name for call in calls] == [
        "aten::add",
        "aten::add",
        "aten::tanh",
        "aten::copy_",
    ]
    assert calls[0].args[2] != calls[1].args[2]
