"""Writes an op on tensors of very many dims in fewer, by merging the dims that it treats alike.

The views that this leaves between two such ops cancel. Those at the ends cost nothing outside a delegate.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.hookspecs import GraphPass
from lowerkit.ir import op_info
from lowerkit.ir.inline import replace_op
from lowerkit.ir.types import type_of
from lowerkit.upstream.pytorch import Op, call, pytree

aten = torch.ops.aten
_ALONG_DIMS = frozenset(
    "_log_softmax _softmax amax amin cat cumsum flip index_select mean select slice sum var".split()
)


def reduce_ranks(limit: int) -> GraphPass:
    """Return the graph pass for a backend whose tensors have at most `limit` dims."""

    def merge_dims(ops: Sequence[Node]) -> bool:
        has_changed = False
        for node in ops:
            tensors = ir.tensors([ir.value(x) for x in (node, *node.all_input_nodes)])
            if not isinstance(node.target, Op) or all(x.dim() <= limit for x in tensors):
                continue
            if _can_merge_dims(node) and all(type_of(x).is_static() and x.numel() for x in tensors):
                has_changed |= replace_op(node, partial(_compute_in_fewer_dims, node, limit))
        return has_changed

    return merge_dims


def _can_merge_dims(node: Node) -> bool:
    return _broadcasts(node) or op_info.family(node) in (*_ALONG_DIMS, "linear", "permute", "squeeze", "unsqueeze")


def _broadcasts(node: Node) -> bool:
    """Return whether each element of the op's result comes from the same place in its broadcast operands."""
    op: Any = node.target
    return torch.Tag.pointwise in op.tags or op_info.family(node) in ("_to_copy", "expand", "where")


def _compute_in_fewer_dims(node: Node, limit: int, /, *args: Any, **kwargs: Any) -> Any:
    """Compute the op between views, or return NotImplemented if it would still have more than `limit` dims."""
    named = ir.arguments(node)
    named |= dict(zip(named, args, strict=False)) | kwargs
    x, family, shape = ir.tensors(list(named.values()))[0], op_info.family(node), list(ir.value(node).shape)
    if family in ("squeeze", "unsqueeze"):
        return aten.view(x, shape)
    if family == "linear":
        result = aten.linear(aten.view(x, [-1, x.shape[-1]]), named["weight"], named["bias"])
    elif family == "permute":
        result = _permute(x, [dim % x.dim() for dim in named["dims"]])
    elif _broadcasts(node):
        result = _broadcast(node.target, named, shape)
    else:
        result = _apply_along_dims(node.target, named, x.dim())
    return aten.view(result, shape) if result.dim() <= limit else NotImplemented


def _find_runs(kinds: Sequence[object]) -> list[list[int]]:
    """Return the runs of neighbouring dims that are of one kind, without the dims whose kind is None."""
    dims = [dim for dim, kind in enumerate(kinds) if kind is not None]
    return [list(run) for _, run in itertools.groupby(dims, lambda dim: kinds[dim])]


def _merge_runs(x: Tensor, runs: Sequence[Sequence[int]], rank: int) -> Tensor:
    """Return `x` with one dim for each run. The runs count dims as if `x` were broadcast to `rank`."""
    sizes = _pad_shape(x, rank)
    return aten.view(x, [math.prod(sizes[dim] for dim in run) for run in runs]) if x.dim() else x


def _pad_shape(x: Tensor, rank: int) -> list[int]:
    return [1] * (rank - x.dim()) + list(x.shape)


def _permute(x: Tensor, dims: list[int]) -> Tensor:
    """Permute `x` with the dims merged that stay neighbours, which are those that move equally far."""
    before = [dim for dim in range(x.dim()) if x.shape[dim] > 1]
    after = [dim for dim in dims if dim in before]
    runs = _find_runs([after.index(dim) - before.index(dim) if dim in before else None for dim in range(x.dim())])
    order = sorted(range(len(runs)), key=lambda run: dims.index(runs[run][0]))
    return aten.permute(_merge_runs(x, runs, x.dim()), order)


def _broadcast(op: Any, named: dict[str, Any], shape: list[int]) -> Tensor:
    """Call the op with the dims merged along which the same operands are broadcast."""
    shapes = [_pad_shape(x, len(shape)) for x in ir.tensors(list(named.values()))]
    kinds = [[sizes[dim] > 1 for sizes in shapes] if size > 1 else None for dim, size in enumerate(shape)]
    runs = _find_runs(kinds) or [[0]]
    named = pytree.tree_map_only(Tensor, lambda x: _merge_runs(x, runs, len(shape)), named)
    if "size" in named:
        named["size"] = [math.prod(shape[dim] for dim in run) for run in runs]
    return call(op, *named.values())


def _apply_along_dims(op: Any, named: dict[str, Any], rank: int) -> Tensor:
    """Call the op with the dims merged that it works along, and those that it does not."""
    dim_argument = "dims" if "dims" in named else "dim"
    takes_one_dim = isinstance(named[dim_argument], int)
    given = [named[dim_argument]] if takes_one_dim else named[dim_argument] or range(rank)
    dims = {dim % rank for dim in given}
    runs = _find_runs([dim in dims for dim in range(rank)])
    new_dims = [index for index, run in enumerate(runs) if run[0] in dims]

    operand = next(iter(named))  # This is a tensor, or for `cat` a list of them.
    merged = pytree.tree_map_only(Tensor, lambda x: _merge_runs(x, runs, rank), named[operand])
    return call(op, *{**named, operand: merged, dim_argument: new_dims[0] if takes_one_dim else new_dims}.values())
