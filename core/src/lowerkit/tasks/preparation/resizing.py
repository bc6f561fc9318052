"""Resizes, crops and pads a photo of any size inside a program, as Pillow, OpenCV or PyTorch does.

ExecuTorch has no kernel that smooths an image while it shrinks it with Pillow's filters. But along each side a resize
is a product with a matrix, which follows from the sizes by plain arithmetic, and every backend is quick at both.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lowerkit.tasks.preparation.geometry import Geometry
from lowerkit.tasks.preparation.photo import measure_sides

# The weights of a pixel inside the image sum to more than this. Those of one far outside sum to 0.
_LEAST_SUM = 0.1


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Return Keys' cubic with a = -0.5. Each of its two pieces is 0 at its ends, so clamping takes a branch's place."""
    near, far = distance.clamp(max=1), distance.clamp(1, 2)
    return (1.5 * near - 2.5) * near * near + 1 + ((2.5 - 0.5 * far) * far - 4) * far + 2


def _lanczos(distance: Tensor) -> Tensor:
    angle = math.pi * distance.clamp(1e-4, 3)
    return 3 * angle.sin() * (angle / 3).sin() / (angle * angle)


# By Pillow's name for a filter, this gives a pixel's weight from its distance. The nearest pixel needs no such thing.
FILTERS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "nearest": None,
    "bilinear": _triangle,
    "bicubic": _cubic,
    "lanczos": _lanczos,
}


class Resize(nn.Module):
    """From a photo of [height, width, channels] to floats of [channels, height, width], with levels up to 255."""

    def __init__(self, geometry: Geometry, filter_name: str, *, antialias: bool = True, rounds: bool = True) -> None:
        """The defaults are Pillow's way. OpenCV has no `antialias`, and PyTorch on floats neither that nor `rounds`."""
        super().__init__()
        self.geometry, self._filter = geometry, FILTERS[filter_name]
        self._antialias, self._rounds = antialias, rounds

    def forward(self, image: Tensor) -> Tensor:
        placement = self.geometry.place(measure_sides(image))
        window, starts, steps = self.geometry.read_window(placement), placement.starts, placement.steps
        down, across = (self._weigh(image.shape[axis], window[axis], starts[axis], steps[axis]) for axis in (0, 1))
        # As a rule Pillow narrows the image first. It keeps whole numbers after each pass, and OpenCV only at the end.
        narrowed = image.float().permute(2, 0, 1) @ across.T
        pixels = down @ (_as_bytes(narrowed) if self._rounds and self._antialias else narrowed)
        if any(self.geometry.fill):  # The weights of a pixel sum to 1 inside the photo, and to 0 in the padding.
            is_padding = 1 - down.sum(1, keepdim=True) * across.sum(1)
            pixels = pixels + is_padding * torch.tensor(self.geometry.fill, dtype=torch.float32)[:, None, None]
        return _as_bytes(pixels) if self._rounds else pixels

    def _weigh(self, count: int, kept: int, start: Tensor, step: Tensor) -> Tensor:
        """Return the matrix of [kept, count] with which each new pixel is made of the old ones."""
        centers = ((torch.arange(kept, dtype=torch.float64) + start + 0.5) * step)[:, None]
        places = torch.arange(count, dtype=torch.float32)
        if self._filter is None:
            return _triangle((places - centers.floor().float()).abs())
        is_inside = ((centers > 0) & (centers < count)).float()
        distances = (places - (centers - 0.5).float()).abs()
        # Against aliasing, the filter is widened when the image shrinks, so that every old pixel counts.
        weights = self._filter(distances / step.clamp(min=1).float() if self._antialias else distances)
        return weights * (is_inside / weights.sum(1, keepdim=True).clamp(min=_LEAST_SUM))


def _as_bytes(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)
