"""State, mutated inputs, control flow, and several methods."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError, Method
from lowerkit.testing import assert_agrees

X = torch.randn(2, 3)


def swap(m, x):
    old = m.a.clone()
    m.a.copy_(m.b.view(3, 2).view(2, 3))
    m.b.copy_(old)
    return old + x, old


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: m.a.mul_(0.9).add_(x) + m.b,
        lambda m, x: m.a[0].copy_(x[1]).sum() + m.a,
        lambda m, x: (m.a.index_copy_(0, torch.tensor([1]), x[:1]) * m.b.add_(1)).sum(),
        lambda m, x: (m.a.add_(x), m.b.copy_(m.a)),
        swap,
    ],
)
def test_state_starts_from_its_saved_value_and_persists(step):
    model = Fn(step, a=nn.Buffer(torch.randn(2, 3)), b=nn.Buffer(torch.randn(2, 3), persistent=False))
    program = check(model, X, more=[[(2, 3)], [(2, 3)]], backends=[], verify=True)
    program.reset()
    assert_agrees(program(X), model(X))


def test_a_mutated_input_is_written_back():
    program = lowerkit.lower(Fn(lambda x, y: y.add_(x).sum()), (X, X), [])
    y = torch.zeros(3, 2).T
    assert_agrees([program(X, y), y], [X.sum(), X])


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.b(x).relu(), (x,)),
        lambda m, x: torch.cond(x.sum() > 0, lambda x: (x.clone(), m.a.bias.clone()), lambda x: (-x, x[0] * 2), (x,)),
        lambda m, x: torch.cond(
            x[0, 0] > 0, lambda: torch.cond(x.sum() > 2, lambda: m.a(x), lambda: m.b(x)), lambda: x * 2
        ),
        lambda m, x: torch._higher_order_ops.map(lambda row: m.a(row).relu(), x),
        lambda m, x: torch._higher_order_ops.scan(lambda total, row: (total + m.a(row), total * 2), torch.ones(3), x),
    ],
)
def test_control_flow(function):
    x = torch.rand(2, 3)
    check(Fn(function, a=nn.Linear(3, 3), b=nn.Linear(3, 3)), x, more=[[-x], [x / 9]], backends=[], verify=True)


def test_a_while_loop_is_refused_by_name():
    loop = Fn(lambda n, x: torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, x * 2), (n, x)))
    with pytest.raises(LowerkitError, match="cannot run while_loop"):
        lowerkit.lower(loop, (torch.tensor(3), X), [])


def test_methods_share_weights_and_state_and_keep_their_own():
    fc, total = nn.Linear(300, 300), nn.Buffer(torch.ones(300))
    x = torch.randn(300)
    methods = {
        "add": Method(Fn(lambda m, x: m.total.add_(m.fc(x)).sum(), fc=fc, total=total), x),
        "read": Method(Fn(lambda m, x: m.fc(m.sum) * x.exp(), fc=fc, sum=total), x),
        "count": Method(Fn(lambda m: m.total.add_(1) * 1, total=nn.Buffer(torch.zeros(300))), ()),
        "clear": Method(Fn(lambda m: (m.total.zero_(), None)[1], total=total), ()),
    }
    program = lowerkit.lower(methods, backends=[])
    assert len(program.buffer) < 1.1 * fc.weight.nbytes
    runner = lowerkit.load(program.buffer)
    assert runner.methods == list(methods)
    with torch.no_grad():
        for name in ["count", "read", "add", "count", "read", "add", "read", "clear", "read", "count"]:
            inputs = (x,) * (name in ("add", "read"))
            assert_agrees(runner[name](*inputs), methods[name].module(*inputs))
    with pytest.raises(LowerkitError, match=r"no method 'forward'.*'add'"):
        runner(x)


def test_changing_the_thread_count_never_loses_state():
    program = lowerkit.lower(Fn(lambda m, x: m.a.add_(x) * 1, a=nn.Buffer(torch.zeros(2, 3))), X, [], verify=False)
    runner = lowerkit.load(program.buffer)
    runner(X)
    with pytest.raises(LowerkitError, match="lose its state"):
        lowerkit.load(program.buffer, threads=77)
    assert_agrees(runner(X), 2 * X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).add_(x).relu_(),
        lambda x: ((y := x * 2).view(-1).relu_(), y),
        lambda x: ((y := x * 2).T, y.relu_()),
        lambda x: ((y := x * 2).contiguous().relu_(), y + 1),
        lambda x: ((y := x * 2).split(1)[0].relu_(), y),
        lambda x: x.half().mul_(x),
    ],
)
def test_an_in_place_op_is_seen_by_every_alias(function):
    check(function, (2, 3), backends=[])
