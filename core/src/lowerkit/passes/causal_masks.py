"""Recognizes the mask of attention that shows each query only the places up to its own, and computes a part of it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.ir.types import Size, type_of
from lowerkit.upstream.pytorch import Op

aten = torch.ops.aten


def find_last_places(mask: Node) -> Node | None:
    """Return integers whose largest is the last place that the mask may show, if it shows most of those before too."""
    conditions = list(_list_conditions(mask))
    if any(2 * window < _width(mask) for window in map(_match_window, conditions) if window):
        return None
    return next(filter(None, (_match_comparison(one, aten.le.Tensor, aten.ge.Tensor) for one in conditions)), None)


def take_columns(mask: Node, places: Node, beside: Node) -> Node:
    """Add the ops that compute only these `places` of the mask's last dim, and return their result."""
    taken: dict[Node, Node] = {}

    def take(x: Any) -> Any:
        if not isinstance(x, Node) or _width(x) != _width(mask):
            return x  # It is broadcast along that dim.
        if x not in taken:
            taken[x] = add_narrow_op(x)
        return taken[x]

    def add_narrow_op(x: Node) -> Node:
        op: Any = x.target
        args: Any
        kwargs: Any
        shape = [*ir.value(x).shape[:-1], ir.value(places).shape[0]]
        if _counts_up(x):
            op, args, kwargs = aten.view.default, (places, [*shape[:-1], -1]), {}
        elif _only_adds_dims(x):
            op, args, kwargs = aten.view.default, (take(x.args[0]), shape), {}
        elif isinstance(op, Op) and torch.Tag.pointwise in op.tags and not ir.is_random(x):
            args, kwargs = ir.map_arguments(x, take)
        else:
            op, args, kwargs = aten.index_select.default, (x, -1, places), {}
        with ir.value(x).fake_mode:
            result = ir.value(x).new_empty(shape)
        return ir.add_op(op, args, beside, f"used_mask{len(taken)}", kwargs=kwargs, result=result)

    narrow: Node = take(mask)
    return narrow


def _list_conditions(mask: Node) -> Iterator[Node]:
    """Yield the masks that must all show a place for this one to show it."""
    is_conjunction = mask.target in (aten.bitwise_and.Tensor, aten.logical_and.default)
    if not is_conjunction and not _only_adds_dims(mask):
        yield mask
        return
    for operand in mask.all_input_nodes:
        if _width(operand) == _width(mask):
            yield from _list_conditions(operand)


def _match_comparison(condition: Node, op: Op, mirrored: Op) -> Node | None:
    """Return `limits`, if the condition is `op(arange(places), limits)` with an integer for each row."""
    if condition.target not in (op, mirrored):
        return None
    places, limits = condition.args if condition.target is op else reversed(condition.args)
    if not isinstance(limits, Node) or not isinstance(places, Node) or not _counts_up(places):
        return None
    return limits if ir.value(limits).dtype == torch.int64 and _width(limits) == 1 else None


def _match_window(condition: Node) -> int | None:
    """Return `window`, if the condition is `arange(places) > positions - window`."""
    limits = _match_comparison(condition, aten.gt.Tensor, aten.lt.Tensor)
    limits = limits or _match_comparison(condition, aten.ge.Tensor, aten.le.Tensor)
    if not limits:
        return None
    window = limits.args[1] if op_info.family(limits) == "sub" else None
    return window if isinstance(window, int) else 1  # A start that is not understood may leave out nearly all.


def _counts_up(x: Node) -> bool:
    """Return whether the node is the constant 0, 1, 2 and so on along its last dim, and has no other long dim."""
    data = ir.constant(x)
    if data is None or data.dtype != torch.int64 or data.numel() != _width(x):
        return False
    return torch.equal(data.flatten(), torch.arange(data.numel()))


def _only_adds_dims(x: Node) -> bool:
    return x.target in (aten.unsqueeze.default, aten.view.default) and _width(x.all_input_nodes[0]) == _width(x)


def _width(x: Node) -> Any:
    shape: tuple[Size, ...] = type_of(ir.value(x)).shape
    return shape[-1] if shape else 1
