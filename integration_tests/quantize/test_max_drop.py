"""A lowering that is calibrated on a DataLoader, and bound by the task's own measure."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lowerkit
from lowerkit import LowerkitError, LowerkitWarning, Method, Quantize
from quantized import facts, precisions

CLASSES = 8


class Fragile(nn.Module):
    """A sample's class is its largest feature. `middle` reads the features beside a value that is far larger."""

    def __init__(self, outlier=2000.0):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(32, size, bias=False) for size in (32, 32, CLASSES))
        self.register_buffer("offset", torch.zeros(32).index_fill(0, torch.tensor(31), outlier))
        for layer in (self.first, self.middle, self.last):
            nn.init.eye_(layer.weight)
        self.middle.weight.data[31] = 0

    def forward(self, x):
        # No backend has a sum along the batch in int8, so each layer has its own ranges.
        return self.last(self.middle(self.first(x).cumsum(0) + self.offset).cumsum(0))


def make_data(count):
    labels = torch.arange(count) % CLASSES
    return TensorDataset(torch.rand(count, 32) + 2 * nn.functional.one_hot(labels, 32), labels)


def lower(model, mode="int8", backend="xnnpack", count=400, **settings):
    data = make_data(count)
    quantize = Quantize(mode, validation=iter(DataLoader(data, 64, shuffle=True)), rounding="nearest", **settings)
    calibration = DataLoader(make_data(24), batch_size=7)
    return lowerkit.lower(model.eval(), data[:1][0], [backend], quantize=quantize, calibration=calibration), data


def top_1(program, data):
    return 100 * sum(int(program(x[None]).argmax() == label) for x, label in data) / len(data)


def test_without_a_bound_the_report_leads_with_the_loss():
    with pytest.warns(LowerkitWarning, match="mostly noise"):
        program, data = lower(Fragile())
    first, verdict, *_ = str(program.report).splitlines()
    assert first.startswith(f"On 400 samples, top-1 is {top_1(program, data):.2f}%, and the float model's is 100.00%")
    assert top_1(program, data) < 50 and verdict == "Not ready:"
    assert "set a bound with Quantize(max_drop=...)" in str(program.report)


@pytest.mark.parametrize("backend", ["xnnpack", pytest.param("nxp", marks=pytest.mark.long)])
def test_only_the_layer_that_loses_the_points_gets_more_bits(backend):
    program, data = lower(Fragile(), backend=backend, max_drop=1)
    report = program.report.to_dict()
    assert top_1(program, data) == report["evaluation"]["measures"][0]["value"] >= 99
    raised = [layer["module"] for layer in facts(program)["layers"] if "to meet max_drop=1" in layer["reason"]]
    assert set(raised) - {""} == {"middle"}  # NXP also has the sum before it in int8.
    assert not report["verification"]["demoted"]
    assert {op["backend"] for op in report["ops"] if op["precision"] == "int8" and "linear" in op["op"]} == {backend}


def test_the_search_scores_the_program_itself_and_not_its_simulation(monkeypatch):
    monkeypatch.setattr("lowerkit.quantize.plan.QuantizationPlan.make_function", None)
    assert precisions(lower(Fragile(), max_drop=1, count=40)[0]) == ["int8", "float32", "int8"]


def test_in_float16_the_bound_must_also_hold_for_the_errors_of_a_phone(monkeypatch):
    assert "fp16" in precisions(lower(Fragile(outlier=1), "fp16", max_drop=1, count=16)[0])
    spoil = lambda _self, _node, result: result.zero_()
    monkeypatch.setattr("lowerkit.float16.rounding.Float16Rounding.round_result", spoil)
    with pytest.raises(LowerkitError, match=r"max_drop=1 cannot be met: .* top-1 87\.50 points worse"):
        lower(Fragile(outlier=1), "fp16", max_drop=1, count=16)


def test_auto_takes_the_bound_in_the_place_of_its_own():
    program, data = lower(Fragile(), "auto", max_drop=1, count=40)
    assert top_1(program, data) == 100 and facts(program)["judged_on"] == "the validation data"
    assert "Tried for forward, with max_drop=1 on the validation data:\n  float32: no drop" in str(program.report)


@pytest.mark.parametrize(
    ("count", "caveats"),
    [(400, []), (40, ["max_drop=1 holds on 40 samples, which does not show", "its SQNR is"])],
    ids=["enough data", "little data"],
)
def test_the_tasks_measure_overrules_a_low_sqnr_if_its_interval_is_within_the_bound(count, caveats):
    program, _ = lower(Fragile(outlier=60), max_drop=1, count=count)
    reasons = [one for one in program.report.to_dict()["verdict"]["reasons"] if "fallbacks" not in one]
    assert precisions(program) == ["int8"] * 3 and facts(program)["sqnr_db"]["output"] < 27
    assert len(reasons) == len(caveats) and all(map(str.__contains__, reasons, caveats))


def test_a_finished_program_beyond_the_bound_is_not_ready(monkeypatch):
    monkeypatch.setattr("lowerkit.evaluation.validation.Validation.score", lambda *_: 0)
    with pytest.warns(LowerkitWarning) as caught:
        program, _ = lower(Fragile(), max_drop=1, count=40)
    assert any("where max_drop allows 1" in str(warning.message) for warning in caught)
    verdict = program.report.to_dict()["verdict"]
    assert verdict["status"] == "not ready" and "the finished program's top-1 is" in verdict["reasons"][0]


def test_faulty_validation_data_is_refused_before_anything_is_calibrated(monkeypatch):
    monkeypatch.setattr("lowerkit.driver.quantizing.quantize", None)
    model, x = Fragile().eval(), torch.rand(1, 32)
    with pytest.raises(LowerkitError, match="on call 0 of the validation data: the program has no class 9"):
        lowerkit.lower(model, x, quantize=Quantize("int8-dynamic", validation=[(x, 9)]))
    with pytest.raises(LowerkitError, match="validation is for one method of a model without a task"):
        lowerkit.lower({"a": Method(model), "b": Method(model)}, x, quantize=Quantize("int4", validation=[(x, 0)]))
