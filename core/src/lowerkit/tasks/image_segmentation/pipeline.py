"""The pipeline of semantic segmentation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowerkit.tasks.labelling import Labeller
from lowerkit.tasks.media.drawing import draw_masks
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.frames import shoot
from lowerkit.tasks.media.images import read_image

# The logits are interpolated for a few rows at a time, which have about this number of them.
_LOGITS_AT_A_TIME = 2**20
# A mask has its label's number under this key of its `info`, since two labels may have the same name.
_NUMBER = "label"


class Segmenter(Labeller):
    tensor_name = "labels"

    def run(self, given: Any, /) -> list[dict[str, Any]]:
        """Return a mask for each label that some pixel has, as transformers does. It is 255 at those pixels."""
        numbers, found = self.label_pixels(given).numpy(), []
        for number in np.unique(numbers).tolist():
            mask = import_extra("PIL.Image").fromarray((numbers == number).astype(np.uint8) * 255)
            mask.info[_NUMBER] = number
            found.append({"score": None, "label": self._labels[number], "mask": mask})
        return found

    def label_pixels(self, given: Any) -> Tensor:
        """Return the number of each pixel's label, as int64 of [height, width]."""
        image = read_image(given)
        logits = self.methods["forward"](*shoot(image, self.stored.settings).arguments)
        down, across = _find_neighbours(logits.shape[0], image.height), _find_neighbours(logits.shape[1], image.width)
        count = max(1, _LOGITS_AT_A_TIME // (max(image.width, logits.shape[1]) * logits.shape[2]))
        strips = []
        for rows in zip(*(part.split(count) for part in down), strict=True):
            strips.append(_blend(_blend(logits, *rows).transpose(0, 1), *across).argmax(-1).T)
        return torch.cat(strips)

    def make_plain(self, result: Any, /) -> Any:
        return [{"score": None, "label": one["label"], "pixels": _count_pixels(one["mask"])} for one in result]

    def make_tensor(self, result: Any, /) -> Tensor:
        return torch.as_tensor(sum((np.asarray(one["mask"]) > 0) * one["mask"].info[_NUMBER] for one in result))

    def draw(self, given: Any, result: Any, /) -> Any:
        return draw_masks(read_image(given), {one["mask"].info[_NUMBER]: one["mask"] for one in result})

    def _format_finding(self, found: Mapping[str, Any]) -> str:
        mask = found["mask"]
        return f"{_count_pixels(mask) / (mask.width * mask.height):7.2%}  {found['label']}"


def _find_neighbours(cells: int, pixels: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return for each pixel along a side the two cells of the logits around it, and the weight of the second."""
    places = ((torch.arange(pixels) + 0.5) * (cells / pixels) - 0.5).clamp(0, cells - 1)
    return places.long(), (places.long() + 1).clamp(max=cells - 1), places - places.long()


def _blend(logits: Tensor, firsts: Tensor, seconds: Tensor, weights: Tensor) -> Tensor:
    return logits[firsts] * (1 - weights[:, None, None]) + logits[seconds] * weights[:, None, None]


def _count_pixels(mask: Any) -> int:
    return int(np.count_nonzero(mask))
