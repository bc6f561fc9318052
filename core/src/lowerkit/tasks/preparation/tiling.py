"""How many tiles a model's processor makes of a photo, and in which steps it resizes the photo for that."""

from dataclasses import dataclass

import torch

from lowerkit.tasks.preparation.geometry import Geometry, LongestEdge, Stretch


@dataclass(frozen=True)
class Tiling:
    """The rule of Idefics3 and SmolVLM. A photo is scaled, and then stretched a little, so that tiles cover it.

    Attributes:
        longest_edge: What the longer side is scaled to.
        tile: The side of a tile.
    """

    longest_edge: int
    tile: int

    @property
    def most_along_a_side(self) -> int:
        return -(-self.longest_edge // self.tile)

    @property
    def scaling(self) -> Geometry:
        return Geometry(LongestEdge(self.longest_edge, 2))

    @property
    def stretching(self) -> Geometry:
        return Geometry(LongestEdge(self.most_along_a_side * self.tile, self.tile), stride=self.tile)

    @property
    def shrinking(self) -> Geometry:
        """This makes one tile of the whole."""
        return Geometry(Stretch((self.tile, self.tile)))

    def find_grid(self, height: int, width: int) -> tuple[int, int]:
        scaled = self.scaling.place(torch.tensor([height, width])).resized
        rows, columns = self.stretching.place(scaled).window.long().tolist()
        return rows // self.tile, columns // self.tile
