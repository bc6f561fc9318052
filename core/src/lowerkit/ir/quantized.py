"""The three forms that quantization takes in a graph, whoever quantized it.

- A static activation is PT2E's pair of QUANTIZE and DEQUANTIZE around a tensor of int8 or int16.
- A dynamic activation is ROUND_ROWS, from float to float.
- A weight is a float constant that also carries the `QuantizedWeight` that it stands for.

So a quantized graph is still a float graph that means what it says. Running a part of it in
integers is a backend's optimization, and a part that no backend fuses is slower but not wrong.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowerkit.ir import lazy
from lowerkit.upstream import pytorch

# This op makes integers of floats, with a scale and a zero point that calibration has fixed.
QUANTIZE = pytorch.QUANTIZE
# This op makes floats of such a tensor again.
DEQUANTIZE = pytorch.DEQUANTIZE
# No scale is smaller, so that dividing by one is safe.
TINY = 1e-20


@dataclass(frozen=True)
class QParams:
    """The scale and the zero point of a tensor of integers, which stands for the floats `(x - zero_point) * scale`.

    The integers are int8, or int16 in the mode "w8a16".
    """

    scale: float
    zero_point: int
    dtype: torch.dtype = torch.int8

    @classmethod
    def covering(cls, low: float, high: float, dtype: torch.dtype = torch.int8) -> "QParams":
        """Return qparams for this range, in which zero is exact, as padding needs. An empty range becomes one of 1."""
        low, high, limits = min(low, 0), max(high, 0), torch.iinfo(dtype)
        scale = _in_float32((high - low if high - low > 1e-20 else 1) / (limits.max - limits.min))
        return cls(scale, round(limits.min - low / scale), dtype)

    @classmethod
    def symmetric(cls, low: float, high: float, dtype: torch.dtype = torch.int8) -> "QParams":
        """Return qparams for this range whose zero point is 0."""
        largest = max(-low, high)
        return cls(_in_float32((largest if largest > 1e-20 else 1) / torch.iinfo(dtype).max), 0, dtype)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer."""
        return torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max

    @property
    def range(self) -> tuple[float, float]:
        least, greatest = self.limits
        return (least - self.zero_point) * self.scale, (greatest - self.zero_point) * self.scale

    def integers(self, data: Tensor) -> Tensor:
        return ((data / self.scale).round() + self.zero_point).clamp(*self.limits).to(self.dtype)

    def rounded(self, data: Tensor) -> Tensor:
        return (self.integers(data).float() - self.zero_point) * self.scale

    @property
    def arguments(self) -> tuple[float, int, int, int, torch.dtype]:
        """The arguments that QUANTIZE and DEQUANTIZE take after the tensor."""
        return self.scale, self.zero_point, *self.limits, self.dtype


def _in_float32(number: float) -> float:
    return float(torch.tensor(number, dtype=torch.float32))


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight as integers, which stands for the floats `(integers - zero_points) * scales`.

    Attributes:
        integers: An int8 tensor with the weight's shape, however few bits its values need.
        bits: What the weight is quantized to, 8 or 4. With 4, the integers and the zero points lie in -8..7.
        scales: A float32 tensor with the weight's rank. Each element stands for an equal block of the weight.
        zero_points: An int8 tensor with the shape of `scales`, or None if all of them are 0.
    """

    integers: Tensor
    bits: int
    scales: Tensor
    zero_points: Tensor | None = None

    def dequantize(self) -> Tensor:
        """Return the floats that the weight stands for. Those of a large weight are computed whenever they are read."""
        if lazy.is_transposed(self.integers):
            return self.transpose().dequantize().t()
        if not self.integers.is_contiguous():  # Its layout may matter, as that of a channels-last filter does.
            return self._dequantize_rows(slice(None))
        return lazy.make_lazy(self.integers.shape, torch.float32, self._dequantize_rows)

    def as_parameter(self) -> Tensor:
        """Return the floats of a matrix for a model to hold. Export then finds the integers by `find_integers`."""
        return lazy.make_lazy(self.integers.shape, torch.float32, self._dequantize_rows, quantized=self)

    def _dequantize_rows(self, rows: lazy.Rows) -> Tensor:
        if not self.integers.dim():
            return (self.integers.float() - (0 if self.zero_points is None else self.zero_points)) * self.scales
        steps = lazy.read_rows(self.integers, rows).float()
        # Each dim but the first becomes two, of which the second runs over the elements that share a scale.
        blocks = steps
        for dim in reversed(range(1, steps.dim())):
            blocks = blocks.unflatten(dim, (self.scales.shape[dim], -1))
        shape = [len(steps), *(size for count in self.scales.shape[1:] for size in (count, 1))]

        if self.zero_points is not None:
            blocks.sub_(_pick_rows(self.zero_points, len(self.integers), rows).reshape(shape))
        blocks.mul_(_pick_rows(self.scales, len(self.integers), rows).reshape(shape))
        return steps

    def pack_nibbles(self) -> Tensor:
        """Return a 4-bit matrix as uint8. A byte has two neighbours in a row, each plus 8, and the first is low."""

        def pack_rows(rows: lazy.Rows) -> Tensor:
            nibbles = (lazy.read_rows(self.integers, rows) + 8).view(torch.uint8)
            return nibbles[:, ::2] | nibbles[:, 1::2] << 4

        outputs, inputs = self.integers.shape
        return lazy.make_lazy((outputs, inputs // 2), torch.uint8, pack_rows)

    def transpose(self) -> "QuantizedWeight":
        """Return the transpose of a matrix."""
        zero_points = None if self.zero_points is None else self.zero_points.t()
        return QuantizedWeight(self.integers.t(), self.bits, self.scales.t(), zero_points)

    def rearrange(self, view: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Return the weight as `view` leaves it, which may transpose, reshape or slice a tensor of any dtype."""
        shape = self.integers.shape
        blocks = torch.arange(self.scales.numel(), dtype=torch.int32).view(self.scales.shape)
        blocks = _collapse_blocks(view(spread(blocks, shape).expand(shape)))
        zero_points = None if self.zero_points is None else self.zero_points.flatten()[blocks]
        return QuantizedWeight(view(self.integers), self.bits, self.scales.flatten()[blocks], zero_points)


