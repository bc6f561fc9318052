"""What an LSTM, a GRU and a plain RNN compute, in terms of matrix products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

# A cell returns the next state from the projected input, the projected hidden tensor and the state.
# The hidden tensor comes first in a state.
Cell: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]
# This runs one layer in one direction. It is given the starting state, the projected inputs of all the steps, the
# weights that `take_step` needs, and whether to go backwards. It returns the last state, and then all the outputs.
Steps: TypeAlias = Callable[[Sequence[Tensor], Tensor, Mapping[str, Tensor], bool], list[Tensor]]


def _lstm(x: Tensor, hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    gates = hidden + x
    write, keep, _, read = gates.sigmoid().chunk(4, -1)
    cell = keep * state[1] + write * gates.chunk(4, -1)[2].tanh()
    return [read * cell.tanh(), cell]


def _gru(x: Tensor, hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    reset, keep, _ = (hidden + x).sigmoid().chunk(3, -1)
    candidate = (x.chunk(3, -1)[2] + reset * hidden.chunk(3, -1)[2]).tanh()
    return [candidate + keep * (state[0] - candidate)]


# These are by the name of the op.
CELLS: Mapping[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, hidden, _state: [(hidden + x).tanh()],
    "rnn_relu": lambda x, hidden, _state: [(hidden + x).relu()],
}


@dataclass(frozen=True)
class Layers:
    """The arguments of `torch.lstm` and its like that follow the input and the starting state."""

    weights: Sequence[Tensor]
    has_biases: bool
    depth: int
    dropout: float
    is_training: bool
    is_bidirectional: bool

    @property
    def directions(self) -> int:
        return 2 if self.is_bidirectional else 1


def take_step(cell: Cell, x: Tensor, state: Sequence[Tensor], weights: Mapping[str, Tensor]) -> list[Tensor]:
    """Return the next state, from one step's projected input."""
    new = cell(x, F.linear(state[0], weights["hidden"], weights.get("bias")), state)
    if "projection" in weights:
        new[0] = F.linear(new[0], weights["projection"])
    return new


def stack_layers(run_steps: Steps, x: Tensor, start: Tensor | Sequence[Tensor], layers: Layers) -> list[Tensor]:
    """Return the outputs of the last layer for `x` of shape [steps, batch, features], and then the last states."""
    starts = [start] if isinstance(start, Tensor) else start
    count = len(layers.weights) // (layers.depth * layers.directions)
    ends = []
    for layer in range(layers.depth):
        outputs = []
        for index in range(layer * layers.directions, (layer + 1) * layers.directions):
            input_weight, hidden_weight, *rest = layers.weights[index * count : (index + 1) * count]
            input_bias, weights = None, {"hidden": hidden_weight}
            if layers.has_biases:
                input_bias, weights["bias"] = rest[:2]
            if count % 2:
                weights["projection"] = rest[-1]
            projected = F.linear(x, input_weight, input_bias)  # This is done for all the steps at once.
            is_backwards = index % layers.directions == 1
            *end, y = run_steps([part[index] for part in starts], projected, weights, is_backwards)
            outputs.append(y)
            ends.append(end)
        x = torch.cat(outputs, -1)
        if layer + 1 < layers.depth:
            x = F.dropout(x, layers.dropout, layers.is_training)
    return [x, *(torch.stack(parts) for parts in zip(*ends, strict=True))]
