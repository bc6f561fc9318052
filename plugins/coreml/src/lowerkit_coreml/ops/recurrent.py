"""LSTM layers. Core ML's GRU resets before the product, unlike PyTorch's, so the core unrolls those."""

import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import require
from lowerkit_coreml.graph import MilGraph, MilValue, Var
from lowerkit_coreml.movement import sliced
from lowerkit_coreml.ops.table import aten, rule


@rule(aten.lstm.input)
def lstm(
    graph: MilGraph,
    x: MilValue,
    start: list[MilValue],
    params: list[MilValue],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Var]:
    directions = 2 if bidirectional else 1
    count = 4 if has_biases else 2  # This is the number of a layer's parameters for each direction.
    require(not (train and dropout), f"dropout={dropout} in training mode: its random numbers would not be PyTorch's")
    require(len(params) == depth * directions * count, "Core ML's LSTM has no projection")
    require(
        all(param.data is not None for param in params), "its weights are computed at run time", kind="not_constant"
    )
    if graph.target < 17:
        graph.float = "fp32"
    y = mb.transpose(x=x.var, perm=[1, 0, 2]) if batch_first else x.var
    ends = []
    for layer in range(depth):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            inputs, hidden, *biases = (_reorder_gates(param.source) for param in params[index * count :][:count])
            h, c = (mb.squeeze(x=sliced(graph, part.var, 0, index, index + 1), axes=[0]) for part in start)
            output, *end = mb.lstm(
                x=y,
                initial_h=h,
                initial_c=c,
                weight_ih=graph.floats(inputs),
                weight_hh=graph.floats(hidden),
                bias=graph.floats(biases[0] + biases[1]) if biases else None,
                direction="reverse" if index % directions else "forward",
                output_sequence=True,
            )
            outputs.append(output)
            ends.append(end)
        y = mb.concat(values=outputs, axis=2) if bidirectional else outputs[0]
    y = mb.transpose(x=y, perm=[1, 0, 2]) if batch_first else y
    return [y, *(mb.stack(values=parts, axis=0) for parts in zip(*ends, strict=True))]


def _reorder_gates(weight: torch.Tensor) -> torch.Tensor:
    """Return the weight with its four gates in Core ML's order."""
    write, keep, candidate, read = weight.chunk(4)
    return torch.cat([write, keep, read, candidate])
