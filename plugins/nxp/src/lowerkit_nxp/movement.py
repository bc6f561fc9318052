"""Moving data, for values in any order."""

from collections.abc import Mapping, Sequence

import torch

from lowerkit.plugin import QParams, heaviest, require
from lowerkit_nxp.graph import Value

# Of TensorFlow Lite Micro's concatenation.
_MAX_PARTS = 10


def narrow(x: Value, dim: int, start: int, size: int) -> Value:
    if size == x.shape[dim]:
        return x
    shape, axis = (*x.shape[:dim], size, *x.shape[dim + 1 :]), x.axis(dim)
    if x.data is not None:
        return x.graph.emit("SLICE", [x], shape, x.order, fold=lambda data: data.narrow(axis, start, size), at=start)
    begin = x.graph.numbers([start * (d == dim) for d in x.order])
    return x.graph.op("SLICE", [x, begin, x.graph.numbers([shape[d] for d in x.order])], shape, x.order, None)


def concat(parts: Sequence[Value], dim: int, qparams: QParams | None) -> Value:
    while len(parts) > _MAX_PARTS:
        parts = [concat(parts[start : start + _MAX_PARTS], dim, qparams) for start in range(0, len(parts), _MAX_PARTS)]
    lead = heaviest([part for part in parts if part.data is None] or parts)
    arranged = [lead.graph.quantized(part.arranged(lead.order), qparams) for part in parts]
    if len(parts) == 1:
        return arranged[0]
    shape = (*lead.shape[:dim], sum(part.sizes[dim] for part in parts), *lead.shape[dim + 1 :])
    return lead.graph.op("CONCATENATION", arranged, shape, lead.order, None, axis=lead.axis(dim))


def pad(x: Value, amounts: Mapping[int, tuple[int, int]], fill: float | None) -> Value:
    """Before and after each dim named, where a negative amount crops. With no `fill`, it reflects."""
    for dim, (before, after) in amounts.items():
        require(fill is not None or min(before, after) >= 0, "it crops as well as reflects")
        require((size := x.sizes[dim] + min(before, 0) + min(after, 0)) > 0, "it crops all that it was given")
        x = narrow(x, dim, max(-before, 0), size)
    grown = [[max(side, 0) for side in amounts.get(dim, (0, 0))] for dim in range(x.rank)]
    if not any(map(any, grown)):
        return x
    graph, shape = x.graph, tuple(size + sum(sides) for size, sides in zip(x.sizes, grown, strict=True))
    inputs = [x, graph.numbers([grown[dim] for dim in x.order])]
    if fill:
        inputs.append(graph.quantized(graph.full((), fill, torch.float32), x.grid))
    return graph.op("MIRROR_PAD" if fill is None else "PADV2" if fill else "PAD", inputs, shape, x.order, None)


def with_rank(x: Value, rank: int) -> Value:
    """With dims of size 1 put in front."""
    return x.reshaped((1,) * (rank - x.rank) + x.shape) if x.rank < rank else x
