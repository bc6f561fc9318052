"""Rounds weights to the nearest (RTN), and keeps each as it was rounded, however many layers or copies use it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit.ir import OpId, lazy
from lowerkit.ir.quantized import TINY, QuantizedWeight, int8_scales, round_to_int8, round_to_steps, spread
from lowerkit.ir.weights import memory, move_to_disk
from lowerkit.quantize.layers.precisions import find_kept_integers, read_weight
from lowerkit.settings import INT4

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
        return lazy.map_blocks(lambda block: self._choose_scales_of_block(block, importance), rows)

    def _choose_scales_of_block(self, rows: Tensor, importance: Tensor | None) -> Tensor:
        groups = rows.unflatten(1, (-1, self.group_size))
        covering = torch.maximum(groups.amax(2, keepdim=True) / 7, groups.amin(2, keepdim=True) / -8).clamp(min=TINY)
        best_scales, least_error = covering, torch.full_like(covering, torch.inf)
        for share in _CLIPPINGS:
            scales = self._round_scales(covering * share)
            errors = (groups / scales).round_().clamp_(*LIMITS[4]).mul_(scales).sub_(groups).square_()
            if importance is not None:
                errors.mul_(importance.view(-1, self.group_size))
            error = errors.sum(2, keepdim=True)
            best_scales = torch.where(error < least_error, scales, best_scales)
            least_error = torch.minimum(error, least_error)
        return best_scales.squeeze(2)

    def adopt(self, given: QuantizedWeight) -> QuantizedWeight:
        """Return a weight with the integers that the user's has, and with the nearest scales that kernels take."""
        if (is_negative := given.scales < 0).any():
            # The bitwise inverse of x is -1 - x, which stays in the range. Its -1 cancels with that of the zero point.
            zeros = torch.zeros_like(given.scales, dtype=torch.int8) if given.zero_points is None else given.zero_points
            integers = torch.where(spread(is_negative, given.integers.shape), ~given.integers, given.integers)
            given = replace(given, integers=move_to_disk(integers), zero_points=torch.where(is_negative, ~zeros, zeros))
        return replace(given, scales=self._round_scales(given.scales.abs().clamp(min=TINY)))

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
    return QuantizedWeight(round_to_steps(data, scales, *LIMITS[4]), 4, scales)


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
            if precision == INT4 and (given := find_kept_integers(layer)):
                self.put(layer, self.int4.adopt(given))
            else:
                self.put(layer, keep_on_disk(round_to_nearest(data, channel_dim, count_bits(precision), self.int4)))
        if self._rounded[key].scales.min() < least_scale:
            key = (key, least_scale)
            if key not in self._rounded:
                self._rounded[key] = round_to_int8(data, int8_scales(data, channel_dim, least_scale))
        return self._rounded[key]


def keep_on_disk(weight: QuantizedWeight) -> QuantizedWeight:
    """Return the same weight, which needs no memory of its own if it is large."""
    return replace(weight, integers=move_to_disk(weight.integers), scales=move_to_disk(weight.scales))


def count_bits(precision: str) -> int:
    """Return the bits of a weight in one of the integer modes."""
    return 4 if precision == INT4 else 8


def weight_key(layer: Node) -> Hashable:
    """Return a key that is the same for the layers which use one weight in the same way."""
    data, channel_dim = read_weight(layer)
    return memory(data), data.shape, data.stride(), channel_dim
