"""Finite input gives PyTorch's result. NaN and infinity may not, and then verification steps in."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on

SIZES = [0, 1.2e-38, 1e-30, 1e-10, 1e-4, 0.5, 1, 1.0001, 10, 20, 50, 87, 88.5, 89, 104, 1e3, 12345.678, 1e6, 1e19, 3e38]
FINITE = torch.tensor([*SIZES, *(-size for size in SIZES)])
# docs/xnnpack.md states this limit. To cover the last 30% of the range would take a second logarithm.
LARGEST_FOR_A_LOGARITHM = 2.4e38
FUNCTIONS = {
    **{name: getattr(torch, name) for name in "ceil exp floor log log2 rsqrt sigmoid sqrt tanh trunc".split()},
    **{name: getattr(F, name) for name in "elu gelu hardsigmoid logsigmoid mish silu softplus".split()},
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "fractional power": lambda x: x**0.3,
    "sin": lambda x: x.clamp(-1e6, 1e6).sin(),
    "tiny bound": lambda x: x.clamp(min=1e-20).log(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_finite_input(name):
    function = FUNCTIONS[name]
    x = FINITE.clamp(max=LARGEST_FOR_A_LOGARITHM) if name in ("log", "log2", "tiny bound") else FINITE
    program = lowerkit.lower(Fn(function), x, verify=False)
    assert ops_on(program, "portable") == []
    # In float32, PyTorch's own gelu overflows at the largest value on some CPUs.
    torch.testing.assert_close(program(x), function(x.double()).float(), rtol=2e-5, atol=1e-6, equal_nan=True)


@pytest.mark.usefixtures("emulator")
def test_the_logarithm_of_infinity_is_infinite_on_arm():
    x = torch.tensor([0, 1, 1e38, torch.inf])
    assert ops_on(check(torch.log, x, backends=["xnnpack"], device="emulated:cortex-a76"), "portable") == []


def test_a_logarithm_is_demoted_if_the_inputs_go_past_its_limit():
    with pytest.warns(lowerkit.LowerkitWarning, match="aten.log"):
        assert ops_on(check(torch.log, FINITE, backends=["xnnpack"], verify=True), "portable") == ["log"]


def test_an_op_is_demoted_only_if_the_inputs_show_a_difference():
    def forward(x):
        return (x * 2).cumsum(0) + 1  # As a product with a triangle of ones, in which 0 * inf is NaN on any CPU.

    assert ops_on(check(forward, torch.rand(4), backends=["xnnpack"], verify=True), "portable") == []
    with pytest.warns(lowerkit.LowerkitWarning, match="aten.cumsum.*NaN or infinity"):
        program = check(forward, torch.tensor([1, 2, torch.inf]), backends=["xnnpack"], verify=True)
    assert ops_on(program, "portable") == ["cumsum"]


def test_a_norm_of_a_blank_image_is_not_blamed_for_the_drift_of_its_mean():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(8, 8), nn.SiLU(), nn.Conv2d(8, 8, 3), nn.GroupNorm(8, 8)]
    program = lowerkit.lower(nn.Sequential(*layers).eval(), torch.randn(1, 3, 128, 128))
    verification = program.report.to_dict()["verification"]
    assert (verification["status"], verification["demoted"], ops_on(program, "portable")) == ("passed", [], [])
    assert "zeros" in [call["label"] for call in verification["inputs"]]
