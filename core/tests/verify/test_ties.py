"""Among ties any choice is right, and so is the next level of a pixel. A fault beside them is still caught."""

import pytest
import torch
from torch.nn import functional as F

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitWarning, ir
from lowerkit.verify import derived
from planted import Planted, five_percent_more

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _few_draws(monkeypatch):
    monkeypatch.setattr(derived, "_MOST_DRAWS", 0)


def rounds_otherwise(y):
    return y * (1 + 2e-7 * torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))


def score(x):
    """Most scores are saturated, and so tied, on any input."""
    return (x[:, 0] * 3 + 12).tanh()


def best_rows(x):
    scores, places = score(x).topk(20)
    return x[places].sinh(), scores, (x[places, 1] > 1.5).long()


def suppressed(x):
    x = x[score(x) > 0.5]
    x = x[score(x).argsort(descending=True)]
    is_near = (x[:, None, 1] - x[None, :, 1]).abs() < 0.05
    return x[is_near.triu(1).sum(0) == 0].sinh()


TIED = {"topk": best_rows, "suppression": suppressed, "argmax": lambda x: x[score(x).argmax(0, keepdim=True)].sinh()}


def lower(function, x, backends):
    program = lowerkit.lower(Fn(function).eval(), x, backends)
    return program, program.report.to_dict()["verification"]


@pytest.mark.parametrize("name", TIED)
def test_ties_that_decide_every_value_are_no_fault_and_leave_no_doubt(name):
    program, facts = lower(TIED[name], torch.randn(64, 4), [Planted(aten.tanh.default, rounds_otherwise)])
    assert facts["status"] == "passed" and "tanh" in ops_on(program, "planted")
    assert facts["outputs"][0]["excused"] > 0 and facts["outputs"][0]["error"] < 1e-4
    assert not [note for note in program.report.to_dict()["notes"] if "not verified" in note]


def test_ties_hide_no_fault_in_what_is_picked():
    def fault(y):
        return five_percent_more(y) if y.dim() == 2 else rounds_otherwise(y)

    backend = Planted(lambda node: node.target in (aten.tanh.default, aten.sinh.default), fault)
    with pytest.warns(LowerkitWarning, match="sinh.* was taken off planted"):
        program, facts = lower(best_rows, torch.randn(64, 4), [backend])
    assert (facts["status"], ops_on(program, "planted")) == ("passed", ["tanh"])


def test_wrong_scores_are_no_tie():
    with pytest.warns(LowerkitWarning, match="taken off planted"):
        lower(lambda x: x[x[:, 0].tanh().topk(4).indices], torch.randn(64, 4), [Planted(aten.tanh.default, torch.neg)])


def brighter_by(levels):
    return lambda y: (y.int() + levels).clamp(max=255).to(torch.uint8)


def makes_bytes(node):
    is_rounding = node.target is aten._to_copy.default or "upsample" in str(node.target)
    return is_rounding and ir.value(node).dtype == torch.uint8


IMAGES = {
    "returned": (lambda x: (x.sigmoid() * 200).to(torch.uint8), lambda: torch.randn(1, 3, 8, 8)),
    "resized, and computed with": (
        lambda x: (F.interpolate(x, (5, 7), mode="bilinear") / 255).cumsum(-1),
        lambda: torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8),
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_one_level_of_an_image_is_no_fault(name):
    function, draw = IMAGES[name]
    program, facts = lower(function, draw(), [Planted(makes_bytes, brighter_by(1))])
    assert (facts["status"], len(ops_on(program, "planted"))) == ("passed", 1)


@pytest.mark.parametrize(("top", "levels"), [(200, 2), (1.9, 1)], ids=["two levels", "a mask"])
def test_more_than_that_is_one(top, levels):
    with pytest.warns(LowerkitWarning, match="taken off planted"):
        lower(
            lambda x: (x.sigmoid() * top).to(torch.uint8),
            torch.randn(8, 8),
            [Planted(makes_bytes, brighter_by(levels))],
        )
