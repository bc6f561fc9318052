"""The mode "auto". Its benchmarks are decided by a table here, so that no test depends on a clock."""

import json

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitError, Quantize
from lowerkit.devices.device import RunFailed, Timing
from lowerkit.devices.host.host import Host
from lowerkit.quantize import flow
from lowerkit.quantize.metrics.loss import compare_logits, overall_sqnr
from quantized import facts

BATCHES = list(torch.randn(12, 16, 128, generator=torch.Generator().manual_seed(0)))
UNSEEN = list(torch.randn(30, 16, 128, generator=torch.Generator().manual_seed(1)))


@pytest.fixture
def smaller_is_faster(monkeypatch):
    monkeypatch.setattr(Host, "benchmark", lambda self, ptes, *_: [Timing([], [len(pte) / 1e6]) for pte in ptes])


def mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 32)).eval()


def lower(model, calibration=BATCHES, **settings):
    return lowerkit.lower(model, BATCHES[0], quantize=Quantize("auto", **settings), calibration=calibration)


def outcomes(program):
    return {trial["mode"]: trial["outcome"] for trial in facts(program)["trials"]}


def chosen(program):
    [mode] = [mode for mode, outcome in outcomes(program).items() if outcome == "chosen"]
    return mode


@pytest.mark.usefixtures("smaller_is_faster")
@pytest.mark.parametrize(
    ("bound", "precisions"),
    [(10, {"int4"}), (21, {"int4", "int8-dynamic"}), (32, {"int8-dynamic"}), (43, {"fp16"}), (100, {"float32"})],
)
def test_it_takes_the_fastest_program_whose_bound_holds_on_unseen_inputs(bound, precisions):
    model = mlp()
    program = lower(model, min_sqnr=bound)
    assert {layer["precision"] for layer in facts(program)["layers"]} == precisions
    assert min(overall_sqnr(program(x), model(x)) for x in UNSEEN) >= bound
    assert ops_on(program, "portable") == []


def test_the_device_decides(monkeypatch):
    monkeypatch.setattr(Host, "benchmark", lambda self, ptes, *_: [Timing([], [1 / len(pte)]) for pte in ptes])
    assert chosen(lower(mlp())) == "float32"


def test_it_shows_what_it_tried_and_the_report_can_be_stored():
    program = lowerkit.lower(mlp(), BATCHES[0], quantize=" Auto", calibration=iter(BATCHES))
    trials = facts(program)["trials"]
    assert [trial["mode"] for trial in trials] == ["float32", "fp16", "int8-dynamic", "int8", "int4"]
    assert all(trial["ms"] > 0 and trial["size_bytes"] > 0 and "dB" in trial["accuracy"] for trial in trials)
    text = str(program.report)
    assert f"(auto chose {chosen(program)})" in text
    assert "Tried for forward, with min_sqnr=25 on 3 batches held out from calibration:" in text
    assert str(lowerkit.Report(json.loads(json.dumps(program.report.to_dict())))) == text
    assert "held out from calibration" in program.report.to_html()


def test_it_benchmarks_on_an_emulated_core(emulator):
    program = lowerkit.lower(mlp(), BATCHES[0], quantize="auto", device="emulated:cortex-a76")
    counts = {trial["mode"]: trial["instructions"] for trial in facts(program)["trials"] if "instructions" in trial}
    assert counts["int8-dynamic"] < counts["fp16"] < counts["float32"]
    assert counts[chosen(program)] < 1.04 * min(counts.values())


@pytest.mark.usefixtures("smaller_is_faster")
@pytest.mark.parametrize("count", [1, 2, 12])
def test_it_judges_on_no_batch_that_it_calibrates_on(count, monkeypatch):
    jobs, quantize = [], flow._mix_precisions
    monkeypatch.setattr(flow, "_mix_precisions", lambda plan, *a: jobs.append(plan.job) or quantize(plan, *a))
    lower(mlp(), BATCHES[:count])
    calibrated, judged = (
        {float(x.sum()) for [x] in one} for one in (jobs[0].data.calibration, jobs[0].data.validation)
    )
    assert judged
    assert calibrated.isdisjoint(judged)
    assert len(calibrated | judged) == count


@pytest.mark.usefixtures("smaller_is_faster")
def test_without_data_it_tries_the_modes_that_need_none():
    program = lower(mlp(), None)
    assert outcomes(program)["int8"] == "it needs calibration data"
    assert facts(program)["judged_on"] == "the example inputs"


def test_a_size_rules_out_faster_programs(monkeypatch):
    monkeypatch.setattr(Host, "benchmark", lambda self, ptes, *_: [Timing([], [1 / len(pte)]) for pte in ptes])
    program = lower(mlp(), min_sqnr=10, max_bytes=90_000)
    assert (chosen(program), outcomes(program)["int8"]) == ("int4", "it is too large")
    assert len(program.buffer) <= 90_000


