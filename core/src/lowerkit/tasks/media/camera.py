"""The frames that a camera gives, which a program can take in the place of upright RGB photos."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lowerkit.errors import LowerkitError, one_of
from lowerkit.tasks.media.options import read_count

ANY: Literal["any"] = "any"
# Each of these formats has its channels side by side, in the order of its letters.
PACKED = ("rgb", "bgr", "rgba", "bgra")
# These have a plane of Y, and then U and V at half the resolution: as pairs, as pairs with V first, or as planes.
YUV = ("nv12", "nv21", "i420")
# For each colour space, this has the shares of red and of blue in Y, and whether Y and UV span all 256 levels.
COLOR_SPACES = {
    "bt601-full": (0.299, 0.114, True),
    "bt601": (0.299, 0.114, False),
    "bt709-full": (0.2126, 0.0722, True),
    "bt709": (0.2126, 0.0722, False),
}
_ROTATIONS = (0, 90, 180, 270)


@dataclass(frozen=True)
class Camera:
    """The frames that a task's program takes, for `pretrained(camera=...)` and `as_task(camera=...)`.

    Attributes:
        format: "rgb", "bgr", "rgba" or "bgra" for uint8 of [height, width, channels], whose alpha is ignored. "nv12",
            "nv21" or "i420" for YUV 420 as uint8 of [height * 3 / 2, width], with an even height and width.
        rotation: The degrees by which a frame must be turned clockwise to be upright: 0, 90, 180 or 270. With "any",
            the app gives them in each call.
        width: The width of every frame, before it is turned. Without it, a side may be anything up to `max_side`.
        height: The same for the height.
        color_space: How YUV stands for RGB. The default, "bt601-full", is that of JPEG and of Android's cameras.
            "bt601" and "bt709" have the limited range of video, and "bt709-full" has the full one.
    """

    format: str = "rgb"
    _: KW_ONLY
    rotation: int | Literal["any"] = 0
    width: int | None = None
    height: int | None = None
    color_space: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", one_of("camera format", self.format, (*PACKED, *YUV)))
        rotation = one_of("rotation", str(self.rotation), (*map(str, _ROTATIONS), ANY))
        if str(self.rotation).startswith("-"):
            raise LowerkitError(f"the rotation is clockwise, from 0 to 270 degrees, and not {self.rotation}")
        object.__setattr__(self, "rotation", ANY if rotation == ANY else int(rotation))
        if self.is_yuv:
            space = "bt601-full" if self.color_space is None else self.color_space
            object.__setattr__(self, "color_space", one_of("color_space", space, COLOR_SPACES))
        elif self.color_space is not None:
            raise LowerkitError(f"color_space is for YUV, and the format {self.format} is RGB already")
        if (self.width is None) != (self.height is None):
            raise LowerkitError("give a camera both a width and a height, or neither")
        for name in ("width", "height") if self.width is not None else ():
            object.__setattr__(self, name, side := read_count(name, getattr(self, name)))
            if self.is_yuv and side % 2:
                raise LowerkitError(f"a frame of YUV 420 has an even {name}, and not {side}")

    @property
    def is_yuv(self) -> bool:
        return self.format in YUV


def as_camera(given: Camera | str | None) -> Camera | None:
    """Return the camera that the argument `camera` stands for."""
    return given if given is None or isinstance(given, Camera) else Camera(given)


def read_camera(settings: Mapping[str, Any]) -> Camera | None:
    """Return the camera of a task, from its stored settings."""
    return Camera(**settings["camera"]) if "camera" in settings else None


def find_rgb(camera: Camera) -> tuple[Tensor, Tensor]:
    """Return the matrix and the offsets that make red, green and blue of a frame's channels, in their stored order."""
    if camera.color_space is None:
        return torch.tensor([[float(own == wanted) for own in camera.format] for wanted in "rgb"]), torch.zeros(3)
    red, blue, is_full = COLOR_SPACES[camera.color_space]
    luma = torch.tensor([red, 1 - red - blue, blue], dtype=torch.float64)
    u, v = (torch.eye(3)[2] - luma) / (2 - 2 * blue), (torch.eye(3)[0] - luma) / (2 - 2 * red)
    ranges, black = ([255, 255, 255], [0, 128, 128]) if is_full else ([219, 224, 224], [16, 128, 128])
    from_rgb = torch.stack([luma, v, u] if camera.format == "nv21" else [luma, u, v]) * torch.tensor(ranges)[:, None]
    matrix = (from_rgb / 255).inverse()
    return matrix.float(), -(matrix @ torch.tensor(black, dtype=torch.float64)).float()


def film(camera: Camera, pixels: Tensor, rotation: int) -> Tensor:
    """Return the frame that shows an upright RGB photo once it has been turned by `rotation`."""
    pixels = pixels.rot90(rotation // 90)
    if not camera.is_yuv:
        opaque = torch.cat([pixels, torch.full_like(pixels[..., :1], 255)], dim=2)
        return opaque[..., ["rgba".index(channel) for channel in camera.format]].contiguous()
    (height, width, _), (matrix, offsets) = pixels.shape, find_rgb(camera)
    yuv = (pixels - offsets) @ matrix.inverse().T
    chroma = yuv[..., 1:].reshape(height // 2, 2, width // 2, 2, 2).mean((1, 3))
    chroma = chroma.permute(2, 0, 1) if camera.format == "i420" else chroma
    return _as_uint8(torch.cat([yuv[..., 0], chroma.reshape(height // 2, width)]))


def develop(camera: Camera, frame: Tensor, rotation: int) -> Tensor:
    """Return the upright RGB photo that a frame shows."""
    planes, (matrix, offsets) = split_planes(camera, frame), find_rgb(camera)
    planes[1:] = [plane.repeat_interleave(2, 0).repeat_interleave(2, 1) for plane in planes[1:]]
    return _as_uint8(torch.cat(planes, dim=2).float() @ matrix.T + offsets).rot90(-rotation // 90).contiguous()


def split_planes(camera: Camera, frame: Tensor) -> list[Tensor]:
    """Return the frame as [height, width, channels], or else Y in that form and then U and V at half the resolution."""
    if not camera.is_yuv:
        return [frame]
    rows, columns = frame.shape[0] // 3, frame.shape[1] // 2
    luma, chroma = frame.narrow(0, 0, 2 * rows).view(2 * rows, 2 * columns, 1), frame.narrow(0, 2 * rows, rows)
    if camera.format == "i420":  # Export can follow a view that only splits or only joins dims, but not both at once.
        u_then_v = chroma.view(rows, 2, columns).flatten(0, 1).unflatten(0, (2, rows))
        return [luma, u_then_v.permute(1, 2, 0).contiguous()]
    return [luma, chroma.view(rows, columns, 2)]


def _as_uint8(levels: Tensor) -> Tensor:
    return levels.round().clamp(0, 255).to(torch.uint8)
