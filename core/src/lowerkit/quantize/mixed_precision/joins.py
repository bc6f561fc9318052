"""Finds the ops between static layers that would put tensors of very different ranges on one scale."""

from collections.abc import Collection

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Int8
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.quantized import QParams
from lowerkit.quantize.calibration.channels import ChannelObserver
from lowerkit.quantize.layers.groups import LayerGroup
from lowerkit.quantize.layers.precisions import Layer
from lowerkit.quantize.layers.roles import Roles, is_join
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.settings import FLOAT, INT8

aten = torch.ops.aten
# A range that is too wide by this factor leaves a tensor 4 of its 8 bits.
_TOO_WIDE = 16
# The sums of a residual stream stay in float if its largest channel exceeds a typical one by this factor.
_UNEVEN = 4


def find_joins(plan: QuantizationPlan) -> dict[OpId, QParams]:
    """Return the ops that are no layers and put several ranges on one int8 scale, as `cat` does, with that scale."""
    return {
        ir.identity(node): region.qparams[ir.results(node)[0]]
        for region in plan.find_regions()
        for node in filter(is_join, region.nodes)
        if ir.identity(node) not in plan.layers and plan.roles.of(node) is Int8.SHARES_QPARAMS
        if region.nodes[node] == torch.int8
    }


def list_joins(plan: QuantizationPlan) -> list[LayerGroup]:
    """Return a group for each of those ops, so that it can be ranked with the layers."""
    joins = find_joins(plan)
    return [LayerGroup([node], INT8) for node in plan.method.ops() if ir.identity(node) in joins]


def list_residual_sums(method: MethodGraph, roles: Roles) -> list[Node]:
    """Return the sums that could be in int8, and that a norm reads which cannot."""
    sums = [node for node in method.ops() if node.target is aten.add.Tensor and roles.of(node)]
    return [
        node for node in sums if any(user.target in op_info.ROW_NORMS and not roles.of(user) for user in node.users)
    ]


def keep_uneven_streams_in_float(plan: QuantizationPlan, observer: ChannelObserver) -> None:
    """Leave in float the sums of each residual stream that has outlier channels."""
    for node in list_residual_sums(plan.method, plan.roles):
        channels = observer.get((ir.identity(node), -1))
        if channels and channels.excess.max() >= _UNEVEN:
            reason = "it is part of a residual stream with outlier channels, which a norm reads in float anyway"
            plan.layers[ir.identity(node)] = Layer(node, FLOAT, reason)


def keep_wide_joins_in_float(plan: QuantizationPlan) -> None:
    """Leave in float the joins whose one scale is far too coarse for an operand, unless it is rounded later anyway.

    On a backend without float the join then falls back, which is better than losing a detector's scores.
    """
    for region in plan.find_regions():
        for node, widening in region.widenings.items():
            if widening >= _TOO_WIDE and not _is_computed_with(node, region.nodes):
                reason = f"one scale would be {widening:.0f} times too coarse for one of its operands"
                plan.layers[ir.identity(node)] = Layer(node, FLOAT, reason)


def warn_of_wide_joins(plan: QuantizationPlan) -> str:
    """Tell of the joins that are in int8 though their scale is far too coarse, if there are any."""
    wide = {node: by for region in plan.find_regions() for node, by in region.widenings.items() if by >= _TOO_WIDE}
    if not wide:
        return ""
    node = max(wide, key=wide.__getitem__)
    more = f" So it is with {len(wide) - 1} more." if len(wide) > 1 else ""
    return (
        f"{ir.describe(node)} joins tensors of very different ranges, and their one int8 scale is {wide[node]:.0f} "
        f"times too coarse for the smallest.{more} Keep them apart, give them like ranges, or use "
        "Quantize(min_sqnr=...)."
    )


def _is_computed_with(tensor: Node, in_int8: Collection[Node]) -> bool:
    """Return whether an op in int8 does arithmetic on the tensor, for which it would be rounded in any case."""
    for user in tensor.users:
        is_move = ir.is_getitem(user) or op_info.only_moves_data(user)
        if _is_computed_with(user, in_int8) if is_move else user in in_int8:
            return True
    return False
