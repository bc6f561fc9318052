import json

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from toy import Scaler

X = torch.ones(64, 64)


@pytest.fixture(scope="module")
def program():
    model = Fn(
        lambda m, x: m.head(x * 2) + m.calls.add_(1), head=nn.Sequential(nn.Tanh()), calls=nn.Buffer(torch.zeros(1))
    )
    return lowerkit.lower(model.eval(), X, [Scaler()])


def test_each_step_has_a_time_and_a_module_and_the_state_is_left_alone(program):
    program.reset()
    profile = program.profile(X)
    facts = json.loads(json.dumps(profile.to_dict()))
    steps = {step["name"]: step for step in facts["steps"]}
    assert (steps["aten.tanh.default"]["module"], steps["1 op on scaler"]["modules"]) == ("head.0", [""])
    assert all(step["ms"] > 0 for step in facts["steps"])
    assert {one["op"] for one in facts["fallbacks"]} == {"aten.tanh.default", "aten.add.Tensor"}
    assert facts["fallbacks"] == sorted(facts["fallbacks"], key=lambda one: -one["ms"])
    assert "simulated" in str(profile).splitlines()[0]
    torch.testing.assert_close(program(X), (X * 2).tanh() + 1)


def test_profiling_checks_its_arguments(program):
    with pytest.raises(lowerkit.LowerkitError, match="has shape"):
        program.profile(X[0])
    with pytest.raises(lowerkit.LowerkitError, match="no method 'decode'"):
        program.profile(X, method="decode")


@pytest.mark.parametrize("allowed", [["add", "TANH"], ["aten.add.Tensor", "head"], [torch.ops.aten.add, "h*"], "*"])
def test_the_gate_passes_within_its_bounds(program, allowed):
    assert program.report.check(allowed_fallbacks=allowed, max_bytes=len(program.buffer), max_error=1e-4) is None


def test_the_gate_lists_every_bound_that_is_broken(program):
    with pytest.raises(
        lowerkit.LowerkitError, match=r"fall back \(1\): aten.tanh.default in head.0 .*most allowed is 99"
    ):
        program.report.check(allowed_fallbacks=["add"], max_bytes=99)
    with pytest.raises(lowerkit.LowerkitError, match="max_bytes must be a number"):
        program.report.check(max_bytes="2MB")
    with pytest.raises(lowerkit.LowerkitError, match="not verified"):
        lowerkit.lower(nn.ReLU(), X, [], verify=False).report.check(max_error=1)
