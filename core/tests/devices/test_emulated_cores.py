"""`device="emulated:..."`, on ExecuTorch's own kernels. The XNNPACK plugin's tests have the rest."""

import json

import pytest
import torch
from torch import nn
from torch.export import Dim

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError, Method
from lowerkit.devices import toolchain
from lowerkit.devices.device import RunFailed
from lowerkit.devices.emulated import CORES, Emulated, find_qemu
from lowerkit.devices.registry import open_device
from lowerkit.files import user_cache
from lowerkit.runtime.loaded import Loadable
from toy import Scaler

A76 = "emulated:cortex-a76"
X = torch.randn(4, 8)


def verification(program):
    return program.report.to_dict()["verification"]


@pytest.mark.usefixtures("emulator")
class TestWithTheTools:
    @pytest.mark.parametrize("core", CORES)
    def test_each_core_verifies_and_the_report_names_it(self, core):
        program = lowerkit.lower(nn.Linear(8, 2), X, [], device=f" Emulated:{core.upper().replace('-', '_')}")
        assert (verification(program)["status"], verification(program)["device"]) == ("passed", f"emulated:{core}")
        assert f"on emulated:{core})" in str(program.report)

    def test_only_the_newer_cores_add_in_float16(self):
        with open_device("emulated:cortex-a53") as old, open_device(A76) as new:
            assert (old.cpu.adds_in_float16, new.cpu.adds_in_float16) == (False, True)

    def test_every_kind_of_input_and_result_crosses_over(self):
        def forward(image, flags, ids, half, count, scale, nothing, switch, empty):
            ids.add_(count)
            return image * scale, ~flags, ids.sum(), half.bfloat16(), empty + 1, image.shape[0], nothing, switch, 0.5

        image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        inputs = (
            image,
            torch.rand(3) > 0.5,
            torch.arange(3),
            torch.randn(2).half(),
            3,
            1.5,
            None,
            True,
            torch.ones(0, 2),
        )
        shapes = (({0: Dim("batch", max=4)}, *[None] * 8),)
        program = check(forward, *inputs, backends=[], dynamic_shapes=shapes, verify=True, device=A76)
        assert (verification(program)["status"], verification(program)["demoted"]) == ("passed", [])

    def test_methods_share_their_state(self):
        total = nn.Buffer(torch.ones(4, 8))
        methods = {
            "add": Method(Fn(lambda m, x: m.total.add_(x) * 2, total=total), X),
            "read": Method(Fn(lambda m: m.total * 1, total=total), ()),
        }
        assert verification(lowerkit.lower(methods, backends=[], device=A76))["status"] == "passed"

    def test_a_profile_counts_instructions_and_never_speaks_of_time(self):
        def profile(rows):
            x = torch.ones(rows, 64)
            return lowerkit.lower(nn.Sequential(nn.Tanh()), x, [], verify=False).profile(x, device=A76)

        small, large = profile(100), profile(1000)
        facts = json.loads(json.dumps(large.to_dict()))
        assert 9 < facts["instructions"] / small.to_dict()["instructions"] < 10
        assert facts["instructions"] == profile(1000).to_dict()["instructions"]
        [step] = facts["steps"]
        assert (step["module"], step["instructions"]) == ("0", pytest.approx(facts["instructions"], rel=0.1))
        assert large.latency_ms is None and facts["load_instructions"] > 0
        assert 'ms"' not in json.dumps(facts) and " ms" not in str(large) and "Latency" not in str(large)

    def test_a_failed_call_is_the_programs_fault_and_the_device_goes_on(self):
        program = Loadable(lowerkit.lower(nn.Embedding(4, 2), torch.tensor([1]), [], verify=False).buffer)
        good, bad = ("forward", [torch.tensor([1])]), ("forward", [torch.tensor([9])])
        with open_device(A76) as device:
            with pytest.raises(RunFailed, match="Calling forward failed") as failure:
                device.run(program, [good, bad], 60)
            assert failure.value.call == 1
            assert len(device.run(program, [good], 60)) == 1

    def test_a_call_that_takes_too_long_is_stopped(self, monkeypatch):
        x = torch.randn(1500, 1500)
        program = Loadable(lowerkit.lower(Fn(lambda x: x @ x @ x), x, [], verify=False).buffer)
        monkeypatch.setattr(Emulated, "slowdown", 1)
        with open_device(A76) as device, pytest.raises(RunFailed, match="time limit"):
            device.run(program, [("forward", [x])], 1)

    def test_a_delegate_that_only_the_host_can_simulate_is_refused(self):
        with pytest.raises(LowerkitError, match=f"{A76} lacks the delegate ScalerBackend"):
            lowerkit.lower(Fn(lambda x: x * 2), X, [Scaler()], device=A76)


