"""From an image as people have it to the upright RGB pixels that a program takes."""

from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError, summary
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.input_files import is_file, name_input, open_file
from lowerkit.tasks.media.warning import warn_each_time

_CHANNEL_COUNTS = (1, 3, 4)
_WHAT_TO_GIVE = "Give the path of a JPEG or a PNG, a Pillow image, or an array of uint8"
# A file of a few kilobytes can hold this many, and Pillow takes four bytes for each.
_MOST_PIXELS = 120_000_000
# The further frames of these formats are a photograph's previews, or the layers of what the first one shows.
_FORMATS_OF_ONE_PICTURE = ("MPO", "PSD")


def read_image(given: Any) -> Any:
    """Return an RGB image of Pillow as a viewer would show it: upright, and on white where it is transparent."""
    pillow, name = import_extra("PIL.Image"), name_input(given, "the image")
    try:
        if isinstance(given, pillow.Image):
            return _flatten(given, name)
        if isinstance(given, torch.Tensor | np.ndarray):
            return _flatten(pillow.fromarray(_scale_to_bytes(_arrange(given), name)), name)
        if not is_file(given):
            raise LowerkitError(f"this model takes one image, not {type(given).__name__}. {_WHAT_TO_GIVE}")
        with open_file(given, f"This model takes an image. {_WHAT_TO_GIVE}") as file:
            image = pillow.open(file)
            if getattr(image, "is_animated", False) and image.format not in _FORMATS_OF_ONE_PICTURE:
                warn_each_time(f"{name} has several frames or pages, and only the first is read")
            return _flatten(image, name)
    except (LowerkitError, Warning):
        raise
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        # ultralytics patches Pillow to import a further decoder after this error, and that import may fail.
        if any(isinstance(one, pillow.UnidentifiedImageError) for one in (error, error.__context__)):
            raise LowerkitError(
                f"this model takes an image, and {name} is none, is damaged, or has a format that Pillow does not "
                f"read. {_WHAT_TO_GIVE}"
            ) from error
        raise LowerkitError(f"cannot read {name}: {summary(error)}") from error


def make_pixels(image: Any, max_side: int) -> torch.Tensor:
    """Return uint8 of [height, width, 3]. An image that is larger than the program takes is scaled down to fit."""
    if (factor := max_side / max(image.size)) < 1:
        size = [max(1, round(side * factor)) for side in image.size]
        image = image.resize(size, import_extra("PIL.Image").Resampling.LANCZOS)
    return torch.from_numpy(np.array(image))


def _flatten(image: Any, name: str) -> Any:
    """Return a new image, which no longer needs its file."""
    pillow = import_extra("PIL.Image")
    if not image.width or not image.height:
        raise LowerkitError(f"{name} has no pixels")
    if image.width * image.height > _MOST_PIXELS:
        raise LowerkitError(
            f"{name} is too large: it has {image.width} by {image.height} pixels, and an image may have "
            f"{_MOST_PIXELS:,} in all. Scale it down"
        )
    image = import_extra("PIL.ImageOps").exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to bytes, and leave them white or black.
        image = pillow.fromarray(_scale_to_bytes(np.asarray(image), f"{name}, whose mode is {image.mode},"))
    if image.has_transparency_data:
        front, image = image.convert("RGBA"), pillow.new("RGB", image.size, "white")
        image.paste(front, mask=front)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_bytes(pixels: Any, name: str) -> Any:
    """Return uint8. No other type says which value is white, so the values must leave no doubt of that."""
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels.astype(np.uint8, copy=False)
    if pixels.dtype.kind not in "biuf":
        raise LowerkitError(f"an image must be an array of uint8 from 0 to 255, not of {pixels.dtype}")
    low, high = float(pixels.min()), float(pixels.max())
    # Floats may overshoot a little, as they do after a filter.
    if pixels.dtype.kind in "bf" and low >= -0.01 and high <= 1.01:
        return (pixels.astype(np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    if low >= 0 and (pixels.dtype.kind != "f" or (pixels == pixels.round()).all()):
        if high < 2**8:
            return pixels.astype(np.uint8)
        if 2**12 <= high < 2**16:  # Less may be a dark image of 16 bits, or a bright one of 10 or 12.
            return (pixels.astype(np.uint16) >> 8).astype(np.uint8)
    raise LowerkitError(
        f"{name} has {pixels.dtype} values from {low:.5g} to {high:.5g}, and that range does not tell which is white. "
        "Give uint8 from 0 to 255, or floats from 0 to 1. The program normalizes them"
    )


def _arrange(pixels: Any) -> Any:
    """Return an array with its channels last, or with no dim for them if it is grey."""
    array = pixels
    if isinstance(pixels, torch.Tensor):
        array = (pixels.float() if pixels.is_floating_point() else pixels).numpy(force=True)
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS and array.shape[0] in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS):
        raise LowerkitError(f"an image has the shape [height, width] or [height, width, 3], not {list(pixels.shape)}")
    return np.ascontiguousarray(array)
