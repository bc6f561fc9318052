"""Relates what was annotated on a photograph to the upright image, which is what a pipeline sees.

A camera stores its pixels as they lay on the sensor, with a tag that says how to turn them. Some tools for annotating
follow that tag, and some do not. Where the turn swaps the sides, the annotation's own size tells which kind it was.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowerkit.errors import LowerkitError, summary
from lowerkit.evaluation.libraries import import_library
from lowerkit.evaluation.measures.measure import Array

_ORIENTATION_TAG = 0x0112
# These values of the tag swap the sides. With each is whether x, and whether y, is then mirrored.
_SWAPS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
# Two sizes are of the same shape if their sides' ratios differ by less than this share.
_ROUNDING_OF_A_SHAPE = 0.02


@dataclass(frozen=True)
class StoredPhoto:
    """The width and the height of an image when it is upright, and its tag for that."""

    size: tuple[int, int]
    orientation: int

    @classmethod
    def open(cls, path: Path) -> "StoredPhoto":
        pillow = import_library("PIL.Image")
        try:
            with pillow.open(path) as image:
                orientation = image.getexif().get(_ORIENTATION_TAG, 1)
                # Pillow turns a TIFF by itself.
                is_swapped = orientation in _SWAPS and image.format != "TIFF"
                return cls(image.size[::-1] if is_swapped else image.size, orientation)
        except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
            raise LowerkitError(f"cannot read {path}: {summary(error)}") from error

    def is_stored_as(self, size: tuple[float, float]) -> bool:
        """Return whether something of this width and height was drawn on the stored pixels, and must be turned."""
        is_upright = _have_one_shape(size, self.size)
        return self.orientation in _SWAPS and not is_upright and _have_one_shape(size[::-1], self.size)

    def place_boxes(self, edges: Array, size: tuple[float, float]) -> Array:
        """Return boxes in the upright image's pixels. They were drawn on an image of `size`, which may be scaled."""
        if size == self.size:
            return edges
        corners = edges.reshape(-1, 2, 2) / size
        if self.is_stored_as(size):
            corners = np.sort(np.where(_SWAPS[self.orientation], 1 - corners[..., ::-1], corners[..., ::-1]), axis=1)
        elif not _have_one_shape(size, self.size):
            raise LowerkitError(
                f"it has {self.size[0]} by {self.size[1]} pixels, but was annotated as an image of {size[0]:g} by "
                f"{size[1]:g}. It has been turned or cropped since"
            )
        return (corners * self.size).reshape(-1, 4)

    def place_mask(self, mask: Array) -> Array:
        if not self.is_stored_as((mask.shape[1], mask.shape[0])):
            return mask
        mirrors_x, mirrors_y = _SWAPS[self.orientation]
        return mask.swapaxes(0, 1)[:: -1 if mirrors_y else 1, :: -1 if mirrors_x else 1]


def _have_one_shape(size: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) < _ROUNDING_OF_A_SHAPE
