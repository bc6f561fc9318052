"""To what size a photo is scaled, and where it then lies in the model's input. Sizes have the height first.

The photo's size is known only when the program runs. So sizes are tensors, in float64, which rounds as Python does.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor


class Scaling(ABC):
    """A rule for the size to which a photo is scaled. Each library rounds in its own way."""

    @abstractmethod
    def resize(self, sides: Tensor) -> Tensor: ...

    def takes(self, _sides: Tensor) -> Tensor:
        """Return whether `resize` takes a photo of this size."""
        return torch.tensor(True)

    @property
    @abstractmethod
    def largest(self) -> tuple[int, int] | None:
        """The most that `resize` returns, if there is a bound."""

    @property
    def largest_shorter_side(self) -> int | None:
        """The most that the shorter side of a result is, if `largest` does not tell that."""
        return None


@dataclass(frozen=True)
class Stretch(Scaling):
    size: tuple[int, int]

    def resize(self, _sides: Tensor) -> Tensor:
        return torch.tensor(self.size, dtype=torch.float64)

    @property
    def largest(self) -> tuple[int, int]:
        return self.size


@dataclass(frozen=True)
class KeepShape(Scaling):
    """The photo becomes as large as fits into `size`, or with `covers` as small as covers it."""

    size: tuple[int, int]
    covers: bool = False

    def resize(self, sides: Tensor) -> Tensor:
        factors = torch.tensor(self.size, dtype=torch.float64) / sides
        return (sides * (factors.amax() if self.covers else factors.amin())).round().clamp(min=1)

    @property
    def largest(self) -> tuple[int, int] | None:
        return None if self.covers else self.size


@dataclass(frozen=True)
class ShortestEdge(Scaling):
    """The rule of transformers, which without `longest` is also that of torchvision.

    Attributes:
        length: The shorter side gets this length,
        longest: unless the longer would get more than this.
        multiple: Each side is then made a multiple of this, by rounding down.
    """

    length: int
    longest: int | None = None
    multiple: int = 1

    def resize(self, sides: Tensor) -> Tensor:
        short, long = sides.amin(), sides.amax()
        target = torch.full_like(short, self.length)
        if self.longest:
            target = torch.where(long / short * target > self.longest, self.longest * short / long, target)
        resized = torch.where(sides == short, target.round(), (target * long / short).floor())
        if not self.longest:
            return resized
        resized = torch.where(short == target.round(), sides, resized)
        return ((resized / self.multiple).floor() * self.multiple).clamp(self.multiple, self.longest)

    @property
    def largest(self) -> tuple[int, int] | None:
        return (self.longest, self.longest) if self.longest else None

    @property
    def largest_shorter_side(self) -> int:
        return max(self.length, self.multiple)


@dataclass(frozen=True)
class LongestEdge(Scaling):
    """The rule of Idefics3: the longer side gets this length, and the other is rounded up to a multiple of `unit`."""

    length: int
    unit: int

    def resize(self, sides: Tensor) -> Tensor:
        aspect = sides[1] / sides[0]
        # The last bit decides where this is a whole number, so these are the library's very operations.
        short = torch.where(aspect >= 1, torch.full_like(aspect, self.length) / aspect, aspect * self.length).floor()
        short = ((short / self.unit).ceil() * self.unit).clamp(1, self.largest[0])
        return torch.where(torch.stack([aspect < 1, aspect >= 1]), self.length, short)

    @property
    def largest(self) -> tuple[int, int]:
        side = -(-self.length // self.unit) * self.unit
        return side, side


@dataclass(frozen=True)
class ScaleLeast(Scaling):
    """The rule of DPT: the photo keeps its shape, and gets the side of `size` for which it need be scaled least.

    Attributes:
        multiple: Each side is then rounded to a multiple of this.
        longest: The rule has no bound, and memory needs one. A photo that would get a longer side is refused.
    """

    size: tuple[int, int]
    multiple: int
    longest: int

    def resize(self, sides: Tensor) -> Tensor:
        message = f"The image is too narrow: the model would read it with a side of 0 or of over {self.longest} pixels."
        torch._assert_async(self.takes(sides), message)
        return self._apply_rule(sides)

    def takes(self, sides: Tensor) -> Tensor:
        resized = self._apply_rule(sides)
        return (resized.amin() > 0) & (resized.amax() <= self.longest)

    def _apply_rule(self, sides: Tensor) -> Tensor:
        down, across = torch.tensor(self.size, dtype=torch.float64) / sides
        factor = torch.where((1 - across).abs() < (1 - down).abs(), across, down)
        return (factor * sides / self.multiple).round() * self.multiple

    @property
    def largest(self) -> tuple[int, int]:
        return self.longest, self.longest

    @property
    def largest_shorter_side(self) -> int:
        return -(-max(self.size) // self.multiple) * self.multiple


@dataclass(frozen=True)
class Framing:
    """Where one photo lies in the model's input. Each field has a number for the height, and one for the width.

    Attributes:
        sides: The photo's own size.
        resized: Its size after scaling.
        window: The size of the model's input.
        starts: Where the input starts in the scaled photo. It is negative if padding comes first.
    """

    sides: Tensor
    resized: Tensor
    window: Tensor
    starts: Tensor

    @property
    def steps(self) -> Tensor:
        """The size of one of the input's pixels, in those of the photo."""
        return self.sides / self.resized

    def move_to_photo(self, boxes: Tensor) -> Tensor:
        """Return boxes of xmin, ymin, xmax and ymax in the photo's pixels, for those in the input's."""
        return (boxes + for_each_edge(self.starts)) * for_each_edge(self.steps)


