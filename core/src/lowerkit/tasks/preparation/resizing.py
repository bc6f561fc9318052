"""Resizes, crops, pads and turns a photo of any size inside a program, as Pillow, OpenCV or PyTorch does.

ExecuTorch has no kernel that smooths an image while it shrinks it with Pillow's filters. But along each side a resize
is a product with a matrix, which follows from the sizes by plain arithmetic, and every backend is quick at both.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.preparation.bands import Bands, Sampling, as_bytes
from lowerkit.tasks.preparation.filters import FILTERS
from lowerkit.tasks.preparation.geometry import Framing, Geometry
from lowerkit.tasks.preparation.photo import Photo, Plane, choose
from lowerkit.upstream.pytorch import largest_size

# A side has about one band for this number of its old pixels.
_PIXELS_IN_A_BAND = 64
# Each of these divides the next, and the sizes that most models take.
_NUMBERS_OF_BANDS = (1, 2, 4, 8, 16, 32)


class Resize(nn.Module):
    """From a photo to floats of [channels, height, width], with levels up to 255.

    Attributes:
        has_bands: Only the bands of each matrix that are not zero are computed. Their widths depend on data.
    """

    def __init__(self, geometry: Geometry, filter_name: str, *, antialias: bool = True, rounds: bool = True) -> None:
        """The defaults are Pillow's way. OpenCV has no `antialias`, and PyTorch on floats neither that nor `rounds`."""
        super().__init__()
        self.geometry, self._filter = geometry, FILTERS[filter_name]
        self._antialias, self._rounds = antialias, rounds
        self.has_bands, self._is_exact = True, False

    def make_exact(self) -> "Resize":
        """Return a copy whose levels are the same on any CPU, if it resizes as Pillow does. That takes longer."""
        twin = copy.copy(self)
        twin._is_exact = self._rounds and self._antialias
        return twin

    def forward(self, photo: Photo, framing: Framing) -> Tensor:
        window = self.geometry.read_window(framing)
        if _fits_already(photo, framing, window):
            pixels = photo.planes[0].pixels.float().permute(2, 0, 1)
            return pixels if photo.to_rgb is None else _make_rgb(pixels, photo.to_rgb, None)
        # Pillow resizes the rows first, and keeps whole numbers after each pass. OpenCV rounds only at the end. Where
        # the height shrinks far more than the width, Pillow 13 has the other order, and some levels then differ by one.
        is_as_pillow = self._rounds and self._antialias and not photo.is_from_camera
        counts = [_count_bands(side) if self.has_bands else 1 for side in photo.stored_sides]
        kept = self._count_new_pixels(photo, window, counts)
        samplings = [self._sample(photo, framing, axis, kept[axis]) for axis in (0, 1)]
        crops = bool(self.geometry.window)
        down, across = (
            Bands(sampling, self._filter, count, antialias=self._antialias, crops=crops, is_exact=self._is_exact)
            for sampling, count in zip(samplings, counts, strict=True)
        )
        resize = _resize_across_first if is_as_pillow else _resize_down_first
        pixels = torch.cat([resize(plane, down, across) for plane in photo.planes])
        pixels = self._finish_colours(pixels, photo, samplings)
        if isinstance(photo.is_sideways, Tensor):  # A sum is quicker than a choice, which no delegate takes.
            share = photo.is_sideways.float()
            pixels = pixels * (1 - share) + pixels.transpose(1, 2) * share
        elif photo.is_sideways:
            pixels = pixels.transpose(1, 2)
        return pixels.narrow(1, 0, window[0]).narrow(2, 0, window[1])

    def _count_new_pixels(self, photo: Photo, window: list[Any], counts: list[int]) -> list[Any]:
        """Return how many are made along each side as it is stored. Any beyond the window are cut off at the end."""
        if isinstance(photo.is_sideways, Tensor):
            side = math.ceil(max(map(largest_size, window)) / max(counts)) * max(counts)
            return [side, side]
        sides = zip(window[::-1] if photo.is_sideways else window, counts, strict=True)
        return [side if count == 1 else math.ceil(largest_size(side) / count) * count for side, count in sides]

    def _sample(self, photo: Photo, framing: Framing, axis: int, kept: Any) -> Sampling:
        """Return where the new pixels lie along one of the sides as it is stored."""
        start = choose(photo.is_sideways, framing.starts[1 - axis], framing.starts[axis])
        step = choose(photo.is_sideways, framing.steps[1 - axis], framing.steps[axis])
        count = photo.stored_sides[axis]
        centers = (torch.arange(kept, dtype=torch.float64) + start + 0.5) * step
        if self._filter.takes_nearest:
            centers = centers.floor() + 0.5
        centers = choose(photo.is_reversed(axis), count - centers, centers)
        # No photo shrinks more than the largest, except that rounding may halve a side of a few new pixels.
        most = max(map(largest_size, photo.stored_sides))
        resized = self.geometry.scaling.resize(torch.tensor([most, most], dtype=torch.float64))
        return Sampling(count, centers, step, 2 * most / int(resized.amin()))

    def _finish_colours(self, pixels: Tensor, photo: Photo, samplings: list[Sampling]) -> Tensor:
        """Make RGB of the channels, and fill the padding, in which all of them are 0."""
        down, across = (sampling.is_inside for sampling in samplings)
        is_inside = None if photo.has_fixed_size and down.all() and across.all() else down[:, None] * across
        if photo.to_rgb is not None:
            pixels = _make_rgb(pixels, photo.to_rgb, is_inside)
        if is_inside is not None and any(fill := self.geometry.fill):
            pixels = pixels + (1 - is_inside) * torch.tensor(fill, dtype=torch.float32)[:, None, None]
        if photo.is_from_camera:  # Its noise is larger than a rounding, which an NPU has no op for.
            return pixels.clamp(0, 255)
        return as_bytes(pixels) if self._rounds else pixels


