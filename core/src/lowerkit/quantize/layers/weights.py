"""Rounds weights to the nearest (RTN), and keeps each as it was rounded, however many layers or copies use it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.quantized import TINY, QuantizedWeight, int8_scales, round_to_int8, spread
from lowerkit.ir.weights import list_weights, memory
from lowerkit.quantize.layers.precisions import Precisions, read_weight
from lowerkit.settings import INT4, INTEGER_MODES

LIMITS = {4: (-8, 7), 8: (-127, 127)}
# With only 16 steps, clipping a group's largest weights can lose less than covering them. These shares of the
# scale that covers them all are tried.
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85)


@dataclass(frozen=True)
class Int4Format:
    """How a matrix is held in 4 bits. It has no zero points."""

    # This is the number of inputs that share a scale.
    group_size: int
    # Each scale is a positive number that all of these dtypes hold exactly.
    scale_dtypes: Sequence[torch.dtype] = ()

    def count_bytes(self, elements: int) -> int:
        scale_bytes = min((dtype.itemsize for dtype in self.scale_dtypes), default=torch.float32.itemsize)
        return elements // 2 + scale_bytes * elements // self.group_size

    def choose_scales(self, rows: Tensor, importance: Tensor | None = None) -> Tensor:
        """Return, for each group in each row, the scale of the clipping that leaves the least squared error.

        `importance` has a factor for the error at each input.
        """
        groups = rows.unflatten(1, (-1, self.group_size))
        covering = torch.maximum(groups.amax(2, keepdim=True) / 7, groups.amin(2, keepdim=True) / -8).clamp(min=TINY)
        best_scales, least_error = covering, torch.full_like(covering, torch.inf)
        for share in _CLIPPINGS:
            scales = self._round_scales(covering * share)
            errors = (groups / scales).round_().clamp_(*LIMITS[4]).mul_(scales).sub_(groups).square_()
            if importance is not None:
                errors.mul_(importance.view(-1, self.group_size))
            error = errors.sum(2, keepdim=True)
            del errors  # It is as large as the weight, and would live on beside the next one.
            best_scales = torch.where(error < least_error, scales, best_scales)
            least_error = torch.minimum(error, least_error)
        return best_scales.squeeze(2)

    def _round_scales(self, scales: Tensor) -> Tensor:
        for dtype in self.scale_dtypes:
            smallest_subnormal = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
            scales = scales.clamp(min=2 * smallest_subnormal).to(dtype).float()
        return scales


def round_to_nearest(data: Tensor, channel_dim: int, bits: int, int4: Int4Format) -> QuantizedWeight:
    """Return a weight whose outputs run along `channel_dim`. In 4 bits it must be a matrix."""
    if bits == 8:
        return round_to_int8(data, int8_scales(data, channel_dim))
    scales = int4.choose_scales(data) if channel_dim == 0 else int4.choose_scales(data.T).T
    integers = (data / spread(scales, data.shape)).round_().clamp_(*LIMITS[4])
    return QuantizedWeight(integers.to(torch.int8), 4, scales)


@dataclass
class RoundedWeights:
    """The integers of each weight. One for which none were put here is rounded to the nearest when it is needed."""

    int4: Int4Format
    # For a layer in 8 bits, this is the mean by which its rounded weight falls short in each channel of its result.
    bias_corrections: dict[OpId, Tensor] = field(default_factory=dict)
    _rounded: dict[Hashable, QuantizedWeight] = field(default_factory=dict)

    def put(self, layer: Node, rounded: QuantizedWeight) -> None:
        self._rounded[weight_key(layer), rounded.bits] = rounded

    def get(self, layer: Node, precision: str, least_scale: float = 0.0) -> QuantizedWeight:
        """Return the layer's weight in this precision, with no scale below `least_scale`."""
        data, channel_dim = read_weight(layer)
        key: Hashable = (weight_key(layer), count_bits(precision))
        if key not in self._rounded:
            self._rounded[key] = round_to_nearest(data, channel_dim, count_bits(precision), self.int4)
        if self._rounded[key].scales.min() < least_scale:
            key = (key, least_scale)
            if key not in self._rounded:
                self._rounded[key] = round_to_int8(data, int8_scales(data, channel_dim, least_scale))
        return self._rounded[key]


def find_spare_weights(smoothed: MethodGraph, original: MethodGraph, precisions: Precisions) -> set[Hashable]:
    """Return the memory of each scaled copy that smoothing has made of a weight, if it is rounded in only one way."""
    bits: dict[Hashable, set[int | None]] = defaultdict(set)
    for op in smoothed.ops():
        is_rounded = precisions.get(ir.identity(op)) in INTEGER_MODES
        for data in list_weights(op):
            bits[memory(data)].add(count_bits(precisions[ir.identity(op)]) if is_rounded else None)
    older = {memory(data) for op in original.ops() for data in list_weights(op)}
    return {key for key, of_readers in bits.items() if key not in older and of_readers in ({4}, {8})}


def count_bits(precision: str) -> int:
    """Return the bits of a weight in one of the integer modes."""
    return 4 if precision == INT4 else 8


def weight_key(layer: Node) -> Hashable:
    """Return a key that is the same for the layers which use one weight in the same way."""
    data, channel_dim = read_weight(layer)
    return memory(data), data.shape, data.stride(), channel_dim
