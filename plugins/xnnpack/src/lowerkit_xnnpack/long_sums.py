"""Cuts a long product into shorter ones, whose results are then added.

Arm's float16 kernels round a sum to float16 after each term, so its error grows with the root of its length. With
4,608 terms, as in ResNet-50, that is 1% for each layer. The slices and additions cost a few percent of the product.
"""

import math
from dataclasses import replace

from lowerkit.plugin import UNBOUNDED, Stored, example, narrow
from lowerkit_xnnpack.contraction import TRANSPOSE_B
from lowerkit_xnnpack.graph import XnnGraph, XnnValue

# No float16 sum has more terms than this. The core's estimate of the error relies on it.
LONGEST_SUM = 400
# This is the number of channels that a kernel takes at once, so a part has a multiple of it.
_CHANNELS_AT_ONCE = 8


def count_channels_in_a_part(product: Stored) -> int:
    """Return how many of its input channels each part of a product takes, or 0 if it cannot have short sums."""
    x, weight = product.inputs[:2]
    taps, channels = (
        (math.prod(map(example, weight.shape[1:3])), weight.shape[3]) if "Conv" in product.kind else (1, x.shape[-1])
    )
    if not isinstance(channels, int):
        return 0
    if taps * channels <= LONGEST_SUM:
        return channels
    most = LONGEST_SUM // taps // _CHANNELS_AT_ONCE * _CHANNELS_AT_ONCE
    if not most or product.params.get("groups", 1) > 1:
        return 0
    parts = math.ceil(channels / most)
    return math.ceil(channels / parts / _CHANNELS_AT_ONCE) * _CHANNELS_AT_ONCE


def shorten_sums(product: Stored, graph: XnnGraph) -> Stored | None:
    """Return the sum of the product's parts, or None if it stays whole. `graph` shares slices among products."""
    width = count_channels_in_a_part(product)
    channels = example(product.inputs[0].shape[-1])
    if width in (0, channels) or product.params.get("groups", 1) > 1:
        return None
    x, weight, *bias = map(graph.adopt, product.inputs)
    has_channels_last = product.kind != "BatchMatrixMultiply" or product.params["flags"] & TRANSPOSE_B
    parts = []
    for start in range(0, channels, width):
        size = min(width, channels - start)
        operands = [narrow(x, -1, start, size), narrow(weight, -1 if has_channels_last else -2, start, size)]
        params = {**product.params, "group_input_channels": size} if "Conv" in product.kind else product.params
        inputs = tuple(value.node for value in (operands if start else [*operands, *bias]))
        parts.append(graph.adopt(replace(product, inputs=inputs, params=params, bounds=UNBOUNDED)))
    return replace(_add_in_pairs(parts).node, bounds=product.bounds)


def _add_in_pairs(parts: list[XnnValue]) -> XnnValue:
    half = len(parts) // 2
    return _add_in_pairs(parts[:half]) + _add_in_pairs(parts[half:]) if half else parts[0]
