"""Applies the scale and the shift that end a norm in one pass, where no layer has taken them into its weights.

XNNPACK has no node that multiplies and adds, but it has such a kernel, which it uses for a depthwise 1x1 convolution.
"""

import math
from collections.abc import Sequence

import torch

from lowerkit.plugin import UNBOUNDED, Stored, contiguous, count_readers, dynamic_dims, example, product, rewrite_nodes
from lowerkit_xnnpack.convolutions import POINT, convolve_nhwc
from lowerkit_xnnpack.graph import Graph

# On fewer elements, the reshapes around the convolution cost more than a pass does.
_MANY_ELEMENTS = 1 << 12


def join_scale_and_shift(outputs: Sequence[Stored]) -> list[Stored]:
    """Rewrite the graph in place, and return its new outputs."""
    readers, graph = count_readers(outputs), Graph()

    def join(shifted: Stored) -> Stored | None:
        if not _has_vector_operand(shifted, "Add") or not _has_vector_operand(scaled := shifted.inputs[0], "Multiply"):
            return None
        source, shape = scaled.inputs[0], shifted.shape
        # The kernel's clamp loses a NaN. A norm's means do so anyway, but other arithmetic must pass one on.
        is_normalized = source.kind == "Multiply" and source.inputs[1].kind == "ReciprocalSquareRoot"
        if not is_normalized or readers[scaled] > 1 or dynamic_dims(shape) > 1:
            return None
        if math.prod(map(example, shape)) < _MANY_ELEMENTS:
            return None
        channels = example(shape[-1])
        image = graph.reinterpret(graph.adopt(source), (1, 1, product(shape[:-1]), channels), contiguous(4))
        weight = graph.adopt(scaled.inputs[1]).reshaped((channels, 1, 1, 1))
        y = convolve_nhwc(image, weight, graph.adopt(shifted.inputs[1]), [POINT, POINT], groups=channels)
        return graph.reinterpret(y, shape, contiguous(len(shape))).node

    return rewrite_nodes(outputs, join)


def _has_vector_operand(node: Stored, kind: str) -> bool:
    """Return whether the node is float32 arithmetic of this kind, with a constant for each place of its last dim."""
    if (node.kind, node.dtype, node.bounds) != (kind, torch.float32, UNBOUNDED):
        return False
    x, vector = node.inputs
    return vector.data is not None and x.shape == node.shape and vector.shape == node.shape[-1:] != ()
