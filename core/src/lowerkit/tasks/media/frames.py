"""Gives a picture to a task's program in the form that it takes: as an upright photo, or as a camera's frame."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowerkit.tasks.media.camera import ANY, Camera, develop, film, read_camera
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.images import make_pixels
from lowerkit.tasks.media.warning import warn_each_time

# A picture whose shape is further than this share from that of a camera's frames is visibly distorted.
_LEAST_DISTORTION = 0.02


class Shot(NamedTuple):
    """A picture, as a program takes it.

    Attributes:
        arguments: Those of the method `forward`.
        size: The width and the height with which the program sees the picture upright.
        rotation: The degrees by which it turns the frame.
    """

    arguments: tuple[Tensor, ...]
    size: tuple[int, int]
    rotation: int = 0


def shoot(image: Any, settings: Mapping[str, Any], *, warns: bool = True) -> Shot:
    """Return an upright RGB image of Pillow in the form that a task with these settings takes."""
    if not (camera := read_camera(settings)):
        pixels = make_pixels(image, settings["max_side"])
        return Shot((pixels,), (pixels.shape[1], pixels.shape[0]))
    rotation = _choose_rotation(camera, image)
    if camera.width and camera.height:
        size = (camera.height, camera.width) if rotation % 180 else (camera.width, camera.height)
        if warns and abs(image.width / image.height * size[1] / size[0] - 1) > _LEAST_DISTORTION:
            warn_each_time(
                f"a picture of another shape is stretched, since the program takes only {size[0]} by {size[1]} pixels"
            )
    else:
        factor, step = min(settings["max_side"] / max(image.size), 1), 2 if camera.is_yuv else 1
        width, height = (max(round(side * factor) // step, 1) * step for side in image.size)
        size = width, height
    pixels = make_pixels(image.resize(size, import_extra("PIL.Image").Resampling.LANCZOS), max(size))
    further = [torch.tensor([rotation])] if camera.rotation == ANY else []
    return Shot((film(camera, pixels, rotation), *further), size, rotation)


def show(shot: Shot, settings: Mapping[str, Any]) -> Tensor:
    """Return the upright RGB pixels that the program sees."""
    camera = read_camera(settings)
    return develop(camera, shot.arguments[0], shot.rotation) if camera else shot.arguments[0]


def _choose_rotation(camera: Camera, image: Any) -> int:
    """A phone is held so that the frame has the picture's shape. Frames are wide, unless their size is given."""
    if camera.rotation != ANY:
        return camera.rotation
    is_wide = (camera.width or 0) >= (camera.height or 0)
    return 0 if (image.width >= image.height) == is_wide else 90
