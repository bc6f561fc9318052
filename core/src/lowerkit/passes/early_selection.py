"""Selects rows before the ops that would otherwise work on all of them.

A detector finds the best class of each of its 8,400 anchors, and then keeps a few anchors. A backend finds the best
score quickly, but only the portable kernels find its place, or gather from a tensor that has to be transposed first.
"""

from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.types import example, product, type_of
from lowerkit.passes.context import PassContext

aten = torch.ops.aten
_VIEWS = (aten.permute.default, aten.select.int, aten.squeeze.dims)
_FINDING_PLACES: dict[Any, Any] = {aten.max.dim: aten.argmax.default, aten.min.dim: aten.argmin.default}


def select_early(method: MethodGraph, _context: PassContext) -> None:
    """Move each selection of a number of rows that depends on data up, before views and the search for a place."""
    passed: list[Node] = []
    for node in list(method.ops()):
        selection: Node | None = node if _is_selection(node) else None
        while selection:
            source = selection.all_input_nodes[0]
            if selection := _move_up(selection):
                passed.append(source)
    # Once the slices of those views have moved too, nothing copies the whole tensor.
    views = {node for node in passed if node.target in _VIEWS}
    for node in list(method.ops()):
        part: Node | None = node if node.target is aten.slice.Tensor else None
        while part and part.all_input_nodes[0] in views:
            part = _move_up(part)


def _is_selection(node: Node) -> bool:
    """Return whether the op takes a number of rows that depends on data from a tensor whose size does not."""
    if node.target is not aten.index_select.default:
        return False
    x, _, places = ir.arguments(node).values()
    return ir.value(places).dim() == 1 and bool(ir.data_dependent_sizes(places)) and not ir.data_dependent_sizes(x)


def _move_up(selection: Node) -> Node | None:
    """Swap a selection or a slice with the op that gives its operand. Return the new one, unless they do not swap."""
    x, dim, *rows = ir.arguments(selection).values()
    if x.op != "call_function" or not (swap := _find_swap(x, dim % ir.value(x).dim())):
        return None
    op, (source, *arguments), source_dim = swap
    with selection.graph.inserting_before(selection):
        earlier = ir.add_op(selection.target, (source, source_dim, *rows), selection, "rows")
        later = ir.add_op(op, (earlier, *arguments), selection, "rest", result=ir.value(selection))
    ir.substitute(selection, later)
    return earlier


def _find_swap(x: Node, dim: int) -> tuple[Any, list[Any], int] | None:
    """Return an op and its arguments that give `x` row by row along `dim`, and the dim of those rows in its operand."""
    is_a_place = ir.is_getitem(x) and x.args[1] == 1 and x.all_input_nodes[0].target in _FINDING_PLACES
    node = x.all_input_nodes[0] if is_a_place else x
    op = _FINDING_PLACES[node.target] if is_a_place else node.target
    if op is aten.permute.default:
        source, order = ir.arguments(node).values()
        return op, [source, order], order[dim]
    if op is aten.squeeze.dims:
        source, dims = ir.arguments(node).values()
        shape = type_of(ir.value(source)).shape
        gone = [one % len(shape) for one in dims if shape[one] == 1]
        return op, [source, gone], [one for one in range(len(shape)) if one not in gone][dim]
    if op in _FINDING_PLACES.values():
        if not all(map(_is_selection, x.users)):  # All the places are needed anyway.
            return None
    elif op not in (aten.select.int, aten.slice.Tensor) or 2 * _count(x) < _count(x.all_input_nodes[0]):
        return None
    source, along, *_ = arguments = list(ir.arguments(node).values())
    rank = ir.value(source).dim()
    if along is None or (ir.value(x).dim() == rank and along % rank == dim):
        return None
    return op, arguments, dim + int(ir.value(x).dim() < rank and along % rank <= dim)


def _count(node: Node) -> int:
    return example(product(type_of(ir.value(node)).shape))
