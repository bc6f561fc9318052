"""Cuts a photo into the tiles that the encoder of a language model reads, one at a time.

A tile is uint8 of [3, height, width]. Each module here returns a photo's tiles, and the rows and columns of their grid.
That is 0 by 0 for a model that reads the whole photo as one tile. Bytes are verified only if they are equal, so the
resizing is exact.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.preparation.photo import Photo, Plane
from lowerkit.tasks.preparation.resizing import Resize
from lowerkit.tasks.preparation.tiling import Tiling


class OneTile(nn.Module):
    """Resizes the photo in these steps."""

    def __init__(self, steps: Sequence[Resize]) -> None:
        super().__init__()
        self.steps = nn.ModuleList(step.make_exact() for step in steps)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        for step in self.steps:
            image = _resize(step, image)
        return image.permute(2, 0, 1)[None], torch.zeros(2, dtype=torch.int64)


class GridOfTiles(nn.Module):
    """The tiles of the grid come row by row, and the last one shows the whole photo."""

    def __init__(self, tiling: Tiling, filter_name: str) -> None:
        super().__init__()
        self._tile = tiling.tile
        # One resize could do the work of the first two, but would be sharper than what the model was trained on.
        self.scale, self.stretch, self.shrink = (
            Resize(geometry, filter_name).make_exact()
            for geometry in (tiling.scaling, tiling.stretching, tiling.shrinking)
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        covered, side = _resize(self.stretch, _resize(self.scale, image)), self._tile
        rows, columns = covered.shape[0] // side, covered.shape[1] // side
        tiles = covered.reshape(rows, side, columns, side, 3).permute(0, 2, 4, 1, 3).flatten(0, 1)
        whole = _resize(self.shrink, covered).permute(2, 0, 1)
        grid = torch.stack([torch.full((), count, dtype=torch.int64) for count in (rows, columns)])
        return torch.cat([tiles, whole[None]]), grid


def _resize(resize: Any, image: Tensor) -> Tensor:
    """Take and return uint8 of [height, width, 3]."""
    photo = Photo([Plane(image)])
    pixels: Tensor = resize(photo, resize.geometry.place(photo.sides))
    return pixels.permute(1, 2, 0).to(torch.uint8)
