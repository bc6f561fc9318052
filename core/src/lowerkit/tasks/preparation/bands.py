"""Resizes an image along one side, by a product with a banded matrix.

A new pixel is made of a few neighbouring old ones, so nearly all of the whole matrix is zero. The new pixels are
therefore split into bands, and each band's product reads only the old lines near it. Those stay bytes until that
product needs them, so their floats fit the CPU's cache. The program has one loop over the bands.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowerkit.tasks.preparation.filters import Filter
from lowerkit.tasks.preparation.geometry import read_size
from lowerkit.upstream.exporting import map_rows
from lowerkit.upstream.pytorch import largest_size

# The weights of a pixel inside the image sum to more than this. Those of one far outside sum to 0.
_LEAST_SUM = 0.1
# Pillow's weights are whole multiples of one over the square of this.
_HALF_PRECISION = 2**11


@dataclass(frozen=True)
class Sampling:
    """Where the new pixels lie along one side of the old image, in float64 and in old pixels.

    Attributes:
        count: The number of old pixels.
        centers: The center of each new pixel, rising or falling.
        step: The distance between two of those.
        largest_step: A bound on that, for which memory is planned.
    """

    count: Any
    centers: Tensor
    step: Tensor
    largest_step: float

    @property
    def is_inside(self) -> Tensor:
        """For each new pixel, this is 1 if it lies on the image, and 0 if it is padding."""
        return ((self.centers > 0) & (self.centers < self.count)).float()


class Bands:
    """The matrix for one side.

    Attributes:
        start: The first old pixel that is read.
        length: The number of those.
    """

    def __init__(
        self, sampling: Sampling, kind: Filter, count: int, *, antialias: bool, crops: bool, is_exact: bool = False
    ) -> None:
        """`count` is the number of bands, and must divide that of the new pixels. One band has no size from data.

        With `is_exact`, it computes in whole numbers as Pillow does, which takes two products.
        """
        self.start, self.length, self._is_exact = 0, sampling.count, is_exact
        centers = sampling.centers.view(count, -1, 1)
        # Against aliasing, the filter is widened when the image shrinks, so that every old pixel counts.
        widening = sampling.step.clamp(1, None if antialias and not kind.takes_nearest else 1)
        self._places: Tensor | None = None
        firsts, width = torch.zeros_like(centers[:, :1]), sampling.count
        if count > 1:
            most, side = largest_size(sampling.count), torch.full_like(sampling.step, sampling.count)
            reach, rows = kind.reach * widening, centers.shape[1]
            span = ((rows - 1) * sampling.step + 2 * reach + 1).ceil().minimum(side)
            widest = math.ceil((rows - 1 + 2 * kind.reach) * max(sampling.largest_step, 1)) + 2
            width = read_size(span, 1, min(widest, most))
            lowest = centers[:, :1].minimum(centers[:, -1:])
            firsts = (lowest - reach).floor().clamp(min=0).minimum(side - span)
            self._places = firsts.long().view(count, 1) + torch.arange(width)
            if crops:
                # The start is even, so that it is also that of a pixel in a plane of half the resolution.
                start = (firsts.amin() / 2).floor()
                self.start = 2 * read_size(start, 0, most // 2)
                self.length = read_size(firsts.amax() + span - 2 * start, 1, most)
        dtype = torch.float64 if is_exact else torch.float32
        distances = ((firsts + 0.5 - centers).to(dtype) + torch.arange(width, dtype=dtype)).abs()
        weights = kind.weigh(distances / widening.to(dtype))
        is_inside = sampling.is_inside.view(count, -1, 1)
        self._weights = weights * (is_inside / weights.sum(2, keepdim=True).clamp(min=_LEAST_SUM))
        if is_exact:
            self._weights = (self._weights * _HALF_PRECISION**2 + 0.5).floor().float()

    def crop(self, pixels: Tensor, dim: int, subsampling: int, channels: int = 1) -> Tensor:
        """Return the part of a plane that is read. It has one pixel for each `subsampling` of the image's."""
        start, length = self.start // subsampling, (self.length + subsampling - 1) // subsampling
        torch._check(channels * start <= pixels.shape[dim])
        torch._check(channels * (start + length) <= pixels.shape[dim])
        return pixels.narrow(dim, channels * start, channels * length)

    def multiply(
        self, lines: Tensor, subsampling: int, channels: int = 1, *, is_cropped: bool = True, rounds: bool = False
    ) -> Tensor:
        """Return floats of [bands, new pixels * channels, ...] for lines of [old pixels * channels, ...].

        The shapes are such that no large tensor needs a view, for which the runtime would copy it.
        """

        def finish(new: Tensor, lines: Tensor) -> Tensor:
            return (as_bytes(new) if rounds else new).reshape(new.shape[0] * channels, *lines.shape[1:])

        def multiply_band(weights: Tensor, places: Tensor, lines: Tensor) -> list[Tensor]:
            matrix = _as_matrix(lines.index_select(0, places), weights, channels)
            return [finish(_multiply_exactly(weights, matrix) if self._is_exact else weights @ matrix, lines)]

        if self._places is None:
            weights = self._weights[0].unflatten(1, (-1, subsampling)).sum(2) if subsampling > 1 else self._weights[0]
            matrix = _as_matrix(lines, weights, channels)
            if self._is_exact:
                return finish(_multiply_exactly(weights, matrix), lines)[None]
            # An NPU has a kernel for this form.
            return finish(torch.nn.functional.linear(matrix.T, weights).T, lines)[None]
        places = self._places - self.start if is_cropped else self._places
        places = places if subsampling == 1 else places // subsampling
        if channels > 1:
            places = (channels * places[..., None] + torch.arange(channels)).flatten(1)
        return map_rows(multiply_band, [self._weights, places], [lines])[0]


def _as_matrix(lines: Tensor, weights: Tensor, channels: int) -> Tensor:
    """Return floats with a row for each old pixel."""
    return lines.reshape(weights.shape[1], channels * math.prod(lines.shape[1:])).float()


def _multiply_exactly(weights: Tensor, levels: Tensor) -> Tensor:
    """Take weights of 22 bits, and return new levels that are rounded as Pillow's sums of 32 bits would be.

    With half of the weights' bits at a time, every sum is a whole number that float32 holds, in any order of additions.
    """
    high = (weights / _HALF_PRECISION).floor()
    carry = ((weights - high * _HALF_PRECISION) @ levels / _HALF_PRECISION).floor()
    return (high @ levels + carry) / _HALF_PRECISION


def as_bytes(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)
