"""The filters with which an image is resized, under Pillow's names for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Filter:
    """How much an old pixel adds to a new one.

    Attributes:
        weigh: Returns the weight for the distance between their centers.
        reach: From this distance on, the weight is 0.
        takes_nearest: The new pixel's center is first moved to that of the nearest old one.
    """

    weigh: Callable[[Tensor], Tensor]
    reach: int
    takes_nearest: bool = False


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Return Keys' cubic with a = -0.5. Each of its two pieces is 0 at its ends, so clamping takes a branch's place."""
    near, far = distance.clamp(max=1), distance.clamp(1, 2)
    return (1.5 * near - 2.5) * near * near + 1 + ((2.5 - 0.5 * far) * far - 4) * far + 2


def _lanczos(distance: Tensor) -> Tensor:
    angle = math.pi * distance.clamp(1e-4, 3)
    return 3 * angle.sin() * (angle / 3).sin() / (angle * angle)


FILTERS = {
    "nearest": Filter(_triangle, 1, takes_nearest=True),
    "bilinear": Filter(_triangle, 1),
    "bicubic": Filter(_cubic, 2),
    "lanczos": Filter(_lanczos, 3),
}
