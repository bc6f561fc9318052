"""Runs a large depthwise kernel as a sum of small ones."""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import TypeAlias

from lowerkit.plugin import Size, Window, pad
from lowerkit_xnnpack.convolutions import convolve
from lowerkit_xnnpack.graph import XnnValue
from lowerkit_xnnpack.movement import take

# XNNPACK has depthwise kernels for these numbers of taps, and pads a smaller window to the next of them. Beyond the
# last it uses a grouped kernel that is many times slower.
KERNEL_TAPS = (4, 9, 25)
# One more part costs a pass that adds it, and often one that crops its input, which is about as much as these taps.
_TAPS_FOR_A_PART = 4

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
