"""From an image as people have it to the upright RGB pixels that a program takes."""

import io
import os
from typing import Any

import numpy as np
import torch

from lowerkit import files
from lowerkit.errors import LowerkitError, summary
from lowerkit.pipelines.extras import import_extra

_CHANNEL_COUNTS = (1, 3, 4)
_WHAT_TO_GIVE = "Give the path of a JPEG or a PNG, a Pillow image, or an array of uint8"


def read_image(given: Any) -> Any:
    """Return an RGB image of Pillow as a viewer would show it: upright, and on white where it is transparent."""
    pillow, operations = import_extra("PIL.Image"), import_extra("PIL.ImageOps")
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else "the image"
    try:
        image = operations.exif_transpose(_open(given, pillow))
        if not image.width or not image.height:
            raise LowerkitError(f"{name} has no pixels")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and leave almost all of it white.
            image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except pillow.UnidentifiedImageError as error:
        raise LowerkitError(f"this model takes an image, and {name} is none. {_WHAT_TO_GIVE}") from error
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise LowerkitError(f"cannot read {name}: {summary(error)}") from error


def make_pixels(image: Any, max_side: int) -> torch.Tensor:
    """Return uint8 of [height, width, 3]. An image that is larger than the program takes is scaled down to fit."""
    if (factor := max_side / max(image.size)) < 1:
        size = [max(1, round(side * factor)) for side in image.size]
        image = image.resize(size, import_extra("PIL.Image").Resampling.LANCZOS)
    return torch.from_numpy(np.array(image))


def _open(given: Any, pillow: Any) -> Any:
    if isinstance(given, pillow.Image):
        return given
    if isinstance(given, torch.Tensor | np.ndarray):
        return pillow.fromarray(_arrange(given))
    if isinstance(given, str | os.PathLike):
        try:
            given = files.read(given)
        except LowerkitError as error:
            raise LowerkitError(f"{error}. This model takes an image. {_WHAT_TO_GIVE}") from error
    if not isinstance(given, bytes):
        raise LowerkitError(f"this model takes one image, not {type(given).__name__}. {_WHAT_TO_GIVE}")
    return pillow.open(io.BytesIO(given))


def _arrange(pixels: Any) -> Any:
    """Return an array of uint8 with its channels last, or with no dim for them if it is grey."""
    if pixels.dtype not in (torch.uint8, np.dtype(np.uint8)):
        raise LowerkitError(
            f"an image must be an array of uint8 from 0 to 255, not of {pixels.dtype}. The program normalizes it"
        )
    array = pixels.numpy(force=True) if isinstance(pixels, torch.Tensor) else pixels
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS and array.shape[0] in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS):
        raise LowerkitError(f"an image has the shape [height, width] or [height, width, 3], not {list(pixels.shape)}")
    return np.ascontiguousarray(array)
