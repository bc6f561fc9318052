"""Brings depthwise convolutions to XNNPACK's kernels for them, which take few taps and one output for a channel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import TypeAlias

import torch

from lowerkit.plugin import Size, Stored, Window, dynamic_dims, pad
from lowerkit_xnnpack.convolutions import NHWC, convolve, read_windows
from lowerkit_xnnpack.graph import FLOATS, XnnGraph, XnnValue, may_be_float16
from lowerkit_xnnpack.movement import take

# XNNPACK has depthwise kernels for these numbers of taps, and pads a smaller window to the next of them. Beyond the
# last it uses a grouped kernel that is many times slower.
KERNEL_TAPS = (4, 9, 25)
# One more part costs a pass that adds it, and often one that crops its input, which is about as much as these taps.
_TAPS_FOR_A_PART = 4
# With more outputs for each channel than this, or with fewer channels, the grouped kernel is about as fast.
_LARGEST_MULTIPLIER = 4
_FEWEST_CHANNELS = 8

# A part has these rows and columns of the window.
_Part: TypeAlias = tuple[range, range]


def split_depthwise(
    x: XnnValue, weight: XnnValue, bias: XnnValue | None, windows: Sequence[Window], groups: int
) -> XnnValue:
    """Do what `convolve` does, in parts. If the input cannot be cropped as the parts need, the kernel stays whole."""
    whole = (range(windows[0].kernel), range(windows[1].kernel))
    for parts in (_cut_into_blocks(*whole), _interleave(*whole)):
        if all(all(map(_can_crop, x.shape[2:], map(_restrict, windows, part))) for part in parts):
            break
    else:
        return convolve(x, weight, bias, windows, groups)
    results: list[XnnValue] = []
    for rows, columns in parts:
        own = list(map(_restrict, windows, (rows, columns)))
        cropped = pad(x, {dim: (min(w.before, 0), min(w.after, 0)) for dim, w in enumerate(own, 2)}, 0)
        padded = [w._replace(before=max(w.before, 0), after=max(w.after, 0)) for w in own]
        results.append(
            convolve(cropped, take(take(weight, 2, rows), 3, columns), None if results else bias, padded, groups)
        )
    return reduce(XnnValue.__add__, results)


def split_channel_multiplier(layer: Stored) -> Stored | None:
    """Run a convolution with several outputs for each channel as that many depthwise ones, and interleave those."""
    channels, count = layer.params["groups"], layer.params["group_output_channels"]
    if layer.params["group_input_channels"] > 1 or channels < _FEWEST_CHANNELS or not 1 < count <= _LARGEST_MULTIPLIER:
        return None
    x, *constants = layer.inputs
    is_large = layer.params["kernel_height"] * layer.params["kernel_width"] > KERNEL_TAPS[-1]
    dtypes = FLOATS if is_large else (*FLOATS, torch.int8)
    if layer.dtype not in dtypes or constants[0].shared or dynamic_dims(layer.shape) > 1:
        return None
    pixels, params = layer.shape[:-1], layer.params | {"group_output_channels": 1}
    parts = []
    for first in range(count):
        inputs = (x, *(_take_outputs(constant, slice(first, None, count)) for constant in constants))
        parts.append(replace(layer, shape=(*pixels, channels), inputs=inputs, params=params))
    if is_large:
        graph = XnnGraph(in_float16=may_be_float16(layer))
        parts = [_split_node(part, graph) for part in parts]
    joined = Stored(f"Concatenate{count}", layer.shape, layer.dtype, tuple(parts), {"axis": 3})
    apart = Stored("StaticReshape", (*pixels, count, channels), layer.dtype, (joined,))
    swapped = Stored("StaticTranspose", (*pixels, channels, count), layer.dtype, (apart,), {"perm": [0, 1, 2, 4, 3]})
    return Stored("StaticReshape", layer.shape, layer.dtype, (swapped,))


def _take_outputs(constant: Stored, outputs: slice) -> Stored:
    """Return the part of a weight or a bias that these output channels have."""
    data = constant.scaled()[outputs]
    scales = constant.scales[outputs] if constant.scales is not None and data.dtype not in FLOATS else None
    return Stored("Constant", tuple(data.shape), constant.dtype, data=data, scales=scales)


def _split_node(layer: Stored, graph: XnnGraph) -> Stored:
    x, weight, *bias = map(graph.adopt, layer.inputs)
    x, weight = (value.permute((0, 3, 1, 2)) for value in (x, weight))
    y = split_depthwise(x, weight, bias[0] if bias else None, read_windows(layer), layer.params["groups"])
    return replace(y.arranged(NHWC).node, bounds=layer.bounds)


def _cut_into_blocks(rows: range, columns: range) -> list[_Part]:
    """Return the blocks that leave the fewest taps of the kernels unused. Most read a cropped input."""
    _, top, left = _find_best_cut(len(rows), len(columns))
    if top:
        return _cut_into_blocks(rows[:top], columns) + _cut_into_blocks(rows[top:], columns)
    if left:
        return _cut_into_blocks(rows, columns[:left]) + _cut_into_blocks(rows, columns[left:])
    return [(rows, columns)]


@cache
def _find_best_cut(height: int, width: int) -> tuple[int, int, int]:
    """Return the cost of a window in taps, and the rows or else the columns before its first cut. 0 is no cut."""
    options = [(taps + _TAPS_FOR_A_PART, 0, 0) for taps in KERNEL_TAPS if height * width <= taps]
    for top in range(1, height // 2 + 1):
        options.append((_find_best_cut(top, width)[0] + _find_best_cut(height - top, width)[0], top, 0))
    for left in range(1, width // 2 + 1):
        options.append((_find_best_cut(height, left)[0] + _find_best_cut(height, width - left)[0], 0, left))
    return min(options)


def _interleave(rows: range, columns: range) -> list[_Part]:
    """Return parts that each have every nth row or column. They span most of the window, so few need a crop."""
    most = KERNEL_TAPS[-1]
    if len(rows) * len(columns) <= most:
        return [(rows, columns)]
    if len(rows) == 1:
        count = math.ceil(len(columns) / most)
        return [(rows, columns[first::count]) for first in range(count)]
    count = math.ceil(len(rows) / max(most // len(columns), 1))
    return [part for first in range(count) for part in _interleave(rows[first::count], columns)]


def _restrict(window: Window, taps: range) -> Window:
    """Return the window that has only these taps, and gives as many outputs. Negative padding stands for a crop."""
    before = window.before - taps[0] * window.dilation
    after = window.after - (window.kernel - 1 - taps[-1]) * window.dilation
    return Window(len(taps), window.stride, window.dilation * taps.step, before, after)


def _can_crop(size: Size, window: Window) -> bool:
    if isinstance(size, int):
        return size + min(window.before, 0) + min(window.after, 0) > 0
    return min(window.before, window.after) >= 0  # A dynamic size may be too small to be cropped.