@dataclass(frozen=True)
class Geometry:
    """The photo is scaled, and the model gets a window on it. Where the window is larger, it is padded.

    Attributes:
        window: The window's size. Without it, that is the size of the scaled photo,
        stride: rounded up to a multiple of this.
        margins: How the window is laid on the photo. "floor" takes the middle as transformers does, and "round" as
            torchvision, timm and ultralytics do, which differs if a margin is odd. "end" takes the top left corner.
        fill: The level of the padding, for all channels or for each.
    """

    scaling: Scaling
    window: tuple[int, int] | None = None
    stride: int = 1
    margins: Literal["floor", "round", "end"] = "floor"
    fill: tuple[float, ...] = (0,)

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The size of the model's input, if that is the same for every photo."""
        is_stretched = isinstance(self.scaling, Stretch) and self.stride == 1
        return self.window or (self.scaling.largest if is_stretched else None)

    def place(self, sides: Tensor) -> Framing:
        sides = sides.double()
        resized = self.scaling.resize(sides)
        if self.window:
            window = torch.tensor(self.window, dtype=torch.float64)
        else:
            window = (resized / self.stride).ceil() * self.stride if self.stride > 1 else resized
        margins = (resized - window) / 2
        if self.margins == "round":
            return Framing(sides, resized, window, torch.where(margins < 0, margins.ceil(), margins.round()))
        return Framing(sides, resized, window, margins.floor() if self.margins == "floor" else margins * 0)

    def read_window(self, framing: Framing) -> list[Any]:
        """Return the size of the model's input as integers, which may be known only when the program runs."""
        if self.fixed_size:
            return list(self.fixed_size)
        assert self.scaling.largest
        # As a product with the stride, a size is known to be divisible, so that a model's branches match in size.
        most = [-(-side // self.stride) for side in self.scaling.largest]
        least = -(-getattr(self.scaling, "multiple", 1) // self.stride)
        counts = read_sizes(framing.window / self.stride, most, least)
        if shorter := self.scaling.largest_shorter_side:  # Less memory is then planned.
            torch._check(torch.sym_min(*counts) <= -(-shorter // self.stride))
        return [self.stride * count for count in counts]


def read_sizes(sizes: Tensor, most: Any, least: int = 1) -> list[Any]:
    """Return a height and a width as integers. Memory is planned for their bounds."""
    return [read_size(size, least, bound) for size, bound in zip(sizes, most, strict=True)]


def read_size(size: Tensor, least: int, most: int) -> Any:
    integer = size.long().item()
    torch._check(integer >= least)
    torch._check(integer <= most)
    return integer


def for_each_edge(sizes: Tensor) -> Tensor:
    """Return a height and a width in the order of a box's edges, as float32."""
    return sizes.float().flip(0).repeat(2)
