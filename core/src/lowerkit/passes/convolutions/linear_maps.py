"""Reads convolutions, and the scales and shifts around them, as the linear maps that they are."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, weights
from lowerkit.ir.batch_norm import scale_and_offset
from lowerkit.ir.types import Shape, type_of
from lowerkit.ir.windows import Window, convolution_windows
from lowerkit.passes.context import PassContext

aten = torch.ops.aten
SUMS = (aten.add.Tensor, aten.sub.Tensor)


class Combination(NamedTuple):
    """An op that adds an offset to multiples of tensors of its own shape. Each number holds for one channel."""

    # These are the tensors, each with its factors.
    terms: Sequence[tuple[Node, Tensor]]
    offset: Tensor


def find_convolutions(method: MethodGraph) -> list[Node]:
    """Return the convolutions whose constant weight no other op reads, so that a changed one takes its place."""
    layers = [node for node in method.ops() if node.target is aten.convolution.default]
    shared = weights.shared(method.ops()) if layers else frozenset()
    return [
        layer
        for layer in layers
        if ir.constant(layer.args[1]) is not None
        and layer.args[1] not in shared
        and not ir.arguments(layer)["transposed"]
        and not any(isinstance(leaf, ir.SYMBOLIC) for leaf in ir.leaves(layer))
    ]


def is_in_plain_float32(layer: Node) -> bool:
    """Return whether the layer's weight and bias are constants that can be added to, with no integers behind them."""
    named = ir.arguments(layer)
    parameters = [named[name] for name in ("weight", "bias") if named[name] is not None]
    return ir.value(layer).dtype == torch.float32 and all(
        ir.constant(x) is not None and not ir.quantized_weight(x) and not ir.has_mark(x, ir.Mark.WAS_QUANTIZED)
        for x in parameters
    )


def may_absorb(layer: Node, ops: Iterable[Node], context: PassContext) -> bool:
    """Return whether the layer may do the work of these ops, which it may not if the user has singled one out."""
    return all(patterns.match(layer) or not patterns.match(op) for op in ops for patterns in context.patterns)


def read_windows(layer: Node) -> list[Window]:
    named = ir.arguments(layer)
    return convolution_windows(
        shape_of(named["weight"])[2:], named["stride"], named["padding"] or [0], named["dilation"]
    )


def read_parameters(layer: Node) -> tuple[Tensor, Tensor]:
    """Return the weight of a convolution, and its bias or else zeros."""
    named = ir.arguments(layer)
    weight = ir.constant_data(named["weight"])
    return weight, torch.zeros(len(weight)) if named["bias"] is None else ir.constant_data(named["bias"])


def set_parameters(layer: Node, weight: Tensor, bias: Tensor | None) -> None:
    fake_mode = ir.value(layer).fake_mode
    with layer.graph.inserting_before(layer):
        layer.update_arg(1, ir.add_constant(layer.graph, weight, fake_mode))
        layer.update_arg(2, None if bias is None else ir.add_constant(layer.graph, bias, fake_mode))


def scale_outputs(weight: Tensor, scale: Tensor) -> Tensor:
    return weight * scale.view(-1, *[1] * (weight.dim() - 1))


def read_combination(node: Node) -> Combination | None:
    """Read a sum, a difference, a product with a constant, or the result of a BatchNorm."""
    if ir.is_getitem(node):
        combination = _read_batch_norm(node)
    elif node.target in (*SUMS, aten.mul.Tensor) and ir.value(node).dim() > 2 and isinstance(shape_of(node)[1], int):
        combination = _read_product(node) if node.target is aten.mul.Tensor else _read_sum(node)
    else:
        return None
    own_type = type_of(ir.value(node)) if combination else None
    return combination if combination and all(type_of(ir.value(x)) == own_type for x, _ in combination.terms) else None


def _read_batch_norm(result: Node) -> Combination | None:
    norm = result.all_input_nodes[0]
    if norm.target is not aten._native_batch_norm_legit_no_training.default or result.args[1] or len(norm.users) > 1:
        return None
    x, *parameters, _momentum, eps = ir.arguments(norm).values()
    if any(one is not None and ir.constant(one) is None for one in parameters):
        return None
    gain, shift, mean, variance = parameters
    statistics = ir.constant_data(mean), ir.constant_data(variance)
    scale, offset = scale_and_offset(ir.constant(gain), ir.constant(shift), *statistics, eps)
    return Combination([(x, scale)], offset)


def _read_sum(node: Node) -> Combination | None:
    left, right, alpha = ir.arguments(node).values()
    if not isinstance(alpha, int | float):
        return None
    ones = torch.ones(ir.value(node).shape[1])
    terms, offset = [], 0 * ones
    for operand, factor in ((left, 1), (right, alpha if node.target is aten.add.Tensor else -alpha)):
        if (numbers := _read_by_channel(operand, node)) is not None:
            offset = offset + factor * numbers
        elif isinstance(operand, Node):
            terms.append((operand, factor * ones))
        else:
            return None
    return Combination(terms, offset)


def _read_product(node: Node) -> Combination | None:
    left, right = ir.arguments(node).values()
    for x, factor in ((left, right), (right, left)):
        if isinstance(x, Node) and (numbers := _read_by_channel(factor, node)) is not None:
            return Combination([(x, numbers)], torch.zeros_like(numbers))
    return None


def _read_by_channel(operand: Any, op: Node) -> Tensor | None:
    """Return an operand's number for each channel of the op's result, if it is a constant that varies with no more."""
    data = torch.tensor(float(operand)) if isinstance(operand, int | float) else ir.constant(operand)
    if data is None or data.is_complex():
        return None
    _, channels, *sides = ir.value(op).shape
    along_channels = data.shape[-len(sides) - 1] if data.dim() > len(sides) else 1
    return data.float().reshape(-1).expand(channels) if data.numel() == along_channels else None


def with_channels(image: Node, channels: int) -> Any:
    """Return a fake tensor that differs from the node's only in its number of channels."""
    fake = ir.value(image)
    with fake.fake_mode:
        return fake.new_empty([fake.shape[0], channels, *fake.shape[2:]])


def shape_of(node: Node) -> Shape:
    return type_of(ir.value(node)).shape
