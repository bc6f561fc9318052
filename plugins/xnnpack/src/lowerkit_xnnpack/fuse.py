"""Folds what stands around a convolution or a fully connected node into it: scales, shifts and activations.

This works on the finished partition, where it is known that nothing else reads the values between.
A BatchNorm is just a scale and a shift by then, so it needs no pattern of its own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn import functional as F

from lowerkit.plugin import UNBOUNDED, Stored, count_readers, dynamic_dims, example, in_order, rewrite_nodes
from lowerkit_xnnpack.graph import FLOATS, may_be_float16

# Their weight has the output channels first, and their result has them last.
WEIGHTED = ("FullyConnected", "Conv2d", "ConvTranspose2d")
# A pass over fewer rows costs too little to be worth a scaled copy of the weight.
_MANY_ROWS = 128
# A factor within this of 1, or a term below it, leaves a layer as fit for float16 as it was.
_MODERATE = 16


def fuse(outputs: Sequence[Stored]) -> list[Stored]:
    """Fold all that can be folded, in place, and return the graph's new outputs."""
    readers = count_readers(outputs)

    def fold(node: Stored) -> Stored | None:
        replacement = _fold_into_producer(node, readers) or _skip_round_trip(node)
        if replacement:
            # The replacement takes over the node's readers, and loses the one that led from it to the node.
            was_only_reader = readers[node.inputs[0]] == 1
            readers[replacement] += readers[node]
            if was_only_reader:
                readers[replacement] -= 1
        return replacement

    outputs = rewrite_nodes(outputs, fold)
    _fold_what_precedes(outputs)
    return outputs


def _fold_what_precedes(outputs: Sequence[Stored]) -> None:
    """Fold a scale or a shift that only fully connected nodes read, as that of a LayerNorm often is."""
    readers = count_readers(outputs)
    layers: dict[Stored, list[Stored]] = defaultdict(list)
    for node in in_order(outputs):
        if node.kind == "FullyConnected" and node.dtype == torch.float32 and _may_change(node.inputs[1], readers):
            layers[node.inputs[0]].append(node)
    for x, group in layers.items():
        if readers[x] > len(group) or dynamic_dims(x.shape) or math.prod(map(example, x.shape[:-1])) < _MANY_ROWS:
            continue
        while x.kind in ("Add", "Multiply"):
            source, data = x.inputs[0], x.inputs[1].data
            if data is None or data.shape != x.shape[-1:] or source.shape != x.shape or not data.isfinite().all():
                break
            if not all(_keeps_precision(x, layer) for layer in group):
                break
            for layer in group:
                _, weight, *bias = layer.inputs
                if x.kind == "Multiply":
                    weight = replace(weight, factors=(*weight.factors, data))
                else:
                    bias = [_make_constant(F.linear(data, weight.scaled(), bias[0].data if bias else None))]
                layer.inputs = (source, weight, *bias)
            if readers[source] > 1:
                break
            x = source


def _may_change(weight: Stored, readers: Counter[Stored]) -> bool:
    """Return whether a factor may go into the weight. The file would hold a shared one twice, and integers in float."""
    return not weight.shared and readers[weight] <= 1 and weight.quantized is None


def _keeps_precision(arithmetic: Stored, layer: Stored) -> bool:
    """Return whether arithmetic with a constant may go into the layer, which may then compute it in float16."""
    if may_be_float16(arithmetic) or not may_be_float16(layer):
        return True
    largest = float(arithmetic.inputs[1].scaled().abs().max())
    return largest < _MODERATE and (arithmetic.kind in ("Add", "Subtract") or largest > 1 / _MODERATE)


def _make_constant(data: torch.Tensor) -> Stored:
    return Stored("Constant", tuple(data.shape), data.dtype, data=data)


def _fold_into_producer(node: Stored, readers: Counter[Stored]) -> Stored | None:
    """Fold the node into the weighted node before it, if that is possible, and return what now holds its result."""
    if node.kind == "Clamp":
        is_folded = _fold_clamp(node, readers)
    elif node.kind in ("Add", "Subtract", "Multiply", "Div"):
        is_folded = _fold_arithmetic(node, readers)
    else:
        is_folded = False
    return node.inputs[0] if is_folded else None


def _fold_clamp(clamp: Stored, readers: Counter[Stored]) -> bool:
    producer = _find_producer(clamp.inputs[0], readers, per_channel=False)
    if not producer or clamp.bounds[0] == clamp.bounds[1] or producer.dtype != clamp.dtype:
        return False
    producer.bounds = clamp.bounds
    return True


def _fold_arithmetic(node: Stored, readers: Counter[Stored]) -> bool:
    """Fold arithmetic with one number, or with one for each channel, into the producer's weight and bias."""
    x, data = node.inputs[0], node.inputs[1].data
    if data is None or x.shape != node.shape or data.numel() != (data.shape[-1] if data.dim() else 1):
        return False
    producer = _find_producer(x, readers, per_channel=data.numel() > 1)
    if not producer or not _keeps_precision(node, producer):
        return False

    source, weight, *old_bias = producer.inputs
    assert weight.data is not None
    by_channel = data.float().reshape(-1).expand(weight.data.shape[0])
    bias = old_bias[0].scaled().float() if old_bias else torch.zeros_like(by_channel)
    if node.kind == "Add":
        bias = bias + by_channel
    elif node.kind == "Subtract":
        bias = bias - by_channel
    elif not _may_change(weight, readers) or weight.data.shape[0] == 1:
        return False  # A row of ones sums exactly only as it is.
    else:
        scale = by_channel if node.kind == "Multiply" else 1 / by_channel
        bias = bias * scale
        weight = replace(weight, factors=(*weight.factors, scale.reshape(-1, *[1] * (weight.data.dim() - 1))))
        if not weight.scaled().to(weight.dtype).sum(dtype=torch.float32).isfinite():
            return False

    bias = bias.to(producer.dtype)
    if not bias.isfinite().all():
        return False
    producer.inputs = (source, weight, _make_constant(bias))
    return True


def _find_producer(node: Stored, readers: Counter[Stored], *, per_channel: bool) -> Stored | None:
    """Return the weighted node whose result reaches only `node`, with its values unchanged.

    With `per_channel`, its channels must also still be innermost.
    """
    while readers[node] == 1:
        if node.kind in WEIGHTED:
            return node if node.bounds == UNBOUNDED else None
        if node.kind == "StaticReshape":
            passes = not per_channel or node.shape[-1:] == node.inputs[0].shape[-1:]
        elif node.kind == "StaticTranspose":
            passes = not per_channel or node.params["perm"][-1] == len(node.shape) - 1
        else:
            passes = node.kind == "Convert" and node.dtype in FLOATS and node.inputs[0].dtype in FLOATS
        if not passes:
            break
        node = node.inputs[0]
    return None


def _skip_round_trip(node: Stored) -> Stored | None:
    """Return the source of a conversion from float16 to float32 and back, once all between has been folded away."""
    if node.kind == "Convert" and node.dtype == torch.float16 and node.inputs[0].kind == "Convert":
        source = node.inputs[0].inputs[0]
        return source if source.dtype == node.dtype else None
    return None
