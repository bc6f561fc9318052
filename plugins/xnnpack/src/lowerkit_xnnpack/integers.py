"""Turns float nodes between a dequantize and a quantize into XNNPACK's integer kernels.

Each quantize is pulled back through the nodes before it, for as long as they have an integer kernel
whose limits the scales meet. What is left runs in float and gives the same result, more slowly.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from lowerkit.plugin import (
    UNBOUNDED,
    QParams,
    Stored,
    count_readers,
    in_order,
    int32_bias,
    per_channel,
    qparams_of,
    rewrite_nodes,
)
from lowerkit_xnnpack import unsigned
from lowerkit_xnnpack.fuse import WEIGHTED
from lowerkit_xnnpack.graph import XnnGraph

Bounds: TypeAlias = tuple[float, float]
# XNNPACK runs these on int8 by looking the results up in a table.
_TABULATED = ("Gelu", "Hardswish", "Sigmoid", "Tanh")


def use_integer_kernels(outputs: Sequence[Stored]) -> list[Stored]:
    """Rewrite the graph in place, and return its new outputs."""
    builder = _Int8Builder(count_readers(outputs))

    def replace_quantize(node: Stored) -> Stored | None:
        if node.kind == "Convert" and node.qparams:
            return builder.quantize(node.inputs[0], node.qparams)
        return None

    return rewrite_nodes(outputs, replace_quantize)


def protect_added_dims(outputs: Sequence[Stored]) -> None:
    """Work around a fault of XNNPACK's in graphs that have int8 tensors.

    It makes one table of the arithmetic with single numbers between two int8 tensors, and forgets that a number may
    have added dims. A slice of the whole result hides that pattern from it.
    """
    nodes = list(in_order(outputs))
    if not any(node.dtype == torch.int8 for node in nodes):
        return
    for node in nodes:
        numbers = [x for x in node.inputs if x.data is not None and x.data.numel() == 1]
        tensors = [x for x in node.inputs if x not in numbers]
        if numbers and all(len(x.shape) < len(node.shape) for x in tensors):
            zeros = [0] * len(node.shape)  # A size of 0 stands for the whole dim.
            arithmetic = replace(node)
            node.kind, node.inputs, node.params = "StaticSlice", (arithmetic,), {"offsets": zeros, "sizes": zeros}


class _Int8Builder:
    """Builds the int8 versions of float nodes, each once for any qparams.

    A method whose name starts with `_try` returns None where XNNPACK has no integer kernel for the node.
    """

    def __init__(self, readers: Counter[Stored]) -> None:
        self._readers = readers
        self._int8_nodes: dict[tuple[Stored, QParams], Stored] = {}

    def quantize(self, node: Stored, qparams: QParams) -> Stored:
        """Return an int8 node for the float `node`: an integer kernel if there is one, and otherwise a conversion."""
        if (node, qparams) not in self._int8_nodes:
            conversion = Stored("Convert", node.shape, torch.int8, (node,), qparams=qparams)
            self._int8_nodes[node, qparams] = self._try_node(node, qparams) or conversion
        return self._int8_nodes[node, qparams]

    def _try_node(self, node: Stored, qparams: QParams) -> Stored | None:
        if _is_dequantize(node) and qparams_of(node.inputs[0]) == qparams:
            return node.inputs[0]
        if node.dtype != torch.float32:
            return None
        if _commutes_with_rounding(node):
            return self._try_move(node, qparams)
        if node.kind == "Clamp":
            return self._try_clamp(node, qparams)
        return self._try_arithmetic(node, qparams, UNBOUNDED)

    def _try_move(self, node: Stored, qparams: QParams) -> Stored | None:
        """Quantize the inputs of a node that only selects values, in place of its result."""
        if node.kind == "StaticSlice" and self._readers[node.inputs[0]] != 1 and not _exact_qparams(node.inputs[0]):
            return None  # Others need the whole in float, and it costs less to round only the part.
        moved = _as_int8(node, qparams, UNBOUNDED)
        fill = node.params.get("padding_value", 0)
        if math.isinf(fill):  # Any number beyond the range of int8 does the same.
            moved.params = {**node.params, "padding_value": math.copysign(256 * qparams.scale, fill)}
        moved.inputs = tuple(self.quantize(x, qparams) for x in node.inputs)
        return moved

    def _try_clamp(self, clamp: Stored, qparams: QParams) -> Stored | None:
        """Clamp an input that has these qparams already, or else have the kernel before it clamp its result."""
        [source] = clamp.inputs
        if _exact_qparams(source) == qparams:
            return replace(_as_int8(clamp, qparams, UNBOUNDED), inputs=(self.quantize(source, qparams),))
        if self._readers[clamp] != 1 or source.dtype != torch.float32:
            return None
        return self._try_arithmetic(source, qparams, clamp.bounds)

    def _try_arithmetic(self, node: Stored, qparams: QParams, bounds: Bounds) -> Stored | None:
        """Use a kernel that rescales its int8 inputs to `qparams`, and clamps its result to `bounds`."""
        if not node.inputs or self._readers[node] > 1:  # With other readers, it would be computed in float as well.
            return None
        if node.kind in WEIGHTED:
            return self._try_layer(_as_int8(node, qparams, bounds), qparams)
        input_qparams = [exact for x in node.inputs if (exact := _exact_qparams(x))]
        if len(input_qparams) < len(node.inputs):
            return None
        if not _has_kernel(node.kind, [exact.scale for exact in input_qparams], qparams.scale, bounds):
            return None
        return replace(_as_int8(node, qparams, bounds), inputs=tuple(map(self.quantize, node.inputs, input_qparams)))

    def _try_layer(self, layer: Stored, qparams: QParams) -> Stored | None:
        """Give a convolution or a fully connected node an int8 input, an integer weight and an int32 bias."""
        x, float_weight, *float_bias = layer.inputs
        input_qparams = _exact_qparams(x)
        if not input_qparams:
            return None
        weight = per_channel(float_weight) or unsigned.per_tensor(float_weight)
        if not weight or weight.scales is None:
            return None

        sum_scales = weight.scales * input_qparams.scale
        bias = int32_bias(float_bias[0].data if float_bias else None, sum_scales)
        multipliers = sum_scales / qparams.scale
        if not (bias and multipliers.min() >= 2**-32 and multipliers.max() < 256):
            return None
        layer = replace(layer, inputs=(self.quantize(x, input_qparams), weight, bias))
        return unsigned.run_in_uint8(layer) if weight.dtype == torch.uint8 else layer


def _is_dequantize(node: Stored) -> bool:
    return node.kind == "Convert" and node.inputs[0].dtype == torch.int8


def _commutes_with_rounding(node: Stored) -> bool:
    """Return whether the node only selects among its inputs' values, so that rounding before or after is the same."""
    return XnnGraph.only_moves(node.kind) or node.kind == "MaxPooling2d"


