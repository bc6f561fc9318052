"""Resizes and crops an image of any size inside a program, as Pillow does.

ExecuTorch has no kernel that smooths an image while it shrinks it with Pillow's filters. But along each side a resize
is a product with a matrix, which follows from the sizes by plain arithmetic, and every backend is quick at both.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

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


@dataclass(frozen=True)
class Geometry:
    """To what size an image is brought, and which part of that is kept. Sizes have the height first.

    Attributes:
        size: The image is stretched to this. Without it, the image keeps its shape.
        shortest_edge: Then its shorter side gets this length,
        longest_edge: unless the longer would get more than this.
        multiple: Each side is then made a multiple of this, by rounding down.
        crop: The size of the middle part that is kept. Where that is larger than the image, it is black.
        rounds_crop: An odd margin is split as torchvision does it, and not with the smaller part first.
    """

    size: tuple[int, int] | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    multiple: int = 1
    crop: tuple[int, int] | None = None
    rounds_crop: bool = False

    def resize(self, sides: Tensor) -> Tensor:
        """Return the height and the width after resizing. They are float64, which rounds as the processors do."""
        if self.size:
            return torch.tensor(self.size, dtype=torch.float64)
        assert self.shortest_edge
        short, long = sides.amin(), sides.amax()
        target = torch.full_like(short, self.shortest_edge)
        if self.longest_edge:
            target = torch.where(long / short * target > self.longest_edge, self.longest_edge * short / long, target)
        resized = torch.where(sides == short, target.round(), (target * long / short).floor())
        if not self.longest_edge:
            return resized
        resized = torch.where(short == target.round(), sides, resized)
        return ((resized / self.multiple).floor() * self.multiple).clamp(self.multiple, self.longest_edge)


class Resize(nn.Module):
    """From [height, width, channels] to floats of [channels, height, width]. Both hold whole numbers up to 255."""

    def __init__(self, geometry: Geometry, filter_name: str) -> None:
        super().__init__()
        self.geometry, self._filter = geometry, FILTERS[filter_name]

    def forward(self, image: Tensor) -> Tensor:
        geometry = self.geometry
        sides = measure_sides(image).double()
        resized = geometry.resize(sides)
        kept = geometry.crop or geometry.size or self._read_sizes(resized)
        margins = (resized - torch.tensor(geometry.crop)) / 2 if geometry.crop else torch.zeros_like(resized)
        starts, steps = margins.round() if geometry.rounds_crop else margins.floor(), sides / resized
        down, across = (self._weigh(image.shape[axis], kept[axis], starts[axis], steps[axis]) for axis in (0, 1))
        # As a rule Pillow narrows the image first. It keeps whole numbers after each pass.
        narrowed = _as_bytes(image.float().permute(2, 0, 1) @ across.T)
        return _as_bytes(down @ narrowed)

    def _read_sizes(self, resized: Tensor) -> list[Any]:
        assert self.geometry.longest_edge
        sizes: list[Any] = [side.item() for side in resized.long()]
        for size in sizes:
            torch._check(size >= self.geometry.multiple)
            torch._check(size <= self.geometry.longest_edge)
        return sizes

    def _weigh(self, count: int, kept: int, start: Tensor, step: Tensor) -> Tensor:
        """Return the matrix of [kept, count] with which each new pixel is made of the old ones."""
        centers = ((torch.arange(kept, dtype=torch.float64) + start + 0.5) * step)[:, None]
        places = torch.arange(count, dtype=torch.float32)
        if self._filter is None:
            return _triangle((places - centers.floor().float()).abs())
        is_inside = ((centers > 0) & (centers < count)).float()
        # The filter is widened when the image shrinks, so that every old pixel counts.
        weights = self._filter((places - (centers - 0.5).float()).abs() / step.clamp(min=1).float())
        return weights * (is_inside / weights.sum(1, keepdim=True).clamp(min=_LEAST_SUM))


def measure_sides(image: Tensor) -> Tensor:
    """Return the height and the width as a tensor."""
    return torch.stack([torch.full((), side, dtype=torch.int64) for side in image.shape[:2]])


def _as_bytes(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)
