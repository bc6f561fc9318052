"""Finds the ops between static layers that would put tensors of very different ranges on one scale."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.channels import Survey
from lowerkit.quantize.layers import Layer, Precisions
from lowerkit.quantize.roles import Roles
from lowerkit.settings import FLOAT

aten = torch.ops.aten
# A range that is so many times too wide leaves a tensor 4 of its 8 bits.
_TOO_WIDE = 16
# The sums of a residual stream stay in float if its largest channel reaches so many times as far as a typical one.
_UNEVEN = 4


class WideJoins(NamedTuple):
    # These stay in float, where that costs nothing.
    in_float: Mapping[OpId, Layer]
    # This tells the user of the others, if there are any.
    warning: str


def list_residual_sums(method: MethodGraph, roles: Roles) -> list[Node]:
    """Return the sums that could be in int8, and that a norm reads which cannot."""
    sums = [node for node in method.ops() if node.target is aten.add.Tensor and roles.of(node)]
    return [
        node for node in sums if any(user.target in op_info.ROW_NORMS and not roles.of(user) for user in node.users)
    ]


def keep_uneven_streams_in_float(method: MethodGraph, roles: Roles, found: Survey) -> dict[OpId, Layer]:
    """Return the sums of each residual stream that has outlier channels. The norms take it in float anyway."""
    layers = {}
    for node in list_residual_sums(method, roles):
        channels = found.channels.get((ir.identity(node), -1))
        if channels and channels.excess.max() >= _UNEVEN:
            reason = "it is part of a residual stream with outlier channels, which a norm reads in float anyway"
            layers[ir.identity(node)] = Layer(node, FLOAT, reason)
    return layers


def find_wide_joins(annotator: Annotator, precisions: Precisions, *, may_use_float: bool) -> WideJoins:
    """Sort the joins, such as `cat`, whose one scale is far too coarse for an operand."""
    in_float, others = {}, []
    for region in annotator.find_regions(precisions):
        for node, widening in region.widenings.items():
            if widening < _TOO_WIDE:
                continue
            harm = f"would be {widening:.0f} times too coarse for one of its operands"
            if may_use_float and not annotator.roles.needs_int8(node) and not _is_computed_with(node, region.nodes):
                in_float[ir.identity(node)] = Layer(node, FLOAT, f"one scale {harm}")
            else:
                others.append((widening, node))
    if not others:
        return WideJoins(in_float, "")
    widening, node = max(others, key=lambda one: one[0])
    more = f" So it is with {len(others) - 1} more." if len(others) > 1 else ""
    warning = (
        f"{ir.describe(node)} joins tensors of very different ranges, and their one int8 scale is {widening:.0f} times "
        f"too coarse for the smallest.{more} Keep them apart, give them like ranges, or use Quantize(min_sqnr=...)."
    )
    return WideJoins(in_float, warning)


def _is_computed_with(tensor: Node, in_int8: Collection[Node]) -> bool:
    """Return whether an op in int8 does arithmetic on the tensor, for which it would be rounded in any case."""
    for user in tensor.users:
        is_move = ir.is_getitem(user) or op_info.only_moves_data(user)
        if _is_computed_with(user, in_int8) if is_move else user in in_int8:
            return True
    return False
