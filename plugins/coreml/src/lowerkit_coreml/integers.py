"""Core ML has no int64, and the runtime cuts one down to int32 without a word."""

import operator

import torch
from torch.fx import Node

from lowerkit.plugin import Decline, arguments, constant, only_moves_data, tensor_types

aten = torch.ops.aten
# An index that does not fit is out of range anyway.
_INDEX_ARGUMENTS = ("index", "indices")
_GIVE_INDICES = (
    *(aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.topk.default),
    *(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default),
)
_CHOOSE = (aten.where.self, aten._to_copy.default, operator.getitem)
_LIMIT = 2**31 - 1


def decline_if_too_wide(node: Node) -> Decline | None:
    """Return a reason to decline the op, if an int64 operand or result of the op may not fit."""
    if _fits(node) and all(map(_fits, _values(node))):
        return None
    return Decline("Core ML would cut its int64 values to 32 bits. If they fit, use int32", kind="dtype")


def _fits(node: Node, depth: int = 32) -> bool:
    """Return whether the node's values are known to fit in int32, looking back through at most `depth` ops."""
    if all(tensor.dtype != torch.int64 for tensor in tensor_types(node)):
        return True
    if (data := constant(node)) is not None:
        return bool(((data >= -_LIMIT) & (data <= _LIMIT)).all())
    if node.target in (aten.arange.start_step, aten.arange.default):
        return all(not isinstance(x, int) or abs(x) < 2**15 for x in node.args)  # A size is small too.
    if node.target in _GIVE_INDICES and (len(tensor_types(node)) == 1 or tensor_types(node)[0].dtype != torch.int64):
        return True
    if not depth or not (node.target in _CHOOSE or only_moves_data(node)):
        return False
    operands = node.all_input_nodes if node.target is operator.getitem else _values(node)
    from_float = node.target is aten._to_copy.default and tensor_types(operands[0])[0].dtype.is_floating_point
    return not from_float and all(_fits(x, depth - 1) for x in operands)


def _values(node: Node) -> list[Node]:
    given = [x for name, x in arguments(node).items() if name not in _INDEX_ARGUMENTS]
    return [x for one in given for x in (one if isinstance(one, list | tuple) else [one]) if isinstance(x, Node)]
