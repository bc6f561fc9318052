"""Makes float16 convolutions load on the releases of ExecuTorch whose XNNPACK takes only float32 filters for them.

XNNPACK rounds such a filter while it loads, so only the size of the file differs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from lowerkit.plugin import Stored, in_order, rewrite_nodes
from lowerkit_xnnpack.convolutions import POINT, read_windows

_NOTE = (
    "Float16 convolutions store their weights in float32, but for those of 1x1, since ExecuTorch before 1.5 loads no "
    'others. With runtime="1.5" they are half the size.'
)


def avoid_float16_filters(outputs: Sequence[Stored]) -> tuple[list[Stored], list[str]]:
    """Return the graph's outputs once no convolution has a float16 filter, and a note if that makes it larger."""
    layers = list(filter(_is_float16_convolution, in_order(outputs)))

    @cache
    def copy(constant: Stored, dtype: torch.dtype, shape: tuple[int, ...]) -> Stored:
        return Stored("Constant", shape, dtype, data=constant.scaled().to(dtype).reshape(shape))

    def rewrite(layer: Stored) -> Stored | None:
        if not _is_float16_convolution(layer):
            return None
        x, weight, *bias = layer.inputs
        if _is_pointwise(layer):  # A fully connected node is the same kernel, and takes float16 weights.
            matrix = copy(weight, weight.dtype, (weight.shape[0], weight.shape[3]))
            return replace(layer, kind="FullyConnected", inputs=(x, matrix, *bias), params={})
        # The weight cache tells packings apart by the params, and must not take this for a float32 convolution.
        params = {**layer.params, "packs_as_float16": True}
        return replace(layer, inputs=(x, *(copy(c, torch.float32, c.shape) for c in (weight, *bias))), params=params)

    return rewrite_nodes(outputs, rewrite), [] if all(map(_is_pointwise, layers)) else [_NOTE]


def _is_float16_convolution(node: Stored) -> bool:
    return node.kind in ("Conv2d", "DepthwiseConv2d") and node.dtype == torch.float16


def _is_pointwise(layer: Stored) -> bool:
    return layer.kind == "Conv2d" and layer.params["groups"] == 1 and read_windows(layer) == [POINT, POINT]