def test_by_default_the_report_names_the_host_and_without_verification_nothing():
    assert verification(lowerkit.lower(nn.ReLU(), X, []))["device"] == "host"
    assert verification(lowerkit.lower(nn.ReLU(), X, [], verify=False, device=A76))["device"] is None


@pytest.mark.parametrize("name", ["cuda", "cortex-a76", "emulated:", "emulated:cortex-m4", "host:1", "", 3])
def test_an_unknown_device_gets_the_choices(name):
    with pytest.raises(LowerkitError, match=r"The choices: .*cortex-a76"):
        lowerkit.lower(nn.ReLU(), X, [], device=name)


def test_a_models_own_argument_may_be_named_device():
    class Model(nn.Module):
        def forward(self, x, device):
            return x + device

    assert lowerkit.lower(Model(), (X, X), [], verify=False).profile(X, device=X).to_dict()["device"] == "host"


def put_qemu_in(folder, version, usage="-plugin QEMU_PLUGIN", status=0):
    """Write a script that answers as QEMU does when it is asked for its version or its usage."""
    folder.mkdir(parents=True, exist_ok=True)
    script = folder / "qemu-aarch64"
    answer = f'if [ "$1" = -h ]; then echo "-cpu {usage}"; else echo qemu-aarch64 version {version}; fi'
    script.write_text(f"#!/bin/sh\n{answer}\nexit {status}\n")
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize(
    ("cached", "on_the_path", "is_cached_taken"),
    [
        (["10.2.2"], ["10.2.0", ""], True),
        (["10.2.2"], ["11.1.0"], True),
        (["10.2.2"], ["10.1.0"], True),
        (["11.1.0"], ["11.0.1"], False),
        (["10.2.2", "", 127], ["10.1.0"], False),
    ],
)
def test_the_cached_qemu_is_taken_if_it_will_do(
    tmp_path, empty_cache, monkeypatch, cached, on_the_path, is_cached_taken
):
    own, other = put_qemu_in(empty_cache / "qemu/bin", *cached), put_qemu_in(tmp_path, *on_the_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_qemu() == (own if is_cached_taken else other)


@pytest.mark.parametrize(
    ("qemu", "advice"),
    [
        (None, "not on the PATH. Install it with: micromamba create .*qemu-execve-aarch64"),
        (["7.2.0"], "qemu-aarch64 is older. Install it with: micromamba"),
        (
            ["11.1.0"],
            "from 10.1 to 11.0 .*qemu-aarch64 is 11.1, whose plugin API lowerkit lacks. Install it with: micro",
        ),
        (["10.2.2", ""], "loads plugins, and .*qemu-aarch64 was built without them.* Install it with: micromamba"),
        (["10.2.2"], "apt-get install g\\+\\+-aarch64-linux-gnu"),
    ],
)
@pytest.mark.usefixtures("empty_cache")
def test_a_missing_tool_gets_the_command_that_installs_it(tmp_path, monkeypatch, qemu, advice):
    if qemu:
        put_qemu_in(tmp_path, *qemu)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "_is_this_host", lambda machine: False)
    with pytest.raises(LowerkitError, match=advice):
        lowerkit.lower(nn.ReLU(), X, [], device=A76)


def test_a_cached_folder_is_made_once_and_not_left_half_filled(empty_cache):
    fills = []

    def provide():
        return user_cache.provide_folder("tools/one", lambda folder: fills.append((folder / "a").write_text("whole")))

    with pytest.raises(LowerkitError, match="cannot write tools/one"):
        user_cache.provide_folder("tools/one", lambda folder: (folder / "missing").read_text())
    assert (provide(), provide(), len(fills)) == (empty_cache / "tools/one", empty_cache / "tools/one", 1)


def test_a_folder_is_provided_even_if_the_cache_cannot_be_written(empty_cache):
    empty_cache.write_text("")
    folder = user_cache.provide_folder("tools/one", lambda folder: (folder / "a").write_text("whole"))
    assert (folder / "a").read_text() == "whole"


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sample_resizes_its_result_on_arm_too(align_corners):
    def call(height, width):
        return (2, 3, height, width), torch.rand(2, width, 5, 2) * 3.2 - 1.6

    height, width = Dim("height", max=9), Dim("width", max=9)
    options = {"more": [call(1, 7), call(9, 1)], "dynamic_shapes": (({2: height, 3: width}, {1: width}),)}
    function = lambda x, grid: nn.functional.grid_sample(x, grid, align_corners=align_corners)
    check(function, *call(4, 6), backends=[], device=A76, **options)
