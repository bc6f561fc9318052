"""Computes only the rows that the model goes on to use.

A classifier reads one token of its last layer, and a language model the logits of one. What leads to
those rows alone, back to where tokens last mix, needs no others.

The pass walks back from each slice to find the ops of which only some rows are read. Then it slices the operands of
the first costly one, and shrinks every result from there on.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.types import regrouping, type_of
from lowerkit.passes.context import PassContext
from lowerkit.upstream.pytorch import Op

aten = torch.ops.aten
_COSTLY = ("linear", "scaled_dot_product_attention")


class _Rows(NamedTuple):
    """A range of indices along one dim of a tensor."""

    dim: int
    # This is negative only along a dynamic dim, where it counts from the end.
    start: int
    length: int


class _Demand(NamedTuple):
    """The only rows of an op's result that are read, and the rows that those take of each operand not needed whole."""

    rows: _Rows
    operands: Mapping[Node, _Rows]


def drop_unused_rows(method: MethodGraph, _context: PassContext) -> None:
    """Move each slice of a result up, to before the costly ops that treat its rows one by one."""
    for graph in method.graphs():
        _narrow_ops(_find_demands(graph))


def _find_demands(graph: Graph) -> dict[Node, _Demand]:
    """Return the ops that could compute fewer rows, from the last to the first."""
    demands: dict[Node, _Demand] = {}
    for node in reversed(graph.nodes):
        read = {demands[user].operands.get(node) if user in demands else _read_slice(user) for user in node.users}
        rows = read.pop() if len(read) == 1 else None  # All its readers must read the same rows.
        if rows and (operands := _find_operand_rows(node, rows)) is not None:
            demands[node] = _Demand(rows, operands)
    return demands


def _narrow_ops(demands: Mapping[Node, _Demand]) -> None:
    narrowed: set[Node] = set()
    for node, (rows, operands) in reversed(list(demands.items())):
        # Slices that reach nothing costly would only stand between ops that a backend fuses.
        if op_info.family(node) in _COSTLY or not narrowed.isdisjoint(operands):
            narrowed.add(node)
            _slice_operands(node, {x: its_rows for x, its_rows in operands.items() if x not in narrowed})
            _shrink_result(node, rows)

    # The model's own slices are left, and now take all that they are given.
    for reader in {user for node in narrowed for user in node.users} - narrowed:
        x = reader.all_input_nodes[0]
        dim, _, length = demands[x].rows
        reader.args = (x, dim, 0) if reader.target is aten.select.int else (x, dim, 0, length)
        reader.kwargs = {}


def _read_slice(node: Node) -> _Rows | None:
    """Return the rows that the node takes of its operand, if it is a `select` or a `slice` of at most half of them."""
    if node.target not in (aten.select.int, aten.slice.Tensor):
        return None
    x, dim, *bounds = ir.arguments(node).values()
    if not all(isinstance(bound, int | None) for bound in bounds):
        return None
    shape = type_of(ir.value(x)).shape
    dim, size = dim % len(shape), shape[dim]
    if node.target is aten.select.int:
        [index] = bounds
        return None if size == 1 else _Rows(dim, index % size if isinstance(size, int) else index, 1)
    if not isinstance(size, int):
        return None
    kept = range(size)[slice(*bounds)]
    return _Rows(dim, kept.start, len(kept)) if kept.step == 1 and 0 < 2 * len(kept) <= size else None


def _find_operand_rows(node: Node, rows: _Rows) -> dict[Node, _Rows] | None:
    """Return the rows that `rows` of the result take of each operand not needed whole, or None if the op mixes rows."""
    if not node.all_input_nodes:
        return None
    x = node.all_input_nodes[0]
    if ir.is_getitem(node):
        return {x: rows} if node.args[1] == 0 and x.target in op_info.ROW_NORMS else None
    if not isinstance(node.target, Op) or ir.is_random(node):
        return None
    family, shape = op_info.family(node), _shape(node)
    # No backend counts back along a dynamic dim, so each such slice would cut a partition.
    if rows.start < 0 and family != "linear":
        return None

    if family == "permute":
        return {x: rows._replace(dim=ir.arguments(node)["dims"][rows.dim] % len(shape))}
    if node.target is aten.view.default:
        for old_dims, new_dims in regrouping(_shape(x), shape) or ():
            if new_dims == [rows.dim] and len(old_dims) == 1:
                return {x: rows._replace(dim=old_dims[0])}
        return None

    # The other ops line their operands up from the last dim, and need all of one that they broadcast.
    from_the_end = rows.dim - len(shape)
    operands = _list_row_wise_operands(node, from_the_end)
    if operands is None:
        return None
    return {
        operand: rows._replace(dim=len(_shape(operand)) + from_the_end)
        for operand in operands
        if len(_shape(operand)) >= -from_the_end and _shape(operand)[from_the_end] != 1
    }


def _list_row_wise_operands(node: Node, dim: int) -> Sequence[Node] | None:
    """Return the operands that the op reads row by row along `dim`, which is negative. None means it mixes rows."""
    op: Any = node.target
    family, named, x = op_info.family(node), ir.arguments(node), node.all_input_nodes[0]
    if torch.Tag.pointwise in op.tags:
        return node.all_input_nodes if isinstance(ir.value(node), torch.Tensor) else None
    if sum(leaf is x for leaf in ir.leaves(node)) > 1:  # It is also needed whole, as the keys of self-attention are.
        return None

    if family == "scaled_dot_product_attention":
        if dim != -2 or named["is_causal"]:
            return None
        return [x, named["attn_mask"]] if named["attn_mask"] else [x]
    if family == "linear":
        is_usual = len(_shape(named["weight"])) == 2 and (not named["bias"] or len(_shape(named["bias"])) == 1)
        return [x] if is_usual and dim < -1 else None
    if op is aten.mean.dim and named["keepdim"] and named["dim"]:
        rank = len(_shape(node))
        return None if dim % rank in [reduced % rank for reduced in named["dim"]] else [x]
    if op in op_info.ROW_NORMS and -dim > len(named["normalized_shape"]):
        return [x]
    return None


def _slice_operands(node: Node, operands: Mapping[Node, _Rows]) -> None:
    with node.graph.inserting_before(node):
        for index, (x, (dim, start, length)) in enumerate(operands.items()):
            if isinstance(_shape(x)[dim], int):
                part = ir.add_op(aten.slice.Tensor, (x, dim, start, start + length), node, f"rows{index}")
            else:  # A slice would have a size that is 1 only if the dim is long enough.
                row = ir.add_op(aten.select.int, (x, dim, start), node, f"row{index}")
                part = ir.add_op(aten.unsqueeze.default, (row, dim), node, f"rows{index}")
            node.replace_input_with(x, part)


def _shrink_result(node: Node, rows: _Rows) -> None:
    def shrink(fake: Any) -> Any:
        with fake.fake_mode:
            return fake.new_empty([rows.length if dim == rows.dim else size for dim, size in enumerate(fake.shape)])

    result = ir.value(node)
    ir.set_value(node, shrink(result) if isinstance(result, torch.Tensor) else tuple(map(shrink, result)))
    if node.target is aten.view.default:
        node.update_arg(1, list(ir.value(node).shape))


def _shape(node: Any) -> Any:
    return ir.tensor_types(node)[0].shape
