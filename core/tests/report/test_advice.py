"""The next step for a fallback follows from the kind of its decline, whatever words the reason has."""

import json
import re
from pathlib import Path
from typing import get_args

import pytest
import torch

import lowerkit
from harness import Fn
from lowerkit.backends.hookspecs import DeclineKind
from lowerkit.plugin import Decline, hookimpl
from lowerkit.report.advice import advise
from toy import Scaler, Toy

ROOT = Path(__file__).parents[3]
STORED = (Path(__file__).parents[1] / "released/report1.json").read_text(encoding="utf-8")
MISLEADING = "no rule for a dynamic torch.int64 in float, since it would only move data"
aten = torch.ops.aten


def next_step(kinds, backend="portable", reason=MISLEADING):
    return advise({"backend": backend, "reasons": dict.fromkeys(kinds, reason), "kinds": kinds}, "sort")


def test_each_kind_has_advice_of_its_own_and_a_row_in_the_manual():
    kinds = get_args(DeclineKind)
    assert len({next_step({"npu": kind}) for kind in kinds}) == len(kinds)
    manual = (ROOT / "docs/fallbacks.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == sorted(kinds)


def test_the_advice_names_the_backend_that_it_is_for():
    assert next_step({"npu": "missing_op", "cpu": "dtype"}).startswith("Compute this step in a dtype that cpu has")
    assert next_step({"npu": "demoted", "cpu": "dtype"}).startswith("Send the authors of npu")
    assert next_step({"npu": "no_gain", "cpu": "missing_op"}).endswith(
        "cpu has, or list another backend that takes it."
    )
    assert next_step({"npu": "missing_op"}, backend="cpu") == "Write sort with ops that npu has."
    assert next_step({"npu": "of a later release"}) == next_step({"npu": "limit"})


class Picky(Toy):
    """It claims `exp`, and gives it back when it compiles. It declines `sin` as a backend without kinds does."""

    def __init__(self):
        super().__init__([aten.exp.default, aten.tanh.default])

    @hookimpl
    def lowerkit_op_support(self, node):
        if node.target is aten.cos.default:
            return Decline("it is too wide", kind="wide")
        return Decline(MISLEADING, ()) if node.target is aten.sin.default else super().lowerkit_op_support(node)

    @hookimpl
    def lowerkit_compile(self, partitions):
        return {name: [Decline("it is too large", kind="partition")] * len(own) for name, own in partitions.items()}


def test_the_kind_reaches_the_report_from_every_stage():
    model = Fn(lambda x: x.sin().cos().exp().tanh().nonzero()).eval()
    with pytest.warns(lowerkit.LowerkitWarning, match="no kind 'wide'. The kinds: limit, "):
        report = lowerkit.lower(
            model, torch.ones(4), [lowerkit.backend(Picky(), skip="aten.tanh")], verify=False
        ).report
    kinds = {op["op"].split(".")[1]: op["kinds"]["toy"] for op in report.to_dict()["ops"]}
    assert kinds == {"sin": "limit", "cos": "bug", "exp": "partition", "tanh": "skipped", "nonzero": "size_from_data"}
    assert re.search(r"  sin .*\n    Next: Change what the reason names", str(report))


def test_in_a_report_without_kinds_a_fault_still_matters():
    facts = json.loads(STORED)
    assert "Fallbacks: 2 ops (harmless)" in str(lowerkit.Report(facts))
    facts["ops"][2]["reasons"] = {"xnnpack": "demoted by verification: it crashed"}
    assert "Next: Send the authors of xnnpack" in str(lowerkit.Report(facts))


def test_the_ops_of_a_check_are_no_fallbacks():
    def forward(x):
        torch._assert_async((x.abs() < 9).all(), "x is too large.")
        return x * 2

    program = lowerkit.lower(Fn(forward).eval(), torch.ones(4), [Scaler()], verify=False)
    profile = program.profile(torch.ones(4))
    text = str(program.report.with_profile(profile))
    assert "\nFallbacks: none\nChecks of each call: 1, as " in text and "is in fallbacks" not in text
    assert profile.to_dict()["fallbacks"] == [] and "Nothing fell back" in program.report.to_html()