@pytest.mark.usefixtures("smaller_is_faster")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_sqnr": 180}, r"cannot meet min_sqnr=180 .* best reached is float32, with an SQNR of 1[0-4]\d"),
        (
            {"min_sqnr": 60, "max_bytes": 130_000},
            r"best reached is int(4|8-dynamic), with an SQNR of [34]\d.* in 1[12]\d",
        ),
        ({"max_bytes": 1000}, r"in max_bytes=1000 .* smallest program is int4"),
    ],
)
def test_a_bound_that_cannot_be_met_is_an_error_with_the_best_reached(settings, message):
    with pytest.raises(LowerkitError, match=message):
        lower(mlp(), **settings)


@pytest.mark.usefixtures("smaller_is_faster")
def test_a_bound_on_the_kl_divergence():
    model = mlp()
    program = lower(model, max_kl=1e-4)
    assert compare_logits(*(torch.cat([run(x) for x in UNSEEN]) for run in (program, model))).kl < 1e-4
    assert "int8-dynamic" in {layer["precision"] for layer in facts(program)["layers"]}
    got = facts(program)["logits"]["output"]
    assert not got.pop("is_certain")
    on_example, on_data = (
        compare_logits(*(torch.cat([run(x) for x in xs]) for run in (program, model))) for xs in (BATCHES[:1], BATCHES)
    )
    assert got["kl"] == pytest.approx(max(on_example.kl, on_data.kl), rel=0.05)
    assert got["kl"] < got["worst_kl"] < 3 * got["kl"]
    assert "As logits, output has a KL divergence of" in str(program.report)


@pytest.mark.usefixtures("smaller_is_faster")
def test_the_users_metric_and_patterns_hold_in_each_mode():
    model = mlp()
    closeness = lambda quantized: overall_sqnr(quantized(UNSEEN[0]), model(UNSEEN[0]))
    program = lower(model, metric=closeness, min_metric=33, skip="0")
    assert [layer["precision"] for layer in facts(program)["layers"]] == ["float32", "int8-dynamic", "int8-dynamic"]


@pytest.mark.usefixtures("smaller_is_faster")
def test_each_method_gets_its_own_mode_and_the_size_is_that_of_all():
    def methods(**settings):
        rough, fine = (Quantize("auto", min_sqnr=bound, **settings) for bound in (10, 32))
        return {"rough": lowerkit.Method(mlp(), quantize=rough), "fine": lowerkit.Method(mlp(), quantize=fine)}

    report = lowerkit.lower(methods(), BATCHES[0]).report.to_dict()["quantization"]
    assert [one["layers"][0]["precision"] for one in report.values()] == ["int4", "int8-dynamic"]
    with pytest.raises(LowerkitError, match="each method keeps within it, but the whole program has"):
        lowerkit.lower(methods(max_bytes=150_000), BATCHES[0])


def test_a_program_that_crashes_is_passed_over(monkeypatch):
    def benchmark(self, ptes, *_):
        if len(ptes[1]) < 90_000:
            raise RunFailed("it was killed", 0)
        return [Timing([], [len(pte)]) for pte in ptes]

    monkeypatch.setattr(Host, "benchmark", benchmark)
    program = lower(mlp(), min_sqnr=10)
    assert (chosen(program), outcomes(program)["int4"]) == ("int8-dynamic", "its program failed: it was killed")


def test_a_model_without_weights_stays_in_float():
    assert chosen(lower(Fn(torch.relu).eval())) == "float32"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantize("auto", min_sqnr=20, max_kl=0.1), "give min_sqnr or max_kl, not both"),
        (lambda: Quantize("auto", max_bytes="20MB"), "max_bytes must be a number"),
        (lambda: Quantize("auto", max_kl=0), "max_kl must be above 0"),
        (lambda: Quantize("auto", min_sqnr=float("nan")), "min_sqnr must be a number"),
        (lambda: Quantize("int8", max_bytes=1e6), "max_bytes is for the mode 'auto'"),
        (lambda: Quantize("int4", rounding="gptq"), "rounding must be 'best' or 'nearest'"),
        (lambda: Quantize("int4", overrides={"0": "auto"}), "no quantization mode 'auto'"),
        (lambda: Quantize("auto", int8_inputs=True), "need the static mode"),
        (lambda: lower(nn.Sequential(mlp(), nn.Tanh()).eval(), max_kl=0.1), "max_kl needs an output of logits"),
        (lambda: lowerkit.lower(mlp(), BATCHES[0], [], quantize="auto"), "no backend can run quantize='auto'"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(LowerkitError, match=message):
        make()
