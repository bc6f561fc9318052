"""The graph passes that a backend brings through `lowerkit_graph_passes`, or asks for by a flag."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check, ops_on, reasons
from lowerkit import LowerkitError
from lowerkit.plugin import hookimpl, replace_op
from toy import Toy

aten = torch.ops.aten
X = torch.randn(3)


class WithPasses(Toy):
    def __init__(self, passes=(), claims=(), preserve=()):
        super().__init__(claims, preserve, name="rewriter")
        self.passes = passes

    @hookimpl
    def lowerkit_graph_passes(self):
        return self.passes


def expand_squares(ops):
    squares = [op for op in ops if op.target is aten.pow.Tensor_Scalar and op.args[1] == 2]
    for op in squares:
        assert replace_op(op, lambda x, exponent: x * x)
    return bool(squares)


def lower(function, *backends, inputs=X):
    model = function if isinstance(function, nn.Module) else Fn(function)
    return lowerkit.lower(model.eval(), inputs, backends, verify=False)


def test_a_backend_claims_what_its_pass_made():
    program = lower(lambda x: x**2 + x**3, WithPasses([expand_squares], [aten.mul.Tensor]))
    assert (ops_on(program, "rewriter"), ops_on(program, "portable")) == (["mul"], ["pow", "add"])
    [product] = [op for op in program.report.to_dict()["ops"] if op["backend"] == "rewriter"]
    assert product["part_of"] == ["aten.pow.Tensor_Scalar"]


def test_what_a_pass_made_still_runs_if_its_backend_declines_it():
    program = check(lambda x: x**2, X, backends=[WithPasses([expand_squares])])
    assert ops_on(program, "portable") == ["mul"]


def test_passes_run_once_and_in_order():
    seen = []

    def look(ops):
        seen.append([op.target for op in ops])
        return False

    lower(lambda x: x**2, WithPasses([look, expand_squares, look]))
    assert seen == [[aten.pow.Tensor_Scalar], [aten.mul.Tensor]]


def test_a_pass_reaches_into_branches():
    program = lower(
        lambda x: torch.cond(x.sum() > 0, lambda: x**2, lambda: x.sin()),
        WithPasses([expand_squares], [aten.mul.Tensor]),
    )
    assert ops_on(program, "rewriter") == ["mul"]


def test_a_later_backend_rewrites_only_what_earlier_ones_leave():
    first = lowerkit.backend(Toy([aten.pow.Tensor_Scalar, aten.mul.Tensor]), skip="b")
    model = Fn(lambda m, x: m.b(m.a(x)), a=Fn(lambda x: x**2), b=Fn(lambda x: x**2))
    program = lower(model, first, WithPasses([expand_squares], [aten.mul.Tensor]))
    assert (ops_on(program, "toy"), ops_on(program, "rewriter")) == (["pow"], ["mul"])


def test_an_earlier_backend_does_not_take_what_a_later_ones_pass_made():
    program = lower(lambda x: x**2, Toy([aten.mul.Tensor]), WithPasses([expand_squares], [aten.mul.Tensor]))
    assert (ops_on(program, "toy"), ops_on(program, "rewriter")) == ([], ["mul"])
    assert reasons(program, "toy") == ["a pass of rewriter added it"]


def test_replace_op_leaves_an_op_whose_function_declines():
    answers = []

    def decline(ops):
        answers.extend(replace_op(op, lambda *args: NotImplemented) for op in ops)
        return False

    assert ops_on(lower(torch.sin, WithPasses([decline])), "portable") == ["sin"]
    assert answers == [False]


def test_a_pass_that_raises_is_named():
    def stumble(ops):
        raise KeyError("lost")

    with pytest.raises(LowerkitError, match=r"the pass stumble of backend 'rewriter' raised KeyError.*lost"):
        lower(torch.sin, WithPasses([stumble]))


def test_a_pass_that_breaks_the_graph_is_named():
    def write_in_place(ops):
        ops[0].target = aten.sin_.default
        return True

    with pytest.raises(LowerkitError, match="write_in_place of backend 'rewriter' broke the graph: sin writes to"):
        lower(torch.sin, WithPasses([write_in_place]))


@pytest.mark.parametrize("earlier", [[], [Toy()]], ids=["first", "second"])
def test_reduce_ranks_merges_dims(earlier):
    backend = WithPasses([lowerkit.plugin.reduce_ranks(3)], claims=[aten.sin.default])
    lower(torch.sin, *earlier, backend, inputs=torch.randn(2, 3, 2, 3, 2))
    [[op]] = [partition.nodes for partition in backend.partitions]
    assert [tensor.shape for tensor in lowerkit.plugin.tensor_types(op)] == [(72,)]


@pytest.mark.parametrize(("passes", "gathers"), [([lowerkit.plugin.narrow_kv_cache], 1), ([], 0)])
def test_a_kv_cache_is_narrowed_for_a_backend_that_lists_the_pass(passes, gathers):
    def step(m, query, place):
        m.cache.index_copy_(2, place, query)
        return F.scaled_dot_product_attention(query, m.cache, m.cache, torch.arange(16).view(1, 16) <= place)

    backend = WithPasses(passes, preserve=[aten.scaled_dot_product_attention.default])
    model, query = Fn(step, cache=nn.Buffer(torch.zeros(1, 1, 16, 4))), (1, 1, 1, 4)
    program = check(model, query, torch.tensor([0]), more=[(query, torch.tensor([1]))], backends=[backend])
    assert ops_on(program, "portable").count("index_select") == gathers
