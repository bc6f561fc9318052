"""Moving data, on MIL variables."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Shape, Size
from lowerkit_coreml.graph import MilGraph, Var, type_name


def reshape(graph: MilGraph, x: Var, shape: Shape) -> Var:
    """Reshape `x`. Core ML infers one size, which is best spent on one that no tensor of the partition has."""
    if dynamic := [dim for dim, size in enumerate(shape) if not isinstance(size, int)]:
        inferred = min(dynamic, key=lambda dim: graph.knows(shape[dim]))
        shape = (*shape[:inferred], -1, *shape[inferred + 1 :])
    return mb.reshape(x=x, shape=graph.sizes(shape or (1,)))


def with_rank(x: Var, rank: int) -> Var:
    """Return `x` with as many dims of size 1 put in front as give it this rank."""
    return mb.expand_dims(x=x, axes=list(range(rank - x.rank))) if x.rank < rank else x


def stretched(graph: MilGraph, x: Var, dim: int, size: Size) -> Var:
    """Repeat a dim of size 1 by broadcasting. Unlike `tile`, this leaves Core ML a shape that it can infer."""
    ones = graph.ones(size, type_name(x))
    if dim < x.rank - 1:
        ones = mb.expand_dims(x=ones, axes=list(range(1, x.rank - dim)))
    return mb.logical_and(x=x, y=ones) if type_name(x) == "bool" else mb.mul(x=x, y=ones)


def sliced(graph: MilGraph, x: Var, dim: int, start: Size, end: Size | None, step: int = 1) -> Var:
    """Slice along one dim. As in Python, a negative index counts from the end."""

    def along(value: Size, otherwise: int) -> list[Size]:
        return [value if axis == dim else otherwise for axis in range(x.rank)]

    return mb.slice_by_index(
        x=x,
        begin=graph.sizes(along(start, 0)),
        end=graph.sizes(along(end or 0, 0)),
        stride=along(step, 1),
        begin_mask=[axis != dim for axis in range(x.rank)],
        end_mask=[axis != dim or end is None for axis in range(x.rank)],
    )


def pad(graph: MilGraph, x: Var, amounts: Mapping[int, Sequence[int]], fill: float) -> Var:
    """Add `fill` before and after each dim in `amounts`. A negative amount crops."""
    for dim, (before, after) in amounts.items():
        if before < 0 or after < 0:
            x = sliced(graph, x, dim, max(-before, 0), after if after < 0 else None)
    grown = [max(side, 0) for dim in range(x.rank) for side in amounts.get(dim, (0, 0))]
    return mb.pad(x=x, pad=grown, mode="constant", constant_val=graph.number(fill)) if any(grown) else x


def gather(graph: MilGraph, op: str, x: Var, indices: Var, **axis: int) -> Var:
    """Emit the gather named `op`. Core ML gathers no bools, so those go through int32."""
    if x.dtype.__name__ != "bool":
        return getattr(mb, op)(x=x, indices=indices, **axis)
    return graph.cast(gather(graph, op, graph.cast(x, "int32"), indices, **axis), "bool")


def per_channel(graph: MilGraph, vector: Var, rank: int) -> Var:
    """Reshape a vector so that it broadcasts along dim 1 of a tensor of this rank."""
    return reshape(graph, vector, (math.prod(vector.shape), *[1] * (rank - 2))) if rank > 2 else vector


def take(graph: MilGraph, x: Var, dim: int, indices: Sequence[int]) -> Var:
    return gather(graph, "gather", x, np.array(indices, np.int32), axis=dim)
