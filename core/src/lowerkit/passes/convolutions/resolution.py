"""Runs a 1x1 convolution where the image is smallest: before an upsampling, or after an average pool.

It mixes only channels and those mix only places, with weights that add up to 1. So the two can be swapped.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.types import example
from lowerkit.passes.context import PassContext
from lowerkit.passes.convolutions.linear_maps import (
    find_convolutions,
    is_in_plain_float32,
    may_absorb,
    read_combination,
    read_parameters,
    read_windows,
    scale_outputs,
    set_parameters,
    shape_of,
    with_channels,
)

aten = torch.ops.aten
_UPSAMPLINGS = (aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec)
# A resize, a pool or an addition costs about this number of a product's multiply-adds for each element.
_COST_OF_A_PASS = 16


class _Layer(NamedTuple):
    """A 1x1 convolution, with the norms and scales that follow it."""

    node: Node
    # This is the last of those ops, or else the convolution.
    result: Node
    ops: Sequence[Node]
    scale: Tensor
    offset: Tensor

    def fold(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of one convolution that does it all."""
        weight, bias = read_parameters(self.node)
        return scale_outputs(weight, self.scale), bias * self.scale + self.offset


def convolve_at_low_resolution(method: MethodGraph, context: PassContext) -> None:
    """Swap each 1x1 convolution with an upsampling before it or a pool after it, where that is less work."""
    for node in find_convolutions(method):
        is_pointwise = all((w.kernel, w.stride, w.before) == (1, 1, 0) for w in read_windows(node))
        if not is_pointwise or ir.value(node).dim() != 4 or not is_in_plain_float32(node):
            continue
        if ir.arguments(node)["groups"] > 1 or ir.data_dependent_sizes(node):
            continue
        parts = _list_parts(node.all_input_nodes[0], context)
        upsampled = [part for part in parts if _gains_before(part, node, is_alone=len(parts) == 1)]
        layer = _read_layer(node, context)
        if upsampled:
            _convolve_before_upsampling(layer, parts, upsampled)
        elif pool := _find_pool_that_gains(layer):
            _convolve_after_pool(layer, pool)
    for graph in method.graphs():
        ir.drop_unused(graph)


def _read_layer(node: Node, context: PassContext) -> _Layer:
    channels = ir.value(node).shape[1]
    layer = _Layer(node, node, [], torch.ones(channels), torch.zeros(channels))
    while len(layer.result.users) == 1:
        [op] = layer.result.users
        result = next(iter(ir.getitems(op)), op)
        combination = read_combination(result)
        if not combination or [x for x, _ in combination.terms] != [layer.result]:
            break
        [(_, factors)] = combination.terms
        scale, offset = layer.scale * factors, layer.offset * factors + combination.offset
        if not (scale.isfinite().all() and offset.isfinite().all() and may_absorb(node, [op], context)):
            break
        layer = _Layer(node, result, [*layer.ops, op], scale, offset)
    return layer


def _list_parts(x: Node, context: PassContext) -> list[Node]:
    """Return the tensors whose channels make up a layer's input, if the layer may become a sum over those."""
    # In int8 each term of that sum would be rounded.
    if x.target is not aten.cat.default or len(x.users) > 1 or context.is_quantizing:
        return [x]
    parts, dim = ir.arguments(x).values()
    are_alike = all(ir.value(part).dim() == 4 and ir.value(part).dtype == torch.float32 for part in parts)
    are_static = are_alike and all(isinstance(shape_of(part)[1], int) for part in parts)
    return list(parts) if dim % 4 == 1 and are_static and len(set(parts)) == len(parts) else [x]


def _gains_before(part: Node, layer: Node, *, is_alone: bool) -> bool:
    """Return whether a part of the layer's input is upsampled, and is better multiplied before that."""
    if part.target not in _UPSAMPLINGS:
        return False
    inputs, outputs = example(shape_of(part)[1]), example(shape_of(layer)[1])
    saved = inputs * outputs * (1 - _count_pixels(part.all_input_nodes[0]) / _count_pixels(part))
    # The result is upsampled in the place of the input, and then added to that of the other parts.
    added = outputs - (inputs if len(part.users) == 1 else 0) + (0 if is_alone else outputs)
    return saved > max(_COST_OF_A_PASS * added, 0)


def _convolve_before_upsampling(layer: _Layer, parts: Sequence[Node], upsampled: Sequence[Node]) -> None:
    node, (weight, bias) = layer.node, layer.fold()
    blocks = dict(zip(parts, weight.split([ir.value(part).shape[1] for part in parts], 1), strict=True))
    terms: list[Node] = []

    def convolve(x: Node, block: Tensor) -> Node:
        result = with_channels(x, len(weight))
        product = ir.add_op(node.target, (x, *node.args[1:]), node, f"product{len(terms)}", result=result)
        set_parameters(product, block.contiguous(), None if terms else bias)
        return product

    def add(left: Node, right: Node) -> Node:
        name = f"sum{terms.index(right)}"
        return ir.add_op(aten.add.Tensor, (left, right), node, name, result=ir.value(node), is_piece=True)

    with node.graph.inserting_before(node):
        for part in upsampled:
            small, *how = ir.arguments(part).values()
            arguments = (convolve(small, blocks[part]), *how)
            terms.append(ir.add_op(part.target, arguments, part, f"of_{node.name}", result=ir.value(node)))
        if others := [part for part in parts if part not in upsampled]:
            block = torch.cat([blocks[part] for part in others], 1)
            joined = with_channels(node, block.shape[1])
            x = ir.add_op(aten.cat.default, (others, 1), node.all_input_nodes[0], "rest", result=joined)
            terms.append(convolve(x, block))
        ir.substitute(layer.result, reduce(add, terms))


def _find_pool_that_gains(layer: _Layer) -> Node | None:
    pool, *others = layer.result.users or [None]
    if pool is None or others or not _averages_places(pool):
        return None
    outputs, inputs = ir.value(layer.node.all_input_nodes[1]).shape[:2]
    saved = inputs * outputs * (1 - _count_pixels(pool) / _count_pixels(layer.node))
    return pool if saved > max(_COST_OF_A_PASS * (inputs - outputs), 0) else None


def _averages_places(op: Node) -> bool:
    """Return whether each element of the op's result is a mean within one channel, in which no padding counts."""
    if op.target not in (aten.avg_pool2d.default, aten._adaptive_avg_pool2d.default, aten.mean.dim):
        return False
    named = ir.arguments(op)
    if op.target is aten.mean.dim:
        dims = {dim % 4 for dim in named["dim"] or range(4)}
        return named["keepdim"] and dims <= {2, 3} and named["dtype"] is None
    counts_padding = named.get("count_include_pad") and any(named["padding"])
    return not counts_padding and not named.get("divisor_override")


def _convolve_after_pool(layer: _Layer, pool: Node) -> None:
    node, x = layer.node, layer.node.all_input_nodes[0]
    result = ir.value(pool)
    pool.replace_all_uses_with(node)
    pool.update_arg(0, x)
    ir.set_value(pool, with_channels(pool, ir.value(x).shape[1]))
    node.prepend(pool)
    node.update_arg(0, pool)
    ir.set_value(node, result)
    if layer.ops:
        set_parameters(node, *layer.fold())


def _count_pixels(image: Node) -> int:
    return max(math.prod(map(example, shape_of(image)[2:])), 1)
