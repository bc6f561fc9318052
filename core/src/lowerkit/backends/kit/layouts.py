"""Layout inference: the order in memory of each node's result, decided before any support question.

A rule names one of the layouts below. A node without one holds its result contiguous, so a format
stops at every op that the backend does not know or has declined.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir.types import Formats, Order, Shape, TensorType, channels_last, contiguous, example, regrouping, type_of

# A layout returns the order of an op's result, from the op, the types of its run-time operands and the result's shape.
Layout: TypeAlias = Callable[[Node, Sequence[TensorType], Shape], Order]
T = TypeVar("T", bound=TensorType)


def CONTIGUOUS(_node: Node, _operands: Sequence[TensorType], shape: Shape) -> Order:
    """The result has PyTorch's usual order."""
    return contiguous(len(shape))


def CHANNELS_LAST(_node: Node, _operands: Sequence[TensorType], shape: Shape) -> Order:
    """The result has its channels innermost."""
    return channels_last(len(shape))


def INHERITED(_node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """The largest operand stays where it is. This suits ops that work in any order."""
    peers = [operand for operand in operands if operand.rank == len(shape)]
    return heaviest(peers).order if peers else contiguous(len(shape))


def PERMUTED(node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """The data of a `permute` stays where it is, and its dims get new numbers."""
    dims = [dim % len(shape) for dim in ir.arguments(node)["dims"]]
    return tuple(dims.index(dim) for dim in operands[0].order)


def RESHAPED(_node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """The data of a view stays where it is if an order of the new dims describes it."""
    return reshaped_order(operands[0], shape) or contiguous(len(shape))


def ROWS(node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """The op's `dim`, or else its last dim, goes innermost. This suits kernels that work along that dim."""
    if not shape or operands[0].rank != len(shape):
        return contiguous(len(shape))
    last = ir.arguments(node).get("dim", -1) % len(shape)
    return (*(dim for dim in operands[0].order if dim != last), last)


def REDUCED(node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """The dims that are left stay in their order."""
    x, dims = operands[0], ir.arguments(node).get("dim", [])
    if len(shape) in (0, x.rank):
        return x.order if shape else ()
    dropped = {dim % x.rank for dim in (dims if isinstance(dims, list | tuple) else [dims])}
    kept = [dim for dim in range(x.rank) if dim not in dropped]
    return tuple(kept.index(dim) for dim in x.order if dim in kept)


def heaviest(operands: Sequence[T]) -> T:
    """Return the operand that would cost most to transpose. Of two alike, that is one which is not contiguous."""
    return max(operands, key=lambda x: (math.prod(map(example, x.shape)), x.order != contiguous(x.rank)))


def reshaped_order(x: TensorType, shape: Shape) -> Order | None:
    """Return the order in which `x`, as it lies in memory, already is a tensor of `shape`."""
    stored = [dim for dim in x.order if x.shape[dim] != 1]
    if stored == sorted(stored):
        return contiguous(len(shape))
    groups = regrouping(x.shape, shape)
    if groups is None:
        return None
    groups.sort(key=lambda group: stored.index(group[0][0]))
    if [dim for old, _ in groups for dim in old] != stored:
        return None
    order = [dim for _, new in groups for dim in new]
    # A dim of size 1 can lie anywhere. These places give the orders that convolutions ask for.
    first = min(order)
    for dim in reversed(range(first, len(shape))):
        if dim not in order:
            order.insert(order.index(dim + 1) if dim + 1 in order else len(order), dim)
    return (*range(first), *order)


def infer(graph: Graph, layouts: Mapping[object, Layout], formats: Formats, elsewhere: Collection[Node]) -> None:
    """Add to `formats` the order of each result that its op's layout does not leave contiguous."""
    for node in ir.ops(graph):
        layout, results = layouts.get(node.target), ir.tensors(ir.value(node))
        if layout is None or node in elsewhere or not results:
            continue
        operands = [type_in_format(operand, formats) for operand in node.all_input_nodes if _is_activation(operand)]
        shape = type_of(results[0]).shape
        if operands and (order := layout(node, operands, shape)) != contiguous(len(shape)):
            for holder in (node, *ir.getitems(node)):
                if holder.target is not operator.getitem or ir.value(holder).dim() == len(shape):
                    formats[holder] = order


def type_in_format(node: Node, formats: Mapping[Node, Order]) -> TensorType:
    """Return the type of the node's result, in the order that was inferred for it."""
    return type_of(ir.value(node), formats.get(node))


def _is_activation(node: Node) -> bool:
    return isinstance(ir.value(node), torch.Tensor) and ir.constant(node) is None