def _count_bands(side: Any) -> int:
    return max(count for count in _NUMBERS_OF_BANDS if count == 1 or count * _PIXELS_IN_A_BAND <= largest_size(side))


def _fits_already(photo: Photo, framing: Framing, window: list[Any]) -> bool:
    """Return whether the photo is known to be the model's input as it is, but for its colours."""
    if not photo.has_fixed_size or photo.turns or len(photo.planes) > 1 or photo.stored_sides != window:
        return False
    return bool((framing.steps == 1).all())


def _make_rgb(pixels: Tensor, to_rgb: tuple[Tensor, Tensor], is_inside: Tensor | None) -> Tensor:
    matrix, offsets = to_rgb
    if is_inside is None:
        return nn.functional.conv2d(pixels[None], matrix[..., None, None], offsets)[0]
    return nn.functional.conv2d(pixels[None], matrix[..., None, None])[0] + is_inside * offsets[:, None, None]


def _resize_across_first(plane: Plane, down: Bands, across: Bands) -> Tensor:
    channels, subsampling = int(plane.pixels.shape[2]), plane.subsampling
    rows = down.crop(across.crop(plane.pixels.flatten(1), 1, subsampling, channels), 0, subsampling)
    narrowed = across.multiply(rows.T, subsampling, channels, rounds=True)
    resized = down.multiply(narrowed.permute(2, 0, 1), subsampling)
    return resized.flatten(0, 1).flatten(1).unflatten(1, (-1, channels)).permute(2, 0, 1)


def _resize_down_first(plane: Plane, down: Bands, across: Bands) -> Tensor:
    """This order is quicker, since the whole image is never transposed."""
    channels, subsampling = int(plane.pixels.shape[2]), plane.subsampling
    rows = across.crop(plane.pixels.flatten(1), 1, subsampling, channels)
    lowered = down.multiply(rows, subsampling, is_cropped=False)
    resized = across.multiply(lowered.permute(2, 0, 1), subsampling, channels)
    return resized.flatten(0, 1).flatten(1).unflatten(0, (-1, channels)).permute(1, 2, 0)
