"""The form in which a compiled method takes a photo: upright RGB as uint8 of [height, width, 3], or a camera's frame.

No other part of such a method reads the photo's size from its shape.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim

from lowerkit.tasks.media.camera import ANY, Camera, split_planes


class Plane(NamedTuple):
    """Some channels as [rows, columns, channels], with a row for each `subsampling` rows of the photo."""

    pixels: Tensor
    subsampling: int = 1


@dataclass(frozen=True)
class Photo:
    """A photo as it is stored.

    Attributes:
        turns: It is upright after this number of quarter turns clockwise. It is a tensor if each call has its own.
        to_rgb: The matrix and the offsets that make red, green and blue of its channels, unless they are those.
    """

    planes: list[Plane]
    turns: int | Tensor = 0
    to_rgb: tuple[Tensor, Tensor] | None = None
    is_from_camera: bool = False

    @property
    def stored_sides(self) -> list[Any]:
        return list(self.planes[0].pixels.shape[:2])

    @property
    def has_fixed_size(self) -> bool:
        return all(isinstance(side, int) for side in self.stored_sides) and isinstance(self.turns, int)

    @property
    def is_sideways(self) -> bool | Tensor:
        return self.turns % 2 == 1

    @property
    def sides(self) -> Tensor:
        """Its height and width when it is upright."""
        stored = torch.stack([torch.full((), side, dtype=torch.int64) for side in self.stored_sides])
        return choose(self.is_sideways, stored.flip(0), stored)

    def is_reversed(self, axis: int) -> bool | Tensor:
        """Return whether the first of the stored rows (axis 0) or columns (axis 1) comes last when it is upright."""
        return (self.turns == axis + 1) | (self.turns == axis + 2)


def open_frame(camera: Camera, frame: Tensor, rotation: Tensor | None, to_rgb: tuple[Tensor, Tensor] | None) -> Photo:
    """Return the photo for the arguments of a method that takes a camera's frames."""
    turns: int | Tensor
    if camera.rotation == ANY:
        assert rotation is not None
        is_known = (rotation % 90 == 0) & (rotation >= 0) & (rotation <= 270)
        torch._assert_async(is_known, "The rotation must be 0, 90, 180 or 270.")
        turns = rotation[0] // 90
    else:
        turns = camera.rotation // 90
    first, *halved = split_planes(camera, frame)
    return Photo([Plane(first), *(Plane(pixels, 2) for pixels in halved)], turns, to_rgb, is_from_camera=True)


def make_dynamic_shapes(camera: Camera | None, max_side: int) -> Any:
    """Return those of a compiled method that takes the photo."""
    if camera and camera.width:
        return None
    sides: Any = {0: Dim("height", max=max_side), 1: Dim("width", max=max_side)}
    if camera and camera.is_yuv:
        sides = {0: 3 * Dim("half_height", max=max_side // 2), 1: 2 * Dim("half_width", max=max_side // 2)}
    return (sides, None) if camera and camera.rotation == ANY else (sides,)


def choose(condition: bool | Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Choose while the program is made if the condition is known then, and otherwise when it runs."""
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false
