"""A Python branch on a size, of which both sides are valid, becomes a `cond`."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on
from lowerkit import LowerkitError

N = Dim("n", max=12)


def with_positive_rows(count):
    return torch.rand(12, 3) * torch.where(torch.randperm(12) < count, 1, -1)[:, None]


def keep_the_best(rows):
    if rows.shape[0] > 4:
        rows = rows[rows[:, 1].topk(4).indices]
    return rows * 2


def three_ways(rows):
    if len(rows) > 8:
        return rows[:8].sum(0)
    return rows.flatten()[:3] if len(rows) == 3 else rows.sum(0) - rows.shape[0]


def select_again(rows):
    if rows.numel() > 9:
        large = rows[rows[:, 1] > 0.2]
        return large[:, :2] if large.shape[0] > 5 else large + 1
    return -rows


BRANCHES = {"fewer rows": keep_the_best, "three ways": three_ways, "a selection on one side": select_again}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_from_data(name):
    more = [[with_positive_rows(count)] for count in (0, 1, 3, 4, 5, 9, 12)]
    program = check(lambda x: BRANCHES[name](x[x.sin()[:, 0] > 0]), with_positive_rows(6), more=more, backends=[])
    assert "cond" in ops_on(program, "portable")
    assert ops_on(program, "portable").count("sin") == 1


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_dim(name):
    more, shapes = [[torch.rand(count, 3)] for count in (1, 3, 4, 5, 9, 12)], (({0: N},),)
    program = check(BRANCHES[name], torch.rand(6, 3), more=more, backends=[], dynamic_shapes=shapes, verify=True)
    assert program.report.to_dict()["methods"]["forward"]["inputs"][0]["bounds"][0] == [1, 12]


@pytest.mark.parametrize(
    ("function", "has_a_cond"),
    [
        (lambda rows: rows if rows.numel() else torch.ones(1, 3), True),
        (lambda rows: rows.amax(0) if len(rows) > 0 else rows.new_zeros(3), True),
        (lambda rows: rows * 2 if rows.numel() else rows, False),
    ],
    ids=["another result", "the largest of nothing", "the same result"],
)
def test_a_branch_for_an_empty_tensor_is_kept_if_it_matters(function, has_a_cond):
    more = [[with_positive_rows(count)] for count in (0, 1, 12)]
    program = check(lambda x: function(x[x[:, 0] > 0]), with_positive_rows(6), more=more, backends=[])
    assert ("cond" in ops_on(program, "portable")) == has_a_cond


def test_a_large_image_is_shrunk_before_the_layers():
    def classify(model, x):
        if x.shape[2] * x.shape[3] > 100:
            x = F.interpolate(x, (8, 8), mode="bilinear")
        return model.conv(x).mean((2, 3))

    shapes = (({2: Dim("height", min=4, max=20), 3: Dim("width", min=4, max=20)},),)
    more = [[(1, 2, *size)] for size in ((4, 4), (20, 5), (20, 20), (11, 10))]
    check(Fn(classify, conv=nn.Conv2d(2, 3, 3)), (1, 2, 9, 9), more=more, backends=[], dynamic_shapes=shapes)


def test_a_guard_on_one_side_is_checked_on_that_side():
    def add_pairs(x):
        return x.view(-1, 2).sum(1) if x.shape[0] > 5 else x

    program = check(add_pairs, (8,), more=[[(3,)], [(12,)]], backends=[], dynamic_shapes=(({0: N},),))
    with pytest.raises(LowerkitError, match=r"test_forks.py:\d+ was traced for other sizes"):
        program(torch.ones(7))


def test_state_may_change_on_one_side():
    def count(model, x):
        if x[x[:, 0] > 0].shape[0] > 4:
            model.crowds.add_(1)
        return x + model.crowds

    more = [[with_positive_rows(count)] for count in (2, 8, 0, 12)]
    check(Fn(count, crowds=nn.Buffer(torch.zeros(1))), with_positive_rows(6), more=more, backends=[])


def halve_until_few(x):
    rows = x[x[:, 0] > 0]
    while rows.shape[0] > 2:
        rows = rows[rows[:, 1] > rows[:, 1].mean()]
    return rows


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: x if x[x > 0].shape[0] > 4 else x.long(),
            "float32 tensor of 2 dims where|int64 tensor of 2 dims where",
        ),
        (lambda x: x if x[x > 0].shape[0] > 4 else (x, x), r"test_forks.py:\d+ must return the same structure"),
        pytest.param(halve_until_few, "more than 16 paths", marks=pytest.mark.long),
    ],
    ids=["dtypes", "structures", "a loop"],
)
def test_sides_that_no_program_can_hold_are_refused(function, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(Fn(function).eval(), with_positive_rows(6), [])
