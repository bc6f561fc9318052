"""The method `run` of a segmenter."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.images import ImageRun
from lowerkit.tasks.app.run_method import App


class SegmentationRun(ImageRun):
    result = "pixels"

    def write(self, given: Array, options: Mapping[str, Any]) -> Array:
        """Interpolate the logits to the photo's size, row by row, and take the best label of each pixel.

        A label that is best in two neighbouring cells is best all the way between them. So along a row, only the
        pixels at a border between two labels are interpolated.
        """
        [logits], most = self.call_model(given, options), self.settings["max_side"]
        height, width = self.read_sides(given, options)
        above, below, downwards = _find_neighbours(logits.size, height, most)
        left, right, across = _find_neighbours(logits[0].size, width, most)
        result = asm.full(height * width, 0, torch.int64, most * most).reshape(height, width, bound=[most, most])
        for row in asm.each(height):
            line = _blend(logits[above[row]], logits[below[row]], downwards[row])
            best = line.argmax()
            labels = best[left]
            border = (labels != best[right]).positions()
            with asm.when(border.size > 0):
                weights = across[border].reshape(border.size, 1)
                labels[border] = _blend(line[left[border]], line[right[border]], weights).argmax()
            result[row] = labels.reshape(1, width)
        return result

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        """Rounding may decide a near tie otherwise, so the share of the pixels that agree is compared with 1."""
        [got], wanted = self.ask(app, given), handler.label_pixels(given)
        return [list(got.shape), (got == wanted).double().mean()], [list(wanted.shape), 1.0]


def _find_neighbours(cells: Number, pixels: Number, most: int) -> tuple[Array, Array, Array]:
    """Return for each pixel along a side the two cells of the logits around it, and the weight of the second."""
    places = ((asm.arange(pixels, most).to(torch.float32) + 0.5) * (cells / pixels) - 0.5).clamp(0, cells - 1)
    firsts = places.to(torch.int32)
    return firsts, (firsts + 1).clamp(most=cells - 1), places - firsts


def _blend(first: Array, second: Array, weight: Any) -> Array:
    return first * (1.0 - weight) + second * weight
