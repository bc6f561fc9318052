"""Turns float ops between a Dequantize and a Quantize into QNN's integer ops.

Each Quantize is pulled back through the ops before it, for as long as their operands are exact in integers and
Qualcomm's validator takes them so. What is left runs in float16.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from lowerkit.plugin import QParams, Stored, count_readers, int32_bias, per_channel, rewrite_nodes
from lowerkit_qnn.graph import QnnGraph

# For each kind of layer, this is the axis of its weight that has the output channels.
_LAYERS = {"Conv2d": 3, "DepthWiseConv2d": 3, "FullyConnected": 0, "TransposeConv2d": 3}
# These only select among their operands' values, so that rounding before them and after is the same.
_SELECTING = (QnnGraph.TRANSPOSE, QnnGraph.RESHAPE, *QnnGraph.MOVES, "PoolMax2d", "ResizeNearestNeighbor")
# These give their result a scale of its own.
_RESCALING = (
    *("ElementWiseAdd", "ElementWiseMultiply", "ElementWiseSubtract", "Gelu", "HardSwish", "PoolAvg2d", "ReduceMean"),
    *("Relu", "ReluMinMax", "ResizeBilinear", "Sigmoid", "Tanh"),
)


def use_integer_ops(outputs: Sequence[Stored], find_objection: Callable[[Stored], str]) -> list[Stored]:
    """Rewrite the graph in place, and return its new outputs."""
    readers = count_readers(outputs)
    made: dict[tuple[Stored, QParams], Stored] = {}

    def quantize(node: Stored, qparams: QParams) -> Stored:
        if (node, qparams) not in made:
            candidate = find_integer_op(node, qparams)
            is_valid = candidate and not (candidate.inputs and find_objection(candidate))
            fallback = Stored("Quantize", node.shape, qparams.dtype, (node,), qparams=qparams)
            made[node, qparams] = candidate if candidate and is_valid else fallback
        return made[node, qparams]

    def find_integer_op(node: Stored, qparams: QParams) -> Stored | None:
        rounded = replace(node, dtype=qparams.dtype, qparams=qparams)
        if node.dtype != torch.float32:
            return None
        if node.data is not None:
            return replace(rounded, data=qparams.integers(node.data), scales=None)
        if node.kind == "Dequantize":
            [source] = node.inputs
            if source.qparams == qparams:
                return source
            return replace(rounded, kind="Convert") if _can_convert(source, qparams) else None
        if node.kind in _SELECTING:
            inputs = [x if x.dtype == torch.int32 else quantize(x, qparams) for x in node.inputs]
            return replace(rounded, inputs=tuple(inputs))
        if readers[node] > 1:  # It would be computed in float as well.
            return None
        if _is_implied(node, qparams):
            return quantize(node.inputs[0], qparams)
        if node.kind in _LAYERS and (given := find_exact_qparams(node.inputs[0])):
            constants = _convert_constants(node, given)
            return constants and replace(rounded, inputs=(quantize(node.inputs[0], given), *constants))
        exact = [found for x in node.inputs if (found := find_exact_qparams(x))]
        if node.kind in _RESCALING and len(exact) == len(node.inputs):
            return replace(rounded, inputs=tuple(map(quantize, node.inputs, exact)))
        return None

    def replace_quantize(node: Stored) -> Stored | None:
        return quantize(node.inputs[0], node.qparams) if node.kind == "Quantize" and node.qparams else None

    return rewrite_nodes(outputs, replace_quantize)


def _can_convert(source: Stored, qparams: QParams) -> bool:
    """QNN 2.49's Convert gives wrong numbers if it is to make the steps finer by more than the bits that it adds."""
    assert source.qparams
    added_bytes = max(qparams.dtype.itemsize - source.dtype.itemsize, 0)
    return bool(source.qparams.scale <= qparams.scale * 256**added_bytes)


def _is_implied(node: Stored, qparams: QParams) -> bool:
    """Return whether the node is a clamp that the range of the integers enforces anyway."""
    if node.kind not in ("Relu", "ReluMinMax"):
        return False
    low, high = qparams.range
    slack = qparams.scale / 2
    return bool(node.params.get("min_value", 0) < low + slack and node.params.get("max_value", math.inf) > high - slack)


def find_exact_qparams(node: Stored) -> QParams | None:
    """Return the qparams with which integers hold the float `node` exactly, if it is made of dequantized values."""
    if node.kind == "Dequantize":
        return node.inputs[0].qparams
    # An index is no value, and any qparams hold a zero.
    sources = [x for x in node.inputs if x.data is None or (x.dtype != torch.int32 and x.data.any())]
    if node.kind not in _SELECTING or not sources:
        return None
    first, *others = map(find_exact_qparams, sources)
    return first if all(other == first for other in others) else None


def _convert_constants(layer: Stored, given: QParams) -> tuple[Stored, Stored] | None:
    """Return a layer's weight in int8 and its bias in int32, if those hold them."""
    axis, (_, floats, *bias) = _LAYERS[layer.kind], layer.inputs
    if not floats.quantized:
        return None
    by_output = floats.quantized.rearrange(lambda data: data.movedim(axis, 0))
    weight = per_channel(replace(floats, quantized=by_output))
    if not weight or weight.data is None or weight.scales is None:
        return None
    integers = int32_bias(bias[0].data if bias else None, weight.scales * given.scale)
    if not integers:
        return None
    return replace(weight, data=weight.data.movedim(0, axis), params={"axis": axis}), replace(
        integers, params={"axis": 0}
    )
