"""What `device=` finds and chooses on an emulated Arm core, which this host cannot."""

import platform
from dataclasses import replace

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, assert_agrees_in_apps, check, ops_on, trained
from lowerkit.files import user_cache
from lowerkit_xnnpack.arithmetic import log, sqrt
from lowerkit_xnnpack.ops import rule

A76 = "emulated:cortex-a76"
pytestmark = pytest.mark.usefixtures("emulator")


@pytest.fixture
def nothing_tuned_yet(monkeypatch):
    """The rest of the cache stays, since it holds the runner."""
    monkeypatch.setattr(user_cache, "read", lambda name: None)
    monkeypatch.setattr(user_cache, "write", lambda name, data: None)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault must not show on the host")
def test_a_planted_fault_that_shows_only_on_arm_is_found_and_cured(monkeypatch, tmp_path):
    """The planted rule takes the logarithm of a NaN for a negative input, which x86 passes on and Arm does not."""
    op = torch.ops.aten.log.default
    monkeypatch.setitem(rule._rules, op, replace(rule._rules[op], function=lambda x: log(sqrt(x)) * 2))
    model, x = Fn(lambda m, x: m.fc(x).log().nan_to_num(0) + 1, fc=nn.Linear(8, 8)).eval(), torch.randn(4, 8)

    on_host = lowerkit.lower(model, x)
    assert "log" in ops_on(on_host, "xnnpack")
    with pytest.raises(AssertionError, match="not close"):
        assert_agrees_in_apps(on_host, [[x]], [model(x)], device=A76)

    with pytest.warns(lowerkit.LowerkitWarning, match="aten.log.default .* was taken off xnnpack"):
        cured = lowerkit.lower(model, x, verify=lowerkit.Verify(reproducers=tmp_path), device=A76)
    assert [one["op"] for one in cured.report.to_dict()["verification"]["demoted"]] == ["aten.log.default"]
    assert "linear" in ops_on(cured, "xnnpack") and len(list(tmp_path.iterdir())) == 1
    assert_agrees_in_apps(cured, [[x]], [model(x)], device=A76)


@pytest.mark.usefixtures("nothing_tuned_yet")
@pytest.mark.parametrize(("core", "form"), [("cortex-a76", "Winograd 4x4"), ("sme2", "direct")])
def test_tuning_chooses_for_the_device_by_its_instructions(core, form):
    model = trained(nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()))
    tuned = [lowerkit.backend("xnnpack", tune=True, threads=4)]
    program = check(model, (1, 64, 16, 16), backends=tuned, device=f"emulated:{core}")
    [choice] = program.report.to_dict()["tuning"]
    assert (choice["chosen"], choice["threads"], "ms" in choice) == (form, 1, False)
    assert choice["instructions"][form] <= choice["instructions"]["direct"]
    [line] = [line for line in str(program.report).splitlines() if line.startswith("Tuned for an emulated")]
    assert line.endswith(" instructions")


@pytest.mark.parametrize(("function", "kernels"), [(torch.sqrt, 1), (torch.rsqrt, 1), (torch.log, 4)])
def test_a_root_is_one_kernel_and_a_logarithm_has_three_more_for_infinity(function, kernels):
    x = torch.tensor([0, 1e-30, 0.5, 1, 7, 1e38, -1])
    program = check(function, x, backends=["xnnpack"], device=A76)
    assert len(program.profile(x, device=A76).to_dict()["delegate_kernels"]) == kernels
