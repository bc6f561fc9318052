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


def _through_a_view(x):
    y = x * 2
    y[0].relu_()
    return y


def _seen_by_an_earlier_view(x):
    y = x * 2
    flat = y.view(-1)
    y.add_(1)
    return flat


def _under_another_name(x):
    y = x * 2
    same = y.to(torch.float32)
    before = same + 1
    y.clamp_(min=0)
    return before, same


def _in_parts(x):
    y = x * 2
    y[1:] += x[0]
    y[0, 1:3] = y[2, :2]
    y[..., -1] = 7
    mask = x > 0
    mask |= y > 1
    return y, mask


def _through_a_part_that_is_kept(x):
    y = x * 2
    part = y[1:].add_(1)
    y[2] = 0
    before = part + 1
    part.mul_(3)
    return y, before


MUTATIONS = [
    _in_parts,
    _through_a_part_that_is_kept,
    _through_a_view,
    _seen_by_an_earlier_view,
    _under_another_name,
    lambda x: (x * 2).lt_(0),
    lambda x: (x * 2).half().add_(x),
    lambda x: (x * 2).masked_fill_(x > 0, 1).mul_(3),
    lambda x: torch.zeros(3, 4).copy_(x[0]).index_add_(0, torch.tensor([1, 1, 0]), x),
    lambda x: x.add_(1) * x,
]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("function", MUTATIONS)
def test_an_in_place_op_is_seen_by_all_that_share_its_memory(function, saved, tmp_path):
    model, x = Fn(function), torch.randn(3, 4)
    if saved:
        torch.export.save(torch.export.export(model, (x.clone(),)), tmp_path / "model.pt2")
    program = lowerkit.lower(torch.export.load(tmp_path / "model.pt2") if saved else model, x, [], verify=False)
    ours, theirs = x.clone(), x.clone()
    assert_agrees((program(ours), ours), (model(theirs), theirs))


def test_writing_to_parts_of_a_tensor_takes_no_retrace(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    shapes = (({0: torch.export.Dim("n", min=3, max=5)},),)
    check(_in_parts, (3, 4), more=[[(5, 4)]], backends=[], dynamic_shapes=shapes)


def test_overwriting_whole_tensors_takes_no_retrace_even_through_a_plain_attribute(monkeypatch):
    model = Fn(lambda m, x: m.held[0].add_(x).relu() + m.total, total=nn.Buffer(torch.ones(4)))
    model.held = [model.total]
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    check(model, (4,), more=[[(4,)]] * 2, backends=[])


@pytest.mark.parametrize("write", ["index_copy_", "index_put_"])
def test_rows_are_written_into_state_in_place(write):
    def step(m, at, rows):
        m.cache.index_copy_(0, at, rows) if write == "index_copy_" else m.cache.index_put_([at - 50], rows)
        return m.cache.view(-1, 2).sum(0), m.cache[1]

    calls = [(torch.tensor(at), (2, 64)) for at in ([0, 1], [49, 2], [1, 7])]
    program = check(Fn(step, cache=nn.Buffer(torch.randn(50, 64))), *calls[0], more=calls[1:], backends=[])
    assert b"index_put_" in program.buffer
    assert program.report.to_dict()["methods"]["forward"]["arena_bytes"] < 1.2 * 50 * 64 * 4


def test_state_whose_old_value_is_read_later_is_not_written_in_place():
    def step(m, at, rows):
        new = m.cache.index_copy(0, at, rows)
        change = new - m.cache
        m.cache.copy_(new)
        return change

    call = torch.tensor([1]), (1, 4)
    check(Fn(step, cache=nn.Buffer(torch.randn(3, 4))), *call, more=[call], backends=[])


def test_a_number_makes_a_method_that_tells_it():
    constants = {"length": 256, "ends": [2, 3], "cached": True, "scale": 0.5}
    runner = lowerkit.load(
        lowerkit.lower({"forward": lowerkit.Method(nn.ReLU(), torch.ones(2)), **constants}, backends=[]).buffer
    )
    assert {name: runner[name]() for name in constants} == constants
    assert runner(-torch.ones(2)).tolist() == [0, 0]


def test_state_that_is_written_in_place_can_be_returned():
    model = Fn(lambda m, at, rows: m.cache.index_copy_(0, at, rows), cache=nn.Buffer(torch.randn(3, 4)))
    check(model, torch.tensor([1]), (1, 4), more=[(torch.tensor([2]), (1, 4))], backends=[])
