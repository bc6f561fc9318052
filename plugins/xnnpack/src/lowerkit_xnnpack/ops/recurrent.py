"""LSTM, GRU and plain RNN layers, unrolled inside one delegate call."""

from collections.abc import Callable, Sequence

from lowerkit.plugin import Op, concat, contiguous, example, narrow, require, static
from lowerkit_xnnpack.arithmetic import clamp, in_float32, sigmoid, tanh
from lowerkit_xnnpack.contraction import linear
from lowerkit_xnnpack.graph import XnnValue
from lowerkit_xnnpack.movement import reshape
from lowerkit_xnnpack.ops.table import aten, rule

# A cell returns the next state from the projected input, the projected hidden state and the state.
# The hidden tensor comes first in a state.
Cell = Callable[[XnnValue, XnnValue, Sequence[XnnValue]], Sequence[XnnValue]]


def _split_gates(x: XnnValue, count: int) -> list[XnnValue]:
    width = static(x.shape[-1], "its hidden size is dynamic") // count
    return [narrow(x, -1, index * width, width) for index in range(count)]


def _lstm(x: XnnValue, hidden: XnnValue, state: Sequence[XnnValue]) -> Sequence[XnnValue]:
    """The cell, in which errors would pile up, is never in float16."""
    with x.graph.marking_for_float16(True):
        gates = hidden + x
        write, keep, _, read = _split_gates(sigmoid(gates), 4)
        written = write * tanh(_split_gates(gates, 4)[2])
    cell = keep * state[1] + written
    with x.graph.marking_for_float16(True):
        return read * tanh(cell), cell


def _gru(x: XnnValue, hidden: XnnValue, state: Sequence[XnnValue]) -> Sequence[XnnValue]:
    reset, keep, _ = _split_gates(sigmoid(hidden + x), 3)
    candidate = tanh(_split_gates(x, 3)[2] + reset * _split_gates(hidden, 3)[2])
    return [candidate + keep * (state[0] - candidate)]


def _register(op: Op, cell: Cell) -> None:
    @rule(op, preserve=True)
    @in_float32
    def layers(
        x: XnnValue,
        start: XnnValue | list[XnnValue],
        params: list[XnnValue],
        has_biases: bool,
        depth: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[XnnValue]:
        require(not (train and dropout), f"dropout={dropout} in training mode: XNNPACK has no random numbers")
        starts = start if isinstance(start, list) else [start]
        directions = 2 if bidirectional else 1
        x = (x.transpose(0, 1) if batch_first else x).arranged(contiguous(3))
        size = len(params) // (depth * directions)
        ends = []
        for layer in range(depth):
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                state = [narrow(part, 0, index, 1) for part in starts]
                weights = params[index * size : (index + 1) * size]
                output, end = _unroll(cell, x, state, weights, has_biases, backwards=bool(index % directions))
                outputs.append(output)
                ends.append(end)
            x = concat(outputs, -1)
        return [x.transpose(0, 1) if batch_first else x, *(concat(parts, 0) for parts in zip(*ends, strict=True))]


def _multiply(x: XnnValue, weight: XnnValue, bias: XnnValue | None = None) -> XnnValue:
    with x.graph.marking_for_float16(True):
        return linear(x, weight, bias)


def _unroll(
    cell: Cell,
    x: XnnValue,
    state: Sequence[XnnValue],
    weights: Sequence[XnnValue],
    has_biases: bool,
    *,
    backwards: bool,
) -> tuple[XnnValue, Sequence[XnnValue]]:
    length = static(x.shape[0], "its sequence length is dynamic, and a delegate cannot loop")
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    projected = _multiply(x, weights[0], input_bias)  # For all steps at once.
    # A step's nodes do so little that walking their dims takes much of its time, so they have as few as can be.
    batch = x.shape[1]
    steps = projected
    if batch == 1:
        steps = reshape(projected, (length * projected.shape[2],))
        state = [reshape(part, part.shape[-1:]) for part in state]
    size, outputs = example(steps.shape[0]) // length, {}
    for step in reversed(range(length)) if backwards else range(length):
        hidden, *rest = cell(narrow(steps, 0, step * size, size), _multiply(state[0], weights[1], hidden_bias), state)
        outputs[step] = _multiply(hidden, projection) if projection else hidden
        state = [outputs[step], *rest]
    y = concat([outputs[step] for step in range(length)], 0)
    return reshape(y, (length, batch, state[0].shape[-1])), [
        reshape(part, (1, batch, part.shape[-1])) for part in state
    ]


_register(aten.lstm.input, _lstm)
_register(aten.gru.input, _gru)
_register(aten.rnn_tanh.input, lambda x, hidden, _state: [tanh(hidden + x)])
_register(aten.rnn_relu.input, lambda x, hidden, _state: [clamp(hidden + x, low=0)])
