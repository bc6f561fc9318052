"""Drops the taps of a convolution that read only padding, as those of a wide dilation on a small image do."""

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.types import Size
from lowerkit.ir.windows import Window
from lowerkit.passes.context import PassContext
from lowerkit.passes.convolutions.linear_maps import find_convolutions, read_windows, shape_of

aten = torch.ops.aten


def drop_unused_taps(method: MethodGraph, _context: PassContext) -> None:
    """Give each such convolution a slice of its weight, which is left to be folded, and less padding."""
    for layer in find_convolutions(method):
        x, weight = layer.all_input_nodes[:2]
        windows = read_windows(layer)
        # A size that data decides may have no bound yet.
        if not any(window.before for window in windows) or ir.data_dependent_sizes(x):
            continue
        kept = list(map(_find_needed_taps, windows, shape_of(x)[2:], ir.largest_shape(x)[2:]))
        is_smaller = any(len(taps) < window.kernel for taps, window in zip(kept, windows, strict=True))
        # Padding times an infinite weight is NaN.
        if is_smaller and ir.constant_data(weight).isfinite().all():
            _keep_taps(layer, windows, kept)


def _find_needed_taps(window: Window, size: Size, largest: int) -> range:
    """Return the fewest taps that give the same result with one amount of padding for both ends, as the op has it.

    A tap that reads only padding in the largest input does so in each smaller one.
    """
    used = [tap for tap in range(window.kernel) if window.outputs_that_read(tap, largest)]
    if len(used) in (0, window.kernel):
        return range(window.kernel)
    first = min(used[0], window.before // window.dilation)
    candidates = (range(start, stop) for start in range(first + 1) for stop in range(used[-1] + 1, window.kernel + 1))
    fitting = (taps for taps in candidates if _shrink(window, taps).output_size(size) == window.output_size(size))
    return min(fitting, key=len)


def _shrink(window: Window, taps: range) -> Window:
    padding = window.before - taps.start * window.dilation
    return window._replace(kernel=len(taps), before=padding, after=padding)


def _keep_taps(layer: Node, windows: list[Window], kept: list[range]) -> None:
    named = ir.arguments(layer)
    with layer.graph.inserting_before(layer):
        for dim, taps in enumerate(kept, 2):
            arguments = (named["weight"], dim, taps.start, taps.stop)
            named["weight"] = ir.add_op(aten.slice.Tensor, arguments, layer, f"taps{dim}")
    windows = list(map(_shrink, windows, kept))
    named["padding"] = [window.before for window in windows]
    named["dilation"] = [window.dilation if window.kernel > 1 else 1 for window in windows]
    ir.set_arguments(layer, named)
