"""Winograd's forms of a convolution with 3 taps at stride 1. Each does what `convolve_nhwc` does.

Along one dim, a tile of `step` outputs takes `step + 2` products where the direct form takes `3 * step`. The inputs and
the weights are transformed into that many places, each place has a product of its own, and a last transform makes the
outputs. The transformed weights are what the file holds, so it grows by `(step + 2) / 3` for each such dim.

Each place of the input is a depthwise convolution with a stride of `step`. So the tiles, which overlap, are never
gathered, and nothing is padded or transposed on the way in.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from numpy.polynomial import polynomial

from lowerkit.plugin import Window, concat, contiguous, example, narrow, pad
from lowerkit_xnnpack.contraction import matmul
from lowerkit_xnnpack.convolutions import POINT, convolve_nhwc
from lowerkit_xnnpack.graph import XnnValue
from lowerkit_xnnpack.movement import reshape

# Where the polynomials are evaluated, by the outputs in a tile. These keep the rounding error small, and give
# transforms of the inputs and outputs that float16 holds exactly.
_POINTS: dict[int, list[float]] = {2: [0, 1, -1], 4: [0, 0.625, -0.625, 1.5, -1.5]}


class _Transforms(NamedTuple):
    inputs: torch.Tensor
    weights: torch.Tensor
    outputs: torch.Tensor


def suits_winograd(window: Window) -> bool:
    return (window.kernel, window.stride, window.dilation) == (3, 1, 1)


def winograd_along(
    dim: int, step: int, x: XnnValue, weight: XnnValue, bias: XnnValue | None, windows: Sequence[Window]
) -> XnnValue:
    """Use tiles along one dim, which is 1 or 2, and convolve directly along the other."""
    assert weight.data is not None
    transforms, window = _make_transforms(step), windows[dim - 1]
    kernels = torch.tensordot(transforms.weights, weight.data, ([1], [dim])).unsqueeze(dim + 1)
    others = [POINT if index == dim else other for index, other in enumerate(windows, 1)]
    places = _transform_inputs(x, dim, step, window)
    products = [
        convolve_nhwc(place, x.graph.constant(kernel), bias * share if bias and share else None, others)
        for place, kernel, share in zip(places, kernels, _share_bias(step), strict=True)
    ]
    return narrow(_transform_outputs(products, dim, step), dim, 0, window.output_size(x.shape[dim]))


def winograd(step: int, x: XnnValue, weight: XnnValue, bias: XnnValue | None, windows: Sequence[Window]) -> XnnValue:
    """Use tiles of `step` x `step` outputs."""
    assert weight.data is not None
    transforms, places = _make_transforms(step), step + 2
    batch, _, _, channels = map(example, x.shape)
    sizes = [example(window.output_size(size)) for window, size in zip(windows, x.shape[1:3], strict=True)]
    rows, columns = (math.ceil(size / step) for size in sizes)
    tiles, outputs = batch * rows * columns, weight.shape[0]

    # In these, the place along the width is the outer one, and the place along the height the inner.
    kernels = torch.einsum("pw,qh,ohwc->pqoc", transforms.weights, transforms.weights, weight.data)
    by_height = concat(_transform_inputs(x, 1, step, windows[0]), 0)
    products = [
        matmul(reshape(place, (places, tiles, channels)), x.graph.constant(kernel).transpose(1, 2))
        for place, kernel in zip(_transform_inputs(by_height, 2, step, windows[1]), kernels, strict=True)
    ]
    if step == 2:
        by_height = _transform_outputs(
            [reshape(one, (places * batch, rows, columns, outputs)) for one in products], 2, step
        )
        y = _transform_outputs([narrow(by_height, 0, place * batch, batch) for place in range(places)], 1, step)
    else:  # One larger product, and a transpose, cost less than a small product along each dim.
        both = torch.einsum("hq,wp->hwpq", transforms.outputs, transforms.outputs).reshape(step**2, places**2)
        y = matmul(x.graph.constant(both), reshape(concat(products, 0), (places**2, tiles * outputs)))
        y = reshape(y, (step, step, batch * rows, columns, outputs)).permute((2, 0, 3, 1, 4)).arranged(contiguous(5))
        y = reshape(y, (batch, rows * step, columns * step, outputs))
    return narrow(narrow(y, 1, 0, sizes[0]), 2, 0, sizes[1]) + (bias or 0)


def _transform_inputs(x: XnnValue, dim: int, step: int, window: Window) -> list[XnnValue]:
    """Return each place of the tiles along `dim`, as an image that has the tiles in that dim."""
    size, channels = example(x.shape[dim]), example(x.shape[3])
    tiles = math.ceil(example(window.output_size(size)) / step)
    places = []
    for row in _make_transforms(step).inputs:
        first, *_, last = taps = row.nonzero().flatten().tolist()
        gap = math.gcd(*(tap - first for tap in taps))
        kernel = row[first : last + 1 : gap]
        before, after = window.before - first, (tiles - 1) * step + last + 1 - window.before - size
        # The stride skips what is left over at the end, but what is left over at the start must be cut off.
        cropped = pad(x, {dim: (min(before, 0), 0)}, 0)
        own = Window(len(kernel), step, gap, max(before, 0), max(after, 0))
        windows = [own if index == dim else POINT for index in (1, 2)]
        weight = kernel.expand(channels, -1).reshape(channels, windows[0].kernel, windows[1].kernel, 1)
        places.append(convolve_nhwc(cropped, x.graph.constant(weight), None, windows, groups=channels))
    return places


def _transform_outputs(places: Sequence[XnnValue], dim: int, step: int) -> XnnValue:
    """Return the image whose tiles along `dim` have these places."""
    shape = list(map(example, places[0].shape))
    row_shape = (math.prod(shape[: dim + 1]), 1, math.prod(shape[dim + 1 :]))

    def stack(parts: Sequence[XnnValue]) -> XnnValue:
        return concat([reshape(part, row_shape) for part in parts], 1)

    if step == 2:  # These are the rows of the transform, in which each entry is 0, 1 or -1.
        y = stack([places[0] + places[1] + places[2], places[1] - places[2] + places[3]])
    else:
        y = matmul(places[0].graph.constant(_make_transforms(step).outputs), stack(places))
    shape[dim] *= step
    return reshape(y, shape)


def _share_bias(step: int) -> list[float]:
    """Return how much of the bias each place's product must add, so that each output of a tile gets all of it.

    The outputs are the powers of the points, so these are the weights that interpolate a polynomial at 1.
    """
    points = _POINTS[step]
    return [*(math.prod((1 - other) / (point - other) for other in points if other != point) for point in points), 0]


def _make_transforms(step: int) -> _Transforms:
    """Return Toom and Cook's transforms along one dim.

    The last point is infinity, where a polynomial is its top coefficient.
    """
    points = _POINTS[step]

    def evaluate(terms: int) -> torch.Tensor:
        rows = [[point**power for power in range(terms)] for point in points]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    # Lagrange's polynomial for a point is 0 at all the others. What scales it to 1 at its own goes into the weights.
    lagrange = [polynomial.polyfromroots([other for other in points if other != point]) for point in points]
    scales = torch.tensor([*map(polynomial.polyval, points, lagrange), 1])
    inputs = torch.tensor([*([*row, 0] for row in lagrange), [*polynomial.polyfromroots(points)]])
    return _Transforms(inputs.float(), (evaluate(3) / scales[:, None]).float(), evaluate(step).T.contiguous().float())
