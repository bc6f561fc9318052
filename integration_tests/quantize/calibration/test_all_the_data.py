"""The ranges, the bounds and the verdict rest on all the calibration data, in whatever order it comes."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitWarning, Quantize, Verify
from lowerkit.quantize.metrics.loss import overall_sqnr
from quantized import facts


def verdict(program):
    found = program.report.to_dict()["verdict"]
    return found["status"], " ".join(found["reasons"])


def linear(inputs=32, outputs=32):
    return nn.Linear(inputs, outputs, bias=False).eval()


def with_one_faint_batch(factor):
    return [torch.randn(4, 32) * (factor if place == 137 else 1) for place in range(150)]


def test_the_verdict_names_one_odd_batch_of_a_generator_and_runs_the_program_on_it():
    model, batches = linear(), with_one_faint_batch(0.003)
    with pytest.warns(LowerkitWarning, match="on calibration batch 137, so it is mostly noise"):
        program = lowerkit.lower(model, batches[0], quantize="int8", calibration=iter(batches))
    assert verdict(program)[0] == "not ready" and ops_on(program, "portable") == []
    assert facts(program)["sqnr_db"]["output"] == pytest.approx(
        overall_sqnr(program(batches[137]), model(batches[137])), abs=1
    )
    assert "calibration batch 137" in [call["label"] for call in program.report.to_dict()["verification"]["inputs"]]


@pytest.mark.parametrize("mode", ["int8", "auto"])
def test_a_bound_holds_on_every_batch(mode):
    model, batches = linear(), with_one_faint_batch(0.05)
    program = lowerkit.lower(model, batches[0], quantize=Quantize(mode, min_sqnr=32), calibration=batches)
    assert min(overall_sqnr(program(x), model(x)) for x in batches) >= 32
    assert verdict(program) == ("ready", "")


def test_rounding_learns_from_the_end_of_sorted_data():
    model, kinds = linear(64), torch.randn(2, 3, 64)
    batches = [torch.randn(8, 3) @ kinds[int(place >= 130)] for place in range(200)]
    program = lowerkit.lower(model, batches[0], quantize="int4", calibration=batches, verify=False)
    first, last = (overall_sqnr(program(x), model(x)) for x in (batches[0], batches[-1]))
    assert last > first - 4 > 24


def test_a_single_number_that_happens_to_lie_near_zero_is_not_taken_for_noise():
    batches = list(torch.randn(200, 1, 32))
    program = lowerkit.lower(linear(outputs=1), batches[0], quantize="int8-dynamic", calibration=batches)
    assert facts(program)["sqnr_db"]["output"] < 9 and verdict(program)[0] == "ready with caveats"


def test_detections_that_near_ties_have_reordered_are_not_taken_for_noise():
    model = Fn(lambda m, x: x[m.fc(x)[:, 0].topk(100).indices], fc=linear()).eval()
    batches = list(torch.randn(3, 512, 32))
    program = lowerkit.lower(model, batches[0], quantize="int8", calibration=batches)
    assert facts(program)["sqnr_db"]["output"] < 9 and verdict(program)[0] == "ready with caveats"


X, Y = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("mode", "example", "calibration", "named"),
    [
        ("fp16", X, None, "one example"),
        ("int8", X, [X, X.clone()], "one example"),
        ("int8-dynamic", X[:1], [Y[:1]], "2 rows of data"),
        ("int4", torch.zeros(4, 32), None, "constant inputs"),
        ("auto", torch.zeros(4, 32), None, "constant inputs"),
    ],
)
def test_a_loss_that_was_measured_on_too_little_is_a_caveat(mode, example, calibration, named):
    settings = Quantize(mode, overrides={"*": "int8-dynamic"}) if mode == "auto" else mode
    status, reasons = verdict(lowerkit.lower(linear(), example, quantize=settings, calibration=calibration))
    assert status == "ready with caveats" and f"was measured only on {named}" in reasons


def test_further_inputs_are_enough_and_an_example_of_zeros_is_then_not_judged():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), linear()).eval()
    nn.init.constant_(model[0].bias, 1e-3)  # On zeros, its result is far under one step.
    batches = list(torch.randn(16, 4, 32))
    verify = Verify(inputs=batches[:2])
    program = lowerkit.lower(model, torch.zeros(4, 32), quantize="int8", calibration=batches, verify=verify)
    assert verdict(program) == ("ready", "")
    assert facts(program)["measured_on"].startswith("Verify.inputs and on 16 batches of calibration data")


def test_a_missing_value_may_be_nan_if_the_model_replaces_it():
    model = Fn(lambda m, x: m.fc(torch.where(x.isnan(), 0, x)), fc=linear()).eval()
    batches = list(torch.randn(4, 8, 32).masked_fill(torch.rand(4, 8, 32) < 0.2, torch.nan))
    program = lowerkit.lower(model, batches[0], quantize="int8", calibration=batches)
    assert [layer["precision"] for layer in facts(program)["layers"]] == ["int8"]
    assert "linear" in ops_on(program, "xnnpack") and overall_sqnr(program(batches[1]), model(batches[1])) > 30


def test_a_check_that_only_quantization_breaks_is_named_and_no_op_is_searched_for():
    def forward(m, x):
        y = m.fc(x)
        assert (y - x).abs().max() < 1e-5, "the layer must be the identity"
        return y

    model = Fn(forward, fc=linear()).eval()
    nn.init.eye_(model.fc.weight)
    with pytest.raises(lowerkit.LowerkitError, match=r"quantization makes a check .* must be the identity"):
        lowerkit.lower(model, X, quantize="int8-dynamic")
