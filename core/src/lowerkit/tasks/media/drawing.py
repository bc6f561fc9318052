"""Draws a task's result over its photo, for `lowerkit run -o map.png`."""

import colorsys
from collections.abc import Iterable, Mapping
from typing import Any

from lowerkit.tasks.media.extras import import_extra

# Hues that are this share of the circle apart never repeat, and those of neighbouring numbers differ much.
_GOLDEN_SECTION = 0.618


def choose_colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(number * _GOLDEN_SECTION % 1, 0.8, 1))


def draw_masks(image: Any, masks: Mapping[int, Any]) -> Any:
    """Return a copy of an image of Pillow, with each label's mask tinted in the colour of its number."""
    pillow = import_extra("PIL.Image")
    colours = pillow.new("RGB", image.size)
    for number, mask in masks.items():
        colours.paste(choose_colour(number), mask=mask)
    return pillow.blend(image.convert("RGB"), colours, 0.5)


def draw_boxes(image: Any, boxes: Iterable[tuple[int, str, list[float]]]) -> Any:
    """Return a copy with these boxes, each of which has its label's number, its caption and its edges."""
    copy = image.convert("RGB")
    pen, width = import_extra("PIL.ImageDraw").Draw(copy), max(1, min(copy.size) // 250)
    for number, caption, (left, top, right, bottom) in boxes:
        pen.rectangle([left, top, max(left, right), max(top, bottom)], outline=choose_colour(number), width=width)
        corner = (max(left, 0) + 2 * width, max(top, 0) + width)
        pen.text(corner, caption, choose_colour(number), font_size=10 * width, stroke_width=1, stroke_fill="black")
    return copy