def _exact_qparams(node: Stored) -> QParams | None:
    """Return the qparams with which int8 holds the float `node` exactly, if it is made of dequantized values."""
    if _is_dequantize(node):
        return qparams_of(node.inputs[0])
    adds_a_value = 0 < abs(node.params.get("padding_value", 0)) < math.inf
    if not _commutes_with_rounding(node) or adds_a_value:
        return None
    first, *others = map(_exact_qparams, node.inputs)
    return first if all(other == first for other in others) else None


def _has_kernel(kind: str, input_scales: Sequence[float], result_scale: float, bounds: Bounds) -> bool:
    """Return whether XNNPACK has an int8 kernel of this kind, and its fixed-point multiplier can hold these scales."""
    if kind in ("Add", "Subtract"):
        return all(2**-10 <= scale / result_scale < 2**8 for scale in input_scales)
    if kind == "Multiply":
        return 2**-16 <= math.prod(input_scales) / result_scale < 2**8
    if kind == "GlobalAvgPooling2d":
        return 2**-8 <= input_scales[0] / result_scale < 2**8
    return kind in _TABULATED and bounds == UNBOUNDED


def _as_int8(node: Stored, qparams: QParams, bounds: Bounds) -> Stored:
    """Return a copy of the node with an int8 result, which it clamps to its own bounds and then to `bounds`."""
    low, high = (min(max(own, bounds[0]), bounds[1]) for own in node.bounds)
    # The range of int8 enforces any bound that rounds to one of its ends.
    if low < (-127.5 - qparams.zero_point) * qparams.scale:
        low = -math.inf
    if high > (126.5 - qparams.zero_point) * qparams.scale:
        high = math.inf
    return replace(node, dtype=torch.int8, qparams=qparams, bounds=(low, high))
