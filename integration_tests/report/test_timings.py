"""`lower` times a method whose fallbacks may be slow, so that the report gives their cost without a profile."""

import json
import re

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn


def lower(model, *inputs, **options):
    return lowerkit.lower(model.eval(), inputs, **options).report


def test_a_fallback_with_no_arithmetic_is_named_with_its_measured_cost():
    model = Fn(lambda m, x, index: m.fc(x.gather(1, index)), fc=nn.Linear(256, 4))
    report = lower(model, torch.randn(512, 256), torch.randint(256, (512, 256)))
    facts = report.to_dict()
    [gather] = [op for op in facts["ops"] if op["backend"] == "portable"]
    [step] = [step for step in facts["timings"]["forward"]["steps"] if step["instruction"] == gather["instruction"]]
    assert facts["delegated_share"] == 1
    shown = re.search(r"Measured: gather takes ([\d.]+) ms, ", str(report))
    assert float(shown[1]) == pytest.approx(step["ms"], rel=0.01)
    assert f"of the time, or {shown[1]} ms" in report.to_html()
    assert str(lowerkit.Report(json.loads(json.dumps(facts)))) == str(report)


def test_the_kernels_in_a_loop_count_for_the_one_op_that_has_a_loop():
    model = Fn(lambda x, index, values: x.scatter_reduce(0, index, values, "prod"))
    report = lower(model, torch.randn(5000), torch.randint(5000, (20000,)), torch.rand(20000), backends=[])
    assert re.search(r"Measured: scatter_reduce takes [\d.]+ ms, 100% of a call", str(report))


@pytest.mark.parametrize(("size", "verify"), [(8, True), (512, False)])
def test_a_program_is_not_timed_if_its_fallbacks_are_small_or_it_is_not_to_be_run(size, verify):
    report = lower(Fn(torch.atan), torch.randn(size, size), verify=verify)
    assert report.to_dict()["timings"] == {}
    assert "Measured" not in str(report)
