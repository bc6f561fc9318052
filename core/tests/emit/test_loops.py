"""Loops whose number of steps is known only when the program runs."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from harness import Fn, check

STEPS, BATCH = Dim("steps", max=9), Dim("batch", max=4)


def double(count, x):
    return torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, x * 2), (count, x))


def count_in_python(count, x):
    return torch.while_loop(lambda n, x: n < count, lambda n, x: (n + 1, x + n), (0, x))[1]


def count_without_tensors(count, x):
    steps, y = torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * count), (0, x))
    return y + steps


def exchange(count, x):
    return torch.while_loop(lambda n, a, b: n > 0, lambda n, a, b: (n - 1, b.clone(), a + b), (count, x, x * 3))


def nest(count, x):
    return torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, double(n, x)[1] + 1), (count, x))


@pytest.mark.parametrize("function", [double, count_in_python, count_without_tensors, exchange, nest])
def test_a_while_loop_takes_any_number_of_steps(function):
    more = [[torch.tensor(count), (3,)] for count in (0, 1, 4)]
    check(function, torch.tensor(2), (3,), more=more, backends=[], verify=True)


def test_verification_does_not_wait_for_a_loop_that_never_ends_on_zeros():
    def grow(x):
        return torch.while_loop(lambda x: x.abs().sum() < 100, lambda x: (x * 2,), (x,))

    notes = check(grow, (3,), backends=[], verify=True).report.to_dict()["notes"]
    assert "Not verified on zeros, on which the model loops for too long." in notes


@pytest.mark.parametrize(
    "function",
    [
        lambda x: scan(lambda total, row: (total + row, total * row), torch.ones(x.shape[1]), x),
        lambda x: map_rows(lambda row: row.softmax(0), x),
    ],
)
def test_a_loop_over_rows_may_have_both_sizes_dynamic(function):
    shapes = (({0: STEPS, 1: BATCH},),)
    check(function, (4, 3), more=[[(9, 2)], [(1, 4)], [(2, 1)]], backends=[], dynamic_shapes=shapes)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4),
    "deep and bidirectional": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "with a projection": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True, batch_first=True),
    "tanh": lambda: nn.RNN(3, 4),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_takes_any_length_and_batch(name):
    model, shapes = Fn(lambda m, x: m.rnn(x), rnn=LAYERS[name]()), (({0: STEPS, 1: BATCH},),)
    check(model, (4, 2, 3), more=[[(9, 4, 3)], [(1, 1, 3)]], backends=[], dynamic_shapes=shapes)


def test_a_recurrent_layer_takes_a_starting_state_and_no_batch():
    model = Fn(lambda m, x, start: m.rnn(x, start), rnn=nn.GRU(3, 4))
    check(model, (4, 3), (1, 4), more=[[(7, 3), (1, 4)]], backends=[], dynamic_shapes=(({0: STEPS}, None),))


@pytest.mark.parametrize("total_length", [None, 6])
def test_packed_sequences_end_at_their_own_lengths(total_length):
    def run(m, x, lengths):
        y, state = m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(y, batch_first=True, padding_value=-1.0, total_length=total_length), state

    model, more = Fn(run, rnn=nn.LSTM(3, 4, bidirectional=True)), [[(3, 6, 3), torch.tensor([1, 4, 4])]]
    check(model, (3, 6, 3), torch.tensor([2, 6, 3]), more=more, backends=[], verify=True)


@pytest.mark.parametrize(
    "use", [lambda y: y.reshape(-1) * 2, lambda y: y[y > 0.2], lambda y: y.view(2, 6).view(-1)[1:] + y.sum()]
)
def test_a_view_of_what_a_branch_returns(use):
    x = torch.linspace(0, 1, 12).view(3, 4)
    check(lambda x: use(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), x, more=[[-x]], backends=[])
