"""The user's model is as it was after `lower`, and so are the random numbers of every thread."""

import copy
import functools
import threading
import types
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lowerkit
from harness import Fn, check
from lowerkit import LowerkitError
from lowerkit.model_state.restore import restored_after_calls
from lowerkit.testing import assert_agrees
from lowerkit.upstream.random_numbers import random_state_kept

X = torch.randn(2, 4)


@dataclass
class Box:
    items: list = field(default_factory=list)


class Slotted:
    __slots__ = ("empty", "full")


class Holder(nn.Module):
    shared = {}  # noqa: RUF012

    def __init__(self, step):
        super().__init__()
        self.step, self.fc, self.total = step, nn.Linear(4, 4), nn.Buffer(torch.ones(4))
        self.table, self.ordered, self.seen, self.recent = {"a": [1]}, OrderedDict(a=1, b=2), {1}, deque([1], maxlen=1)
        self.nested, self.slotted = (types.SimpleNamespace(box=Box()),), Slotted()
        self.slotted.full, self.calls = 1, 0
        self.plain, self.array, self.generator = torch.ones(4), np.zeros(3), torch.Generator()
        self.eval()

    def forward(self, x):
        self.step(self, x)
        return self.fc(x) + self.total + self.plain


def describe(m):
    """Everything in a Holder that a step below changes. A fake tensor would show in the text."""
    tensors = [*m.named_parameters(), *m.named_buffers(), ("plain", m.plain)]
    return repr(
        [
            [(name, id(x), x.data_ptr(), x.requires_grad, x.tolist()) for name, x in tensors],
            {name: id(value) for name, value in vars(m).items()},
            (m, m.table, m.ordered, m.seen, m.recent, m.nested, m.array, m.shared, m.fc._forward_hooks),
            (m.slotted.full, hasattr(m.slotted, "empty"), m.generator.get_state().sum(), m._non_persistent_buffers_set),
        ]
    )


CHANGES = {
    "table['b']": lambda m, x: m.table.update(b=x * 2),
    "table['a'][1]": lambda m, x: m.table["a"].append(x * 2),
    "ordered['a']": lambda m, x: m.ordered.pop("a", None),
    "seen": lambda m, x: m.seen.add(2),
    "recent[0]": lambda m, x: m.recent.append(x * 2),
    "nested[0].box.items[0]": lambda m, x: m.nested[0].box.items.append(x * 2),
    "slotted.empty": lambda m, x: setattr(m.slotted, "empty", x * 2),
    "slotted.full": lambda m, x: setattr(m.slotted, "full", 2),
    "calls": lambda m, x: setattr(m, "calls", m.calls + 1),
    "shared['b']": lambda m, x: m.shared.update(b=x * 2),
    "array": lambda m, x: np.add(m.array, 1, out=m.array),
    "generator": lambda m, x: m.generator.manual_seed(5),
    "plain": lambda m, x: m.plain[1:].add_(1),
    "plain.data": lambda m, x: setattr(m.plain, "data", m.plain + 1),
    "fc.weight": lambda m, x: m.fc.weight.data.mul_(0.5),
    "fc.bias": lambda m, x: torch.add(m.total, 1, out=m.fc.bias.data),
    "fc.weight.data": lambda m, x: setattr(m.fc.weight, "data", m.fc.weight * 2),
    "fc.bias.requires_grad": lambda m, x: m.fc.bias.requires_grad_(False),
    "total": lambda m, x: F.batch_norm(x, m.total, torch.ones(4), training=True),
    "extra": lambda m, x: m.register_buffer("extra", x * 2),
    "head": lambda m, x: setattr(m, "head", nn.ReLU()),
}


@pytest.mark.parametrize("path", CHANGES)
def test_what_a_real_call_changes_is_named_and_put_back(path):
    model = Holder(CHANGES[path])
    before = describe(model)
    with restored_after_calls([model]) as restore_point:
        assert restore_point.changed_attributes() == []
        first = model(X)
        assert restore_point.changed_attributes() == [path]
        restore_point.reset()
        assert torch.equal(model(X), first)
    assert describe(model) == before


def test_known_state_is_not_named_and_other_weights_are_not_copied(monkeypatch):
    model, copied = Holder(lambda m, x: setattr(m, "total", m.total.add_(1) * 2)), []
    clone = torch.UntypedStorage.clone
    monkeypatch.setattr(torch.UntypedStorage, "clone", lambda x: copied.append(x.data_ptr()) or clone(x))
    with restored_after_calls([model], [model.total]) as restore_point:
        model(X)
        assert restore_point.changed_attributes() == []
    assert copied == [model.total.data_ptr()]


