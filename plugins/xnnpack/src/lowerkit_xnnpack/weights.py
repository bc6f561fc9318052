"""Stores the quantized weights of layers with a float result in the fewest bits for which XNNPACK has a kernel.

Only fully connected nodes have such kernels. One takes int8 with a scale for each output. The other takes int4 with a
scale for each group of inputs, and needs rows that are quantized dynamically, by a "RoundRows" node.

Neither takes zero points. But a weight `(integers - zero_points) * scales` is the symmetric `integers * scales`, less
one number for each group. So the product is that with the symmetric weight, less a small one with the groups' sums.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerkit.plugin import UNBOUNDED, QuantizedWeight, Stored, in_order, per_channel, spread
from lowerkit_xnnpack.fuse import WEIGHTED

# The size of a group of int4 weights must be a multiple of this.
_GROUP_MULTIPLE = 32
# Summing a group takes a row of weights. With more groups than this for each output, float is about as small.
_MAX_GROUPS_PER_OUTPUT = 4


def compress_weights(outputs: Sequence[Stored]) -> tuple[list[Stored], list[str]]:
    """Rewrite the graph in place. Return its new outputs, and notes on the quantized weights that stay in float."""
    float_bytes: Counter[str] = Counter()
    for node in list(in_order(outputs)):
        if node.kind == "FullyConnected" and node.dtype == torch.float32 and _try_integer_weight(node):
            continue
        if node.kind in (*WEIGHTED, "BatchMatrixMultiply") and (weight := node.inputs[1].quantized):
            float_bytes[_why_in_float(node, weight)] += 4 * weight.integers.numel()
        node.inputs = tuple(map(_skip_rounding, node.inputs))
    notes = [
        f"Quantized weights are stored in float, where they take {size / 1e3:,.1f} kB, since {reason}."
        for reason, size in float_bytes.items()
    ]
    return list(map(_skip_rounding, outputs)), notes


def _skip_rounding(node: Stored) -> Stored:
    """XNNPACK takes dynamically quantized rows only into a product with integers. Others use them as they were."""
    return node.inputs[0] if node.kind == "RoundRows" else node


def _try_integer_weight(layer: Stored) -> bool:
    """Give a fully connected node its weight in integers, and return whether XNNPACK has a kernel for that."""
    rows, float_weight, *bias = layer.inputs
    weight = float_weight.quantized
    if weight is None:
        return False

    # The forms are tried from the smallest. Only the second can take up zero points, in its integers.
    symmetric = replace(weight, zero_points=None)
    int4 = _pack_int4(symmetric) if rows.kind == "RoundRows" else None
    exact_int8 = None if int4 else per_channel(float_weight)
    integers = int4 or exact_int8 or per_channel(replace(float_weight, quantized=symmetric))
    if not integers:
        return False

    if weight.zero_points is not None and not exact_int8:
        correction = _correct_for_zero_points(layer, weight, integers)
        if not correction:
            return False
        _add_to_product(layer, integers, correction)
    elif bias and rows.kind != "RoundRows":
        # The kernel for float rows and int8 weights would scale the bias with the weights.
        _add_to_product(layer, integers, bias[0])
    else:
        layer.inputs = (rows, integers, *bias)
    return True


def _add_to_product(layer: Stored, integers: Stored, addend: Stored) -> None:
    """Turn the layer into the sum of `addend` and the product of its rows with `integers`."""
    product = replace(layer, inputs=(layer.inputs[0], integers), bounds=UNBOUNDED)
    layer.kind, layer.inputs = "Add", (product, addend)


def _pack_int4(weight: QuantizedWeight) -> Stored | None:
    """Return a symmetric matrix with two integers in each byte, if the int4 kernel can take it."""
    outputs, inputs = weight.integers.shape
    scales, groups = weight.scales, weight.scales.shape[1]
    if weight.bits != 4 or len(scales) != outputs or (inputs // groups) % _GROUP_MULTIPLE or not scales.min() > 1e-37:
        return None
    if groups == 1 and (scales.bfloat16() != scales).any():
        return None  # This kernel would round the scales, and the int8 kernel holds them exactly.
    return Stored("Constant", (outputs, inputs), torch.uint8, data=weight.pack_nibbles(), scales=scales.bfloat16())


def _correct_for_zero_points(layer: Stored, weight: QuantizedWeight, integers: Stored) -> Stored | None:
    """Return what the zero points add to the product with the symmetric `integers`, together with the layer's bias."""
    assert weight.zero_points is not None and integers.scales is not None
    rows, _, *bias = layer.inputs
    outputs, inputs = shape = weight.integers.shape
    scales = integers.scales.float().reshape(outputs, -1)
    groups = scales.shape[1]
    zero_points = spread(weight.zero_points, shape).expand(shape).unflatten(1, (groups, -1))
    if groups > _MAX_GROUPS_PER_OUTPUT * outputs or (zero_points != zero_points[..., :1]).any():
        return None

    # The sums come from the same kernel as the product, so that both see the rows rounded alike.
    ones = torch.eye(groups, dtype=torch.int8).repeat_interleave(inputs // groups, 1)
    if integers.dtype == torch.uint8:
        summing = _pack_int4(QuantizedWeight(ones, 4, torch.ones(groups, groups)))
        assert summing
    else:
        summing = Stored("Constant", (1, inputs), torch.int8, data=ones, scales=torch.ones(1))
    sums = Stored("FullyConnected", (*layer.shape[:-1], groups), torch.float32, (rows, summing))
    offsets = Stored("Constant", (outputs, groups), torch.float32, data=-scales * zero_points[..., 0])
    return Stored("FullyConnected", layer.shape, torch.float32, (sums, offsets, *bias))


def _why_in_float(layer: Stored, weight: QuantizedWeight) -> str:
    if layer.kind == "BatchMatrixMultiply":
        return "XNNPACK multiplies by a batch of matrices only in float"
    if not weight.scales.min() > 1e-37:
        return "XNNPACK takes only positive scales"
    float_weight = layer.inputs[1]
    has_scale_per_channel = per_channel(replace(float_weight, quantized=replace(weight, zero_points=None)))
    if layer.kind != "FullyConnected":
        if not has_scale_per_channel:
            return "XNNPACK's integer convolutions take at most one scale for each output channel"
        if weight.zero_points is not None and (weight.zero_points != weight.zero_points.flatten()[0]).any():
            return "XNNPACK's integer convolutions take no zero point for each channel"
        return "XNNPACK convolves in integers only from an int8 input to an int8 output, at scales within its limits"
    if has_scale_per_channel:
        return "XNNPACK takes at most one zero point for each scale"
    if not _pack_int4(weight):
        return f"XNNPACK takes scales by groups only for 4 bits, in groups of a multiple of {_GROUP_MULTIPLE} inputs"
    if layer.inputs[0].kind != "RoundRows":
        return "XNNPACK takes scales by groups only if the layer's input is quantized dynamically"
    return "the layer has so few outputs that making up for its zero points would take as much"
