"""The layers that are most sensitive get a higher precision."""

import copy

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit import Quantize
from lowerkit.quantize import flow
from lowerkit.quantize.metrics.measures import Sqnr
from lowerkit.quantize.mixed_precision import sensitivity
from quantized import WIDTH, linear, lower_both_ways, precisions


def branches(count, loud):
    """Return a sum of branches, of which one has most of the say."""
    gains = [30.0 if index == loud else 1.0 for index in range(count)]
    forward = lambda m, x: sum(fc(x).tanh() * gain for fc, gain in zip(m.fcs, gains, strict=True))
    return Fn(forward, fcs=nn.ModuleList(linear() for _ in range(count)))


@pytest.mark.parametrize("count", [12, 20], ids=["measured", "estimated"])
def test_8_bits_go_to_the_layer_that_gains_most(count):
    program, best, nearest = lower_both_ways(branches(count, loud=7), list(torch.randn(4, 64, WIDTH)), "int4")
    assert [place for place, one in enumerate(precisions(program)) if one != "int4"] == [7]
    assert best > nearest + 12


def test_a_layer_that_the_user_has_named_keeps_its_4_bits():
    batches = list(torch.randn(4, 64, WIDTH))
    program, _, _ = lower_both_ways(branches(12, loud=7), batches, "int4", overrides={"fcs.7": "int4"})
    assert precisions(program)[7] == "int4"


@pytest.mark.parametrize("mode", ["int8", "int8-dynamic", "int4"])
def test_estimated_sensitivities_are_close_to_measured_ones(mode, monkeypatch):
    model = nn.Sequential(*(part for _ in range(5) for part in (linear(), nn.ReLU(), nn.LayerNorm(WIDTH)))).eval()
    batches, found = list(torch.randn(2, 200, WIDTH)), []

    def compare(plan, *_):
        changes = [{op_id: precision} for op_id, precision in plan.precisions.items()]
        for most_measured in (0, 99):
            monkeypatch.setattr(sensitivity, "_MOST_MEASURED", most_measured)
            found.append(torch.tensor(sensitivity.find_sensitivities(plan, changes, plan.job.data.validation, Sqnr())))
        return {}, None

    monkeypatch.setattr(flow, "_mix_precisions", compare)
    lowerkit.lower(model, batches[0], quantize=Quantize(mode, rounding="nearest"), calibration=batches, verify=False)
    estimated, measured = found
    assert not torch.equal(estimated, measured)
    torch.testing.assert_close(estimated, measured, rtol=0.4, atol=0)


def test_a_model_from_inference_mode_is_ranked_and_left_as_it_was():
    with torch.inference_mode():
        model, batches = branches(20, loud=7).eval(), list(torch.randn(4, 64, WIDTH))
        before = copy.deepcopy(model.state_dict())
        program = lowerkit.lower(model, batches[0], quantize="int4", calibration=batches, verify=False)
    assert precisions(program)[7] == "int8-dynamic"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def with_loud_rows():
    """Return a model and batches in which a few rows are far larger than the others, so that no channel is to blame."""
    model = Fn(
        lambda m, x: m.b(m.norm(m.a(x))), a=nn.Linear(WIDTH, WIDTH, bias=False), norm=nn.LayerNorm(WIDTH), b=linear()
    )
    return model, list(torch.randn(4, 50, WIDTH) * torch.ones(50, 1).index_fill(0, torch.tensor(0), 40))


def test_static_int8_gives_a_range_for_each_row_to_only_the_layer_that_needs_it():
    program, best, nearest = lower_both_ways(*with_loud_rows(), "int8")
    assert precisions(program) == ["int8-dynamic", "int8"]
    assert "each row gets its own" in str(program.report)
    assert best > 30 > 15 > nearest


@pytest.mark.parametrize("pattern", ["a", "*"])
def test_a_layer_that_the_user_has_named_stays_static(pattern):
    model, batches = with_loud_rows()
    settings = Quantize("int8", overrides={pattern: "int8"})
    program = lowerkit.lower(model.eval(), batches[0], quantize=settings, calibration=batches, verify=False)
    assert precisions(program) == ["int8", "int8"]


def test_a_bound_tries_a_range_for_each_row_before_float():
    model, batches = with_loud_rows()
    program = lowerkit.lower(model.eval(), batches[0], quantize=Quantize("int8", min_sqnr=28), calibration=batches)
    assert precisions(program) == ["int8-dynamic", "int8"]
