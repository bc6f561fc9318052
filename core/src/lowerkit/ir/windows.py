"""The geometry of sliding windows and of padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lowerkit.ir.types import Shape, Size, example


class Window(NamedTuple):
    """How a convolution or a pool slides along one dim. `before` and `after` are the padding at its two ends."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """The distance that one window covers, with the gaps of its dilation."""
        return (self.kernel - 1) * self.dilation + 1

    def output_size(self, size: Size) -> Size:
        """Return how many windows fit in an input of this size."""
        return (size + self.before + self.after - self.span) // self.stride + 1

    def input_size(self, size: Size) -> Size:
        """Return the least input with this number of windows, which is a transposed convolution's output size."""
        return (size - 1) * self.stride + self.span - self.before - self.after

    def outputs_that_read(self, tap: int, size: int) -> range:
        """Return the outputs for which this tap lies within an input of this size, and not in the padding."""
        offset = tap * self.dilation - self.before
        first, last = -(offset // self.stride), (size - 1 - offset) // self.stride
        return range(max(first, 0), min(last + 1, example(self.output_size(size))))

    def rounding_up(self) -> "Window":
        """Return the window with the padding that does what PyTorch's `ceil_mode` does, for every input size.

        In that mode a last partial window counts, if it starts before the padding.
        """
        return self._replace(after=min(self.after + self.stride - 1, self.span - 1))


@dataclass(frozen=True)
class Convolution:
    """The geometry of an `aten.convolution`.

    Attributes:
        windows: One for each dim after the batch and the channels. In a transposed convolution, padding crops.
        output_padding: For each window, how far a transposed convolution's result extends past what the window
            reaches. It holds only the bias there. PyTorch's argument first cancels cropping, and this is the rest.
    """

    windows: tuple[Window, ...]
    output_padding: tuple[int, ...]

    @classmethod
    def from_arguments(
        cls,
        weight_shape: Shape,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
    ) -> "Convolution":
        """Read the op's arguments, in which one number may stand for every dim, and no number for no padding."""
        given = convolution_windows(weight_shape[2:], stride, padding or [0], dilation)
        extras = _for_each_dim(output_padding if transposed and output_padding else [0], len(given))
        windows, remaining = [], []
        for window, extra in zip(given, extras, strict=True):
            cancelled = min(extra, window.after)
            windows.append(window._replace(after=window.after - cancelled))
            remaining.append(extra - cancelled)
        return cls(tuple(windows), tuple(remaining))

    def in_two_dims(self) -> "Convolution":
        """Return a convolution in one dim as one over images of height 1, and any other as it is."""
        if len(self.windows) != 1:
            return self
        return replace(self, windows=(Window(1, 1, 1, 0, 0), *self.windows), output_padding=(0, *self.output_padding))


def pool_windows(
    sizes: Shape,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Window]:
    """Return the windows of one of PyTorch's pools. `ceil_mode` becomes padding, where it makes a difference."""
    windows = []
    for size, length, step, gap, edge in zip(sizes, kernel, stride or kernel, dilation, padding, strict=True):
        down = Window(length, step, gap, edge, edge)
        up = down.rounding_up()
        windows.append(up if ceil_mode and up.output_size(size) != down.output_size(size) else down)
    return windows


def convolution_windows(
    kernel: Shape, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Window]:
    """Return the windows for the arguments of `aten.convolution`, in which one number may stand for every dim."""
    strides, dilations, paddings = (_for_each_dim(given, len(kernel)) for given in (stride, dilation, padding))
    return [
        Window(example(length), step, gap, edge, edge)
        for length, step, gap, edge in zip(kernel, strides, dilations, paddings, strict=False)
    ]


def pad_amounts(rank: int, amounts: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Return the amounts before and after each padded dim. PyTorch lists them in a row, from the last dim."""
    return {rank - 1 - index // 2: (amounts[index], amounts[index + 1]) for index in range(0, len(amounts), 2)}


def _for_each_dim(numbers: Sequence[int], count: int) -> Sequence[int]:
    return [numbers[0]] * count if len(numbers) == 1 else numbers
