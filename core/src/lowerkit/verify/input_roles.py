"""Guesses what each input of a method is for, so that the values derived for it are ones that it could really have."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.verify.reference import Reference

# A float this far below zero hides a place from a softmax.
_HIDING = -1e4
_CASTS = frozenset({"_to_copy", "to", "type_as"})


@dataclass(frozen=True)
class Signal:
    """Floats that may have any value, such as an image or features."""


@dataclass(frozen=True)
class Mask:
    """A tensor in which one value shows a place, and another hides it."""

    shown: float
    hidden: float


@dataclass(frozen=True)
class Tokens:
    """Integers that pick rows of a table that has `count` rows."""

    count: int


@dataclass(frozen=True)
class Positions:
    """Integers that count places in a sequence."""


@dataclass(frozen=True)
class Integers:
    """Any other integers, such as lengths, offsets or labels."""


Role = Signal | Mask | Tokens | Positions | Integers


def find_roles(method: Reference) -> list[Role | None]:
    """Return the role of each flat input. What is not a tensor with elements has none."""
    inputs = zip(method.signature.inputs, method.example, method.exported.inputs, strict=True)
    return [_find_role(slot.name.lower(), example, node) for slot, example, node in inputs]


def _find_role(name: str, example: Any, node: Node) -> Role | None:
    if not isinstance(example, torch.Tensor) or not example.numel():
        return None
    if example.is_complex():
        return Signal()
    values = example.double()
    is_binary = bool(((values == 0) | (values == 1)).all())
    if example.is_floating_point():
        return _find_float_mask(name, values, torch.finfo(example.dtype).min, is_binary=is_binary) or Signal()
    table = _count_rows_picked_by(node)
    if example.dtype == torch.bool or (is_binary and ("mask" in name or (not table and values.sum() > 1))):
        # PyTorch's own `key_padding_mask` is True for the places that it hides.
        return Mask(0, 1) if "pad" in name or not values.any() else Mask(1, 0)
    if "pos" in name:
        return Positions()
    if table:
        return Tokens(table)
    rows = torch.atleast_1d(values)
    return Positions() if example.dtype != torch.uint8 and (rows.diff() == 1).all() else Integers()


def _find_float_mask(name: str, values: torch.Tensor, lowest: float, *, is_binary: bool) -> Mask | None:
    is_additive = bool(((values == 0) | (values <= _HIDING)).all())
    is_constant = bool((values == values.flatten()[0]).all())
    if is_constant and "mask" not in name:
        return None
    if is_additive:
        return Mask(0, float(values.min()) or lowest)
    return Mask(1, 0) if is_binary else None


def _count_rows_picked_by(node: Node) -> int | None:
    """Return the length of the shortest embedding table that gets the node's integers as they are."""
    counts = []
    for user in node.users:
        if user.target is torch.ops.aten.embedding.default and user.args[1] is node:
            counts.append(ir.largest_shape(user.all_input_nodes[0])[0])
        elif (op_info.only_moves_data(user) or op_info.family(user) in _CASTS) and user.args[0] is node:
            counts.append(_count_rows_picked_by(user) or 0)
    return min(filter(None, counts), default=None)