@pytest.mark.parametrize("fails", [False, True])
def test_lowering_puts_back_every_change_whether_or_not_it_succeeds(fails):
    def step(m, x):
        for path in list(CHANGES)[: list(CHANGES).index("generator")]:
            CHANGES[path](m, x)
        m.fc.register_forward_hook(lambda *_: None)
        m.ordered.move_to_end("b", last=False)
        if fails:
            m.plain.data = m.plain + x[0]
            raise ValueError("a fault of the model's")

    model = Holder(step)
    before = describe(model)
    if fails:
        with pytest.raises(LowerkitError, match="a fault of the model's"):
            lowerkit.lower(model, X, [])
    else:
        with pytest.warns(lowerkit.LowerkitWarning, match="each call changes Python attributes"):
            assert_agrees(lowerkit.lower(model, X, [])(X), model.fc(X) + 2)
    assert describe(model) == before


TABLES, LAST = {}, None


@functools.cache
def cached_table(length):
    return torch.arange(length)


def global_table(length):
    return TABLES.setdefault(length, [torch.arange(length)])[0]


def rebound_table(length):
    global LAST  # noqa: PLW0603
    if LAST is None:
        LAST = torch.arange(length)
    return LAST


def default_table(length, tables={}):  # noqa: B006
    return tables.setdefault(length, torch.arange(length))


def test_no_cache_outside_the_model_keeps_a_fake_tensor():
    enclosed, lengths = {}, []

    def add_tables(x):
        lengths.append(4)
        x = x + enclosed.setdefault(4, torch.arange(4))
        return x + cached_table(4) + global_table(4) + rebound_table(4) + default_table(4)

    model = Fn(add_tables)
    program = lowerkit.lower(model, X, [], verify=False)
    assert lengths == [4]  # What is not the model's, and holds no fake tensor, is left as the trace left it.
    assert type(model(X)) is torch.Tensor
    assert_agrees(program(X), model(X))


def max_norm(m, x):
    m.fc.weight.data = torch.renorm(m.fc.weight.data, 2, 0, 0.25)
    return m.fc(x)


def masked(m, x):
    m.fc.weight.data *= torch.ones(4, 4).tril()
    return m.fc(x)


def swapped_for_one_call(m, x):
    kept = m.fc.weight.data
    m.fc.weight.data = m.fc.weight.sign()
    y = m.fc(x)
    m.fc.weight.data = kept
    return y + m.fc(x)


def exchanged(m, x):
    old = m.fc.bias.data
    m.fc.bias.data, m.total.data = m.total.data, old
    return m.fc(x), old * 1


def straight_through(x):
    y = x * 3
    y.data = y.data.round()
    return y


@pytest.mark.parametrize("step", [max_norm, masked, swapped_for_one_call, exchanged, lambda m, x: straight_through(x)])
def test_a_model_that_uses_the_data_attribute_gives_the_right_program(step):
    model = Fn(step, fc=nn.Linear(4, 4), total=nn.Buffer(torch.ones(4)))
    before = copy.deepcopy(model.state_dict())
    check(model, X, more=[[(2, 4)]] * 2, backends=[], verify=True)
    assert_agrees(dict(model.state_dict()), dict(before), 0)


def test_state_that_changes_its_shape_is_refused_by_name():
    model = Holder(lambda m, x: setattr(m.total, "data", x + m.total))
    with pytest.raises(LowerkitError, match=r"another shape or dtype to total\.data"):
        lowerkit.lower(model, X, [])


def test_a_lazy_module_is_refused_until_it_has_weights_and_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(4))
    with pytest.raises(LowerkitError, match=r"0\.weight belongs to a lazy module"):
        lowerkit.lower(model, X, [])
    model.load_state_dict(nn.Sequential(nn.Linear(4, 4)).state_dict())
    program = lowerkit.lower(model, X, [])
    assert type(model[0]) is nn.LazyLinear
    assert_agrees(program(X), model(X))


def test_a_submodule_in_training_mode_is_lowered_as_in_eval_mode_and_named():
    model = nn.Sequential(nn.Linear(4, 4)).eval().append(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()))
    program = lowerkit.lower(model, X, [])
    assert "The module '1' was in training mode" in str(program.report)
    assert [part.training for part in model.modules()] == [False, False, True, True, True]
    assert_agrees(program(X), model.eval()(X))


@contextmanager
def another_thread():
    """Yield a function that runs another in a second thread, which is alive throughout."""
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threading.active_count).result() > 1
        yield lambda function: pool.submit(function).result()


def test_another_thread_draws_no_number_twice():
    def draw():
        return torch.rand((), dtype=torch.float64).item()

    def noisy(x):
        drawn.append(in_other_thread(draw))
        y = F.dropout(x) + torch.randn(4) + torch.rand(4)
        y[0].relu_()  # This takes a retrace, around which PyTorch saves and restores the generator.
        return torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (y,))

    drawn = []
    with another_thread() as in_other_thread, pytest.warns(lowerkit.LowerkitWarning, match="random numbers"):
        lowerkit.lower(Fn(noisy), X, [])
    drawn += [draw() for _ in drawn]
    assert len(set(drawn)) == len(drawn) > 4


def test_beside_a_daemon_thread_the_generator_is_put_back():
    before, done = torch.get_rng_state(), threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    with random_state_kept():
        torch.rand(3)
    done.set()
    assert torch.equal(torch.get_rng_state(), before)
