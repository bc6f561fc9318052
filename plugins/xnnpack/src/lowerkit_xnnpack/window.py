"""The geometry of a sliding window along one dim."""

from typing import Any, NamedTuple

from lowerkit.plugin import Size


class Window(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def output_size(self, size: Size) -> Size:
        return (size + self.before + self.after - self.span) // self.stride + 1

    def input_size(self, size: Size) -> Size:
        """The output size of the transposed convolution."""
        return (size - 1) * self.stride + self.span - self.before - self.after

    def rounding_up(self) -> "Window":
        """PyTorch's `ceil_mode`, for every input size: a last partial window counts if it starts before the padding."""
        return self._replace(after=min(self.after + self.stride - 1, self.span - 1))

    def spacing(self, width: "Window") -> dict[str, Any]:
        """The fields that convolutions and pools have in common, with this window as the height."""
        return {
            "padding_top": self.before,
            "padding_bottom": self.after,
            "padding_left": width.before,
            "padding_right": width.after,
            "dilation_height": self.dilation,
            "dilation_width": width.dilation,
        }
