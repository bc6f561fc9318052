"""Dynamic dims of the inputs that may be 0, and bags of a dynamic number of words."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on
from lowerkit import LowerkitError

PAST = {1: Dim("past", max=16)}
NEW = {1: Dim("new", max=4)}


def attend(m, x, past):
    keys = torch.cat([m.key(past).relu(), x], 1)
    return F.scaled_dot_product_attention(x, keys, keys), keys[:, -6:]


def bounds_of(program):
    return {
        size: tuple(bounds)
        for slot in program.report.to_dict()["methods"]["forward"]["inputs"]
        for size, bounds in zip(slot["shape"], slot["bounds"], strict=True)
        if isinstance(size, str)
    }


@pytest.mark.parametrize("first", [3, 0])
def test_a_cache_may_be_empty(first):
    more = [[(1, new, 8), (1, past, 8)] for new, past in [(1, 0), (4, 1), (2, 16), (3, 0)]]
    options = {"backends": [], "dynamic_shapes": ((NEW, PAST),), "verify": True}
    program = check(Fn(attend, key=nn.Linear(8, 8)), (1, 2, 8), (1, first, 8), more=more, **options)
    assert bounds_of(program) == {"new": (1, 4), "past": (0, 16)}
    assert program.report.to_dict()["verification"]["status"] == "passed"


def test_a_graph_may_have_no_edges():
    def propagate(x, edges):
        return x.index_add(0, edges[1], x[edges[0]].tanh())

    more = [[(5, 3), torch.randint(5, (2, count))] for count in (0, 1, 9)]
    shapes = ((None, {1: Dim("edges", max=9)}),)
    check(propagate, (5, 3), torch.randint(5, (2, 4)), more=more, backends=[], dynamic_shapes=shapes)


def test_any_dim_may_be_0_if_it_is_so_in_the_example():
    def pool(x):
        return x.sum(1), x.mT @ x, x.roll(1, 1).exp()

    check(pool, (2, 0, 3), more=[[(2, 5, 3)], [(2, 0, 3)], [(2, 1, 3)]], backends=[], dynamic_shapes=((PAST,),))


@pytest.mark.parametrize(
    ("function", "dim"),
    [
        (lambda x, past: torch.cat([past, x], 1), Dim("past", min=1, max=16)),
        (lambda x, past: torch.cat([past, x], 1) - past.mean(), PAST[1]),
        (lambda x, past: (x, past * 2), PAST[1]),
    ],
)
def test_other_dims_start_at_1(function, dim):
    x = torch.ones(1, 2)
    program = lowerkit.lower(Fn(function), (x, torch.ones(1, 3)), [], ((None, {1: dim}),), verify=False)
    with pytest.raises(LowerkitError, match="1 <= past <= 16"):
        program(x, torch.ones(1, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "padding_idx": 2, "include_last_offset": True},
        pytest.param({"mode": "mean", "include_last_offset": True}, marks=pytest.mark.long),
        pytest.param({"mode": "mean", "padding_idx": 2}, marks=pytest.mark.long),
        {"mode": "max", "padding_idx": 2},
    ],
    ids=str,
)
def test_bags_of_a_dynamic_number_of_words(options):
    def call(count, *offsets):
        ends = [count] if options.get("include_last_offset") else []
        return [torch.randint(6, (count,)), torch.tensor([*offsets, *ends]), torch.rand(count)]

    def embed(m, words, offsets, weights):
        return m.bag(words, offsets, weights if options["mode"] == "sum" else None)

    words = {0: Dim("words", max=20)}
    program = check(
        Fn(embed, bag=nn.EmbeddingBag(6, 4, **options)),
        *call(9, 0, 3, 5),
        more=[call(4, 0, 0, 4, 4), call(20, 0, 1), call(1, 0, 1), call(0, 0, 0)],
        backends=[],
        dynamic_shapes=((words, {0: Dim("bags", min=2, max=8)}, words),),
        verify=True,
    )
    assert not {"mm", "bmm"} & set(ops_on(program, "portable"))  # That would take a table of bags by words.


def test_xnnpack_joins_an_empty_cache_to_the_new_keys():
    model = Fn(lambda m, x, past: torch.cat([past, m.key(x)], 1).relu(), key=nn.Linear(8, 8))
    more = [[(2, 2, 8), (2, past, 8)] for past in (0, 16, 0)]
    program = check(model, (2, 2, 8), (2, 3, 8), more=more, backends=["xnnpack"], dynamic_shapes=((None, PAST),))
    assert not ops_on(program, "portable")
