"""Rewrites of a finished graph that remove work on any CPU.

They come after scales and activations have been folded into layers, and after layers have got their integers.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerkit.plugin import UNBOUNDED, Stored, contiguous, count_readers, dynamic_dims, example, rewrite_nodes
from lowerkit_xnnpack.convolutions import POINT, convolve_nhwc
from lowerkit_xnnpack.depthwise import split_channel_multiplier
from lowerkit_xnnpack.dilated import split_into_taps
from lowerkit_xnnpack.graph import XnnGraph, may_be_float16

_TO_NCHW = [0, 3, 1, 2]
# Resizing in two steps pays if the first has this many times fewer rows, and the second has rows this long.
_LEAST_FACTOR = 4
_WIDE = 32
# A sum is searched for layers only up to this number of nodes.
_MOST_TERMS = 16


def remove_work(outputs: Sequence[Stored]) -> list[Stored]:
    """Rewrite the graph in place, and return its new outputs."""
    readers = count_readers(outputs)

    def rewrite(node: Stored) -> Stored | None:
        if node.kind == "Conv2d":
            _take_in_padding(node)
            return split_into_taps(node) or split_channel_multiplier(node)
        return _scale_in_one_pass(node, readers) or _transpose_before_resizing(node, readers)

    return rewrite_nodes(outputs, rewrite)


def _take_in_padding(layer: Stored) -> None:
    """Have a convolution pad by itself where zeros were put around its input, as for TensorFlow's "same" padding."""
    x = layer.inputs[0]
    padded, order = (x.inputs[0], x.params["perm"]) if x.kind == "StaticTranspose" else (x, contiguous(4))
    if padded.kind != "StaticConstantPad" or padded.params["padding_value"]:
        return
    before, after = ([padded.params[side][axis] for axis in order] for side in ("pre_paddings", "post_paddings"))
    if before[0] or after[0] or before[3] or after[3]:
        return
    [source] = padded.inputs
    if x is not padded:
        source = replace(x, inputs=(source,), shape=tuple(source.shape[axis] for axis in order))
    more = {"padding_top": before[1], "padding_bottom": after[1], "padding_left": before[2], "padding_right": after[2]}
    layer.params = layer.params | {side: layer.params[side] + amount for side, amount in more.items()}
    layer.inputs = (source, *layer.inputs[1:])


def _scale_in_one_pass(clamp: Stored, readers: Counter[Stored]) -> Stored | None:
    """Run a BatchNorm and a ReLU that follow no layer, as in DenseNet, as a depthwise convolution of one tap.

    Without the clamp this would be wrong, since a convolution drops NaNs.
    """
    if clamp.kind != "Clamp" or clamp.dtype != torch.float32 or clamp.bounds[0] == clamp.bounds[1]:
        return None
    [shifted] = clamp.inputs
    if not _is_by_channel(shifted, "Add", readers) or not _is_by_channel(shifted.inputs[0], "Multiply", readers):
        return None
    scaled, shift = shifted.inputs
    x, scale = scaled.inputs
    graph = XnnGraph(in_float16=may_be_float16(scaled) and may_be_float16(shifted))
    weight, bias = graph.constant(scale.scaled().reshape(-1, 1, 1, 1)), graph.constant(shift.scaled().reshape(-1))
    y = convolve_nhwc(graph.adopt(x), weight, bias, [POINT, POINT], groups=example(x.shape[-1]))
    return replace(y.node, bounds=clamp.bounds)


def _is_by_channel(node: Stored, kind: str, readers: Counter[Stored]) -> bool:
    """Return whether the node is this arithmetic of an image with a number for each channel, and has one reader."""
    if node.kind != kind or readers[node] != 1 or node.bounds != UNBOUNDED or len(node.shape) != 4:
        return False
    x, data = node.inputs[0], node.inputs[1].data
    return data is not None and x.shape == node.shape and data.numel() > 1 and data.shape[-1] == data.numel()


def _transpose_before_resizing(transpose: Stored, readers: Counter[Stored]) -> Stored | None:
    """Upsample straight into NCHW, as a segmenter's last op must, without a transpose of the large image.

    The width is resized first. Then XNNPACK reads NCHW as if it were NHWC, and so resizes the height as its width.
    """
    if transpose.kind != "StaticTranspose" or list(transpose.params["perm"]) != _TO_NCHW:
        return None
    [resize] = transpose.inputs
    if resize.kind != "StaticResizeBilinear2D" or readers[resize] != 1:
        return None
    [x] = resize.inputs
    batch, old_height, _, channels = x.shape
    _, height, width, _ = resize.shape
    if dynamic_dims(x.shape[1:]) or example(height) < _LEAST_FACTOR * example(old_height) or example(width) < _WIDE:
        return None
    # That second step adds 0 times the next channel, which must be finite wherever this one is.
    if not _is_finite_in_all_or_none(x):
        return None
    wide = replace(
        resize, shape=(batch, old_height, width, channels), params=resize.params | {"new_height": old_height}
    )
    planes = replace(transpose, shape=(batch, channels, old_height, width), inputs=(wide,))
    params = resize.params | {"new_height": channels, "new_width": height}
    return replace(resize, shape=transpose.shape, inputs=(planes,), params=params)


def _is_finite_in_all_or_none(image: Stored) -> bool:
    """Return whether a NaN or an infinity in the model's input reaches all channels of a pixel if it reaches one."""
    waiting = [image]
    for node in waiting:
        if node.bounds != UNBOUNDED or len(waiting) > _MOST_TERMS:
            return False
        if node.kind in ("Add", "StaticResizeBilinear2D"):
            waiting += node.inputs
            continue
        is_dense = node.kind == "Conv2d" and node.params["groups"] == 1
        if not is_dense or not all(constant.scaled().isfinite().all() for constant in node.inputs[1:]):
            return False
    return True
