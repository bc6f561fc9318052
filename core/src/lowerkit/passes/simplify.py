"""Rewrites that remove work on every backend: identities, repeated ops, and needless reshapes."""

from collections.abc import Hashable
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.types import type_of
from lowerkit.ir.weights import raw
from lowerkit.passes.context import PassContext
from lowerkit.upstream.pytorch import Op, schema

aten = torch.ops.aten
VIEWS = frozenset({aten.view.default, aten._unsafe_view.default, aten.reshape.default})
# These give their operand back if they leave its shape and dtype as they were.
_MAYBE_IDENTITIES = VIEWS | {
    aten._to_copy.default,
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.expand.default,
    aten.lift_fresh.default,
    aten.lift_fresh_copy.default,
    aten.repeat.default,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.squeeze.dims,
}
_SMALL_CONSTANT = 1024


def simplify(method: MethodGraph, _context: PassContext) -> None:
    """Remove the ops that do nothing, repeat another, or have no reader."""
    for graph in method.graphs():
        simplify_graph(graph)


def simplify_graph(graph: Graph) -> None:
    """Simplify one graph, without the bodies that it calls."""
    first_with_value: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        _canonicalize(node)
        replacement = _find_unchanged_operand(node)
        if replacement is None and (key := _value_key(node)) is not None:
            replacement = first_with_value.setdefault(key, node)
        if replacement is not None and replacement is not node:
            ir.substitute(node, replacement)
    ir.drop_unused(graph)


def _canonicalize(node: Node) -> None:
    """Write the op in the one form that the other rewrites and the backends look for."""
    node.target = _as_view(node.target)
    if node.target is aten.full_like.default:  # It needs only a shape, and may then be folded.
        node.target, node.args = aten.full.default, (list(ir.value(node).shape), node.args[1])
        node.kwargs = {"dtype": ir.value(node).dtype}
    elif node.target in VIEWS:
        _skip_view_of_view(node)
    elif node.target is aten.cat.default:
        _drop_empty_parts(node)
    elif node.target is aten.slice.Tensor:
        _skip_repetition(node)


def _as_view(op: Any) -> Any:
    """Return `permute` for `permute_copy`, and so on. Where tensors are values they are the same."""
    if not isinstance(op, Op) or torch.Tag.view_copy not in op.tags:
        return op
    views = getattr(aten, op.overloadpacket.__name__.removesuffix("_copy"))
    return getattr(views, schema(op).overload_name or "default", op)


def _skip_repetition(part: Node) -> None:
    """Turn a slice of indices along a dim that was only broadcast into a smaller broadcast."""
    whole = part.all_input_nodes[0]
    if whole.target not in (aten.expand.default, aten.repeat.default):
        return
    source, shape = whole.all_input_nodes[0], type_of(ir.value(part)).shape
    sizes = (1,) * (len(shape) - ir.value(source).dim()) + type_of(ir.value(source)).shape
    is_a_broadcast = all(size in (1, new) for size, new in zip(sizes, type_of(ir.value(whole)).shape, strict=True))
    if is_a_broadcast and sizes[ir.arguments(part)["dim"]] == 1 and ir.value(part).dtype == torch.int64:
        part.target, part.args, part.kwargs = aten.expand.default, (source, list(ir.value(part).shape)), {}


def _drop_empty_parts(cat: Node) -> None:
    filled = _list_filled_parts(cat)
    # An empty part of another dtype may be what promotes the others.
    if filled and all(ir.value(part).dtype == ir.value(cat).dtype for part in filled):
        cat.update_arg(0, filled)


def _list_filled_parts(cat: Node) -> list[Node]:
    parts: Any = cat.args[0]
    return [part for part in parts if 0 not in type_of(ir.value(part)).shape]


def _find_unchanged_operand(node: Node) -> Node | None:
    """Return the operand that the op gives back as it is, if there is one."""
    if node.op != "call_function" or not node.args:
        return None
    operand = _find_operand_with_same_values(node)
    return operand if isinstance(operand, Node) and type_of(ir.value(operand)) == type_of(ir.value(node)) else None


def _find_operand_with_same_values(node: Node) -> Any:
    """Return the argument that the op's result equals, provided that the two have one shape and dtype."""
    op, args = node.target, cast(Any, node.args)
    if op is aten.slice.Tensor and args[0].target is aten.cat.default and (part := _find_sliced_part(node)):
        return part
    if op in _MAYBE_IDENTITIES:
        return args[0]
    if op is aten.copy.default:
        return args[1]
    if op is aten.cat.default and len(parts := _list_filled_parts(node)) == 1:
        return parts[0]
    if op is aten.permute.default and all(dim % len(args[1]) == place for place, dim in enumerate(args[1])):
        return args[0]
    if op is aten.constant_pad_nd.default and all(_is_number(amount, 0) for amount in args[1]):
        return args[0]
    if op is aten.mul.Tensor and _is_number(args[1], 1):
        return args[0]
    # This does not hold for floats, where -0.0 + 0 is another number.
    if op in (aten.add.Tensor, aten.sub.Tensor) and _is_number(args[1], 0) and not ir.value(node).is_floating_point():
        return args[0]
    if op is aten.view_as_real.default and args[0].target is aten.view_as_complex.default:
        return args[0].args[0]
    return None


def _find_sliced_part(node: Node) -> Node | None:
    """Return the operand of a concatenation that a slice takes out again, as between two ops on complex numbers."""
    cat, dim, start, _end, step = ir.arguments(node).values()
    joined_dim = ir.arguments(cat)["dim"]
    if step != 1 or (dim - joined_dim) % ir.value(cat).dim() or not type_of(ir.value(cat)).is_static(dim):
        return None
    offset = 0
    for part in _list_filled_parts(cat) if isinstance(start or 0, int) else ():
        if offset == (start or 0):
            return part if type_of(ir.value(part)) == type_of(ir.value(node)) else None
        offset += ir.value(part).shape[dim]
    return None


def _is_number(argument: Any, number: int) -> bool:
    return isinstance(argument, int | float) and argument == number


def _skip_view_of_view(node: Node) -> None:
    source = node.all_input_nodes[0]
    if source.target in VIEWS:
        node.update_arg(0, source.args[0])


def _value_key(node: Node) -> Hashable:
    """Return a key that is equal for nodes that have the same value, or None if that cannot be told."""
    if (data := ir.constant(node)) is not None:
        if (weight := ir.quantized_weight(node)) is None:
            return _data_key(data)
        # Equal floats can stand for other bits or scales, and each reader's kernel relies on its own.
        return _data_key(data), weight.bits, _data_key(weight.scales), _data_key(weight.zero_points)
    is_pure = isinstance(node.target, Op) and not ir.is_random(node)
    if not (is_pure or ir.is_getitem(node)) or ir.has_mark(node, ir.Mark.UNSHARED):
        return None

    def freeze(argument: Any) -> Hashable:
        if isinstance(argument, list | tuple):
            return tuple(map(freeze, argument))
        # Numbers are compared as text, since 1 == 1.0 == True and 0.0 == -0.0.
        return argument if isinstance(argument, Node) else repr(argument)

    # Two ops may find the same size under two names, and later ops need each of them.
    return node.target, freeze(node.args), freeze(sorted(node.kwargs.items())), frozenset(ir.found_sizes(node))


def _data_key(data: torch.Tensor | None) -> Hashable:
    """Return a key by which small tensors are equal if their values are, and large ones if they share memory."""
    if data is None:
        return None
    content = bytes(raw(data)) if data.numel() <= _SMALL_CONSTANT else (data.data_ptr(), data.stride())
    return content, data.shape, data.dtype
