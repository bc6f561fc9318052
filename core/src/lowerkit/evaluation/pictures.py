"""Makes the small pictures of inputs that a report holds on request."""

import base64
import colorsys
import io
from typing import Any

import torch

from lowerkit.evaluation.libraries import import_library

_LONGEST_SIDE = 340
# Hues that follow each other by this share of the circle stay far apart.
_GOLDEN_RATIO = 0.618034


def choose_colour(number: int) -> tuple[int, int, int]:
    """Return the colour of a class, which is light enough for black text."""
    red, green, blue = (round(255 * one) for one in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.65, 1))
    return red, green, blue


def resize_for_report(image: Any) -> tuple[Any, float]:
    """Return a copy of a Pillow image in the report's size, and the factor by which it was scaled."""
    scale = _LONGEST_SIDE / max(image.size)
    return image.resize([max(round(side * scale), 1) for side in image.size]), scale


def encode(picture: Any) -> str:
    """Return a JPEG in URL-safe Base64. That has no slash, so no part of it is taken for a path to hide."""
    picture.info.clear()  # Pillow would copy a photograph's comment.
    picture.save(saved := io.BytesIO(), "JPEG", quality=85)
    return base64.urlsafe_b64encode(saved.getvalue()).decode()


def show_tensor(x: torch.Tensor) -> Any:
    """Return a Pillow image of one sample, or None if it is no image. Its range is stretched, to undo normalizing."""
    if x.ndim != 3 or not (x.shape[0] in (1, 3) or x.shape[2] in (1, 3)):
        return None
    x = (x.permute(1, 2, 0) if x.shape[0] in (1, 3) else x).float().nan_to_num()
    pixels = (x - x.min()) * (255 / (x.max() - x.min()).clamp(min=1e-12))
    return import_library("PIL.Image").fromarray(pixels.expand(-1, -1, 3).round().byte().contiguous().numpy())
