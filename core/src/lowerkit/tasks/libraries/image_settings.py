"""The settings with which users say how their own module's images are prepared. Pillow is the reference for them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.libraries import description as reading
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.options import read_count
from lowerkit.tasks.preparation.filters import FILTERS
from lowerkit.tasks.preparation.geometry import Geometry, KeepShape, ShortestEdge, Stretch
from lowerkit.tasks.preparation.image_input import ImageInput
from lowerkit.tasks.preparation.resizing import Resize

_READERS: dict[str, reading.Reader] = {
    "size": reading.read_size,
    "fit": reading.choice_of("stretch", "crop", "letterbox"),
    "crop_pct": reading.read_share,
    "stride": reading.optional(read_count),
    "fill": reading.read_levels,
    "interpolation": reading.choice_of(*FILTERS),
    "antialias": reading.read_switch,
    "channels": reading.choice_of("rgb", "bgr", "grey"),
    "mean": reading.read_levels,
    "std": reading.read_levels,
}
# These settings mean something only with one way to fit the image.
_FITS = {"crop_pct": "crop", "stride": "letterbox", "fill": "letterbox"}


@dataclass(frozen=True)
class _Settings:
    """docs/your-own-task.md describes them."""

    size: tuple[int, int]
    fit: str = "stretch"
    crop_pct: float = 1
    stride: int | None = None
    fill: tuple[float, ...] = (0,)
    interpolation: str = "bilinear"
    antialias: bool = True
    channels: str = "rgb"
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)

    def __post_init__(self) -> None:
        if not self.antialias and self.interpolation != "bilinear":
            raise LowerkitError(f"antialias=False is only for bilinear interpolation, not for {self.interpolation}")
        if not self.crop_pct or not all(self.std):
            raise LowerkitError("neither crop_pct nor std may be 0")
        if not all(level in range(256) for level in self.fill):
            raise LowerkitError(f"fill must have whole numbers from 0 to 255, not {self.fill}")
        if self.channels == "grey" and max(len(self.mean), len(self.std), len(self.fill)) > 1:
            raise LowerkitError("a grey image has one channel, so mean, std and fill are one number each")
        if self.stride and any(side % self.stride for side in self.size):
            raise LowerkitError(f"size is {self.size}, and must be a multiple of the stride, {self.stride}")

    @property
    def geometry(self) -> Geometry:
        if self.fit == "letterbox":
            return make_letterbox(self.size, self.stride, self.fill)
        if self.fit == "stretch":
            return Geometry(Stretch(self.size))
        height, width = self._cover
        scaling = ShortestEdge(height) if height == width else KeepShape(self._cover, covers=True)
        return Geometry(scaling, self.size, margins="round")

    @property
    def _cover(self) -> tuple[int, int]:
        return math.floor(self.size[0] / self.crop_pct), math.floor(self.size[1] / self.crop_pct)

    def prepare(self, image: Any) -> Tensor:
        """Do with Pillow what the program is to do."""
        pillow, mode = import_extra("PIL.Image"), "L" if self.channels == "grey" else "RGB"
        placement = self.geometry.place(torch.tensor(image.size[::-1]))
        resized, window, starts = (x.long().tolist() for x in (placement.resized, placement.window, placement.starts))
        if self.antialias:
            image = image.convert(mode).resize(resized[::-1], pillow.Resampling[self.interpolation.upper()])
        else:
            levels = nn.functional.interpolate(_as_batch(image.convert(mode)), resized, mode="bilinear")
            image = pillow.fromarray(levels[0].permute(1, 2, 0).squeeze(2).round().to(torch.uint8).numpy())
        fill = tuple(map(int, self.fill * (len(mode) // len(self.fill))))
        canvas = pillow.new(mode, window[::-1], fill)
        canvas.paste(image, (-starts[1], -starts[0]))
        pixels = _as_batch(canvas).flip(1) if self.channels == "bgr" else _as_batch(canvas)
        return (pixels / 255 - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.std)[:, None, None]


def read_image_settings(given: Any, limits: Limits) -> ImageInput:
    values = reading.read_settings(given, "preprocess", _READERS, "an image")
    if "size" not in values:
        raise LowerkitError("preprocess needs the setting 'size': the height and the width that the model takes")
    settings = _Settings(**values)
    for name, fit in _FITS.items():
        if name in values and settings.fit != fit:
            raise LowerkitError(f"the setting {name!r} is for fit={fit!r}, and fit is {settings.fit!r}")
    resize = Resize(settings.geometry, settings.interpolation, antialias=settings.antialias)
    return ImageInput(
        settings.prepare, [resize], limits, f"preprocess={given}", 1 if settings.channels == "grey" else 3
    )


def make_letterbox(size: tuple[int, int], stride: int | None, fill: tuple[float, ...]) -> Geometry:
    """The photo is fitted into `size` and padded to that, or with a `stride` only to the next multiple of it."""
    return Geometry(KeepShape(size), None if stride else size, stride or 1, "round", fill)


def _as_batch(image: Any) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None].float()
