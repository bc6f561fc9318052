"""Runs a convolution whose taps often read padding as one product for each tap, on just the pixels that it reads.

With a dilation of 12 on an image of 16 by 16, as in DeepLab, three quarters of the arithmetic is on padding.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from lowerkit.plugin import Stored, Window, example, narrow, pad
from lowerkit_xnnpack.convolutions import convolve_nhwc, read_windows
from lowerkit_xnnpack.graph import FLOATS, XnnGraph, XnnValue, may_be_float16

# A slice, a pad or an addition costs about this number of a product's multiply-adds for each element.
_COST_OF_A_PASS = 8
# Smaller products run less well, so a split must save this share of the work.
_LEAST_SAVING = 0.1
# With fewer pixels than this, a layer's time is that of reading its weight.
_FEWEST_PIXELS = 32


def split_into_taps(layer: Stored) -> Stored | None:
    """Return the sum of the products of a float convolution's taps, if that is less work."""
    if layer.kind != "Conv2d" or layer.params["groups"] > 1 or layer.dtype not in FLOATS or layer.inputs[1].shared:
        return None
    windows = read_windows(layer)
    if math.prod(map(example, layer.shape[:3])) < _FEWEST_PIXELS:
        return None
    if not any(_gains(layer.inputs[0], layer.inputs[1], windows, dim) for dim in (1, 2)):
        return None
    x, weight, *bias = map(XnnGraph(in_float16=may_be_float16(layer)).adopt, layer.inputs)
    return replace(_convolve(x, weight, bias[0] if bias else None, windows).node, bounds=layer.bounds)


def _convolve(x: XnnValue, weight: XnnValue, bias: XnnValue | None, windows: Sequence[Window]) -> XnnValue:
    """Do what `convolve_nhwc` does, tap by tap along each dim where that pays."""
    dim = next((dim for dim in (1, 2) if _gains(x, weight, windows, dim)), None)
    if dim is None:
        return convolve_nhwc(x, weight, bias, windows)
    window, size = windows[dim - 1], example(x.shape[dim])
    count = example(window.output_size(size))
    one_tap = [Window(1, window.stride, 1, 0, 0) if d == dim else other for d, other in enumerate(windows, 1)]
    reached = {tap: outputs for tap in range(window.kernel) if (outputs := window.outputs_that_read(tap, size))}
    terms: list[XnnValue] = []
    for tap in sorted(reached, key=lambda tap: -len(reached[tap])):  # The first reaches every output, and has the bias.
        outputs = reached[tap]
        start = outputs.start * window.stride + tap * window.dilation - window.before
        part = narrow(x, dim, start, (len(outputs) - 1) * window.stride + 1)
        product = _convolve(part, narrow(weight, dim, tap, 1), None if terms else bias, one_tap)
        terms.append(pad(product, {dim: (outputs.start, count - outputs.stop)}, 0))
    return sum(terms[1:], terms[0])


def _gains(x: Stored | XnnValue, weight: Stored | XnnValue, windows: Sequence[Window], dim: int) -> bool:
    """Return whether a split along this dim saves more arithmetic than its slices, pads and additions cost."""
    window, size = windows[dim - 1], x.shape[dim]
    if max(window.before, window.after) < 2 or not isinstance(size, int):  # Winograd's form suits a padding of 1.
        return False
    count = example(window.output_size(size))
    reached = [len(window.outputs_that_read(tap, size)) for tap in range(window.kernel)]
    outputs, *kernel, inputs = map(example, weight.shape)
    of_a_tap = outputs * inputs * math.prod(kernel) // window.kernel
    passes = sum(length * inputs + 2 * count * outputs for length in reached if length < count)
    cost = sum(reached) * of_a_tap + _COST_OF_A_PASS * passes
    return max(reached) == count and cost < (1 - _LEAST_SAVING) * window.kernel * count * of_a_tap