def find_integers(data: Tensor) -> QuantizedWeight | None:
    """Return the weight whose `as_parameter` has made this tensor, if there is one."""
    return data.source.quantized if isinstance(data, lazy.LazyTensor) and lazy.is_whole(data) else None


def _pick_rows(qparams: Tensor, row_count: int, rows: lazy.Rows) -> Tensor:
    """Return the scales, or the zero points, for each of some rows of a weight that has `row_count` rows."""
    if len(qparams) == row_count:
        return qparams[rows]
    return qparams[torch.arange(row_count)[rows] // (row_count // len(qparams))]


def _collapse_blocks(values: Tensor) -> Tensor:
    """Return one element for each of the largest equal blocks in which `values` is constant. This undoes `spread`."""
    for dim in sorted(range(values.dim()), key=values.stride):  # A broadcast dim comes first, as it costs nothing.
        size = values.shape[dim]
        borders = []
        if size > 1 and values.stride(dim):
            differs = values.narrow(dim, 1, size - 1) != values.narrow(dim, 0, size - 1)
            borders = (differs.movedim(dim, 0).reshape(size - 1, -1).any(1).nonzero().flatten() + 1).tolist()
        values = values.unflatten(dim, (-1, math.gcd(size, *borders))).select(dim + 1, 0)
    return values.contiguous()


def round_to_int8(data: Tensor, scales: Tensor) -> QuantizedWeight:
    """Return the weight rounded to 8 bits with these scales. It leaves out -128, so that the range is symmetric."""
    return QuantizedWeight(round_to_steps(data, scales, -127, 127), 8, scales)


def round_to_steps(data: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    """Return the nearest integers in this range, in int8. A large weight is read a block at a time."""
    if lazy.is_transposed(data):
        return round_to_steps(data.t(), scales.t(), low, high).t()
    integers = torch.empty(data.shape, dtype=torch.int8)
    for rows in lazy.list_blocks(data):
        block = lazy.read_rows(data, rows)
        integers[rows] = (block / spread(_pick_rows(scales, len(data), rows), block.shape)).round_().clamp_(low, high)
    return integers


def row_qparams(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero point that cover each vector along the last dim."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    return scale, (-128 - low / scale).round()


def round_rows(x: Tensor) -> Tensor:
    """Round each vector along the last dim to 256 steps over its own range."""
    scale, zero = row_qparams(x)
    return (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale


torch.library.custom_op("lowerkit::round_rows", round_rows, mutates_args=()).register_fake(
    lambda x: x.new_empty(x.shape)
)
# This op stands for dynamic quantization. It rounds each row of floats to 256 steps over its own range.
ROUND_ROWS = torch.ops.lowerkit.round_rows.default


def spread(scales: Tensor, shape: torch.Size) -> Tensor:
    """Return the scales, or the zero points, of a weight's blocks in a form that broadcasts to `shape`."""
    for dim, (count, size) in enumerate(zip(scales.shape, shape, strict=True)):
        if 1 < count < size:
            scales = scales.repeat_interleave(size // count, dim)
    return scales


def int8_scales(data: Tensor, channels: int, at_least: Tensor | float = TINY) -> Tensor:
    """Return the scales with which int8 covers a weight, one for each index of the dim `channels`."""
    by_channel = lazy.map_blocks(lambda block: block.reshape(len(block), -1).abs().amax(1), data.movedim(channels, 0))
    largest = by_channel.view([-1 if dim == channels else 1 for dim in range(data.dim())])
    # A pruned channel takes the others' scale, which keeps its multiplier within what kernels allow.
    largest = largest.where(largest > 0, largest.max() if largest.any() else 1)
    return (largest / 127).clamp(min=torch.as_tensor(at_least).clamp(min=TINY))
