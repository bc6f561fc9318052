"""Rounds a weight to the nearest (RTN), in 8 bits with a scale for each output or in 4 with one for each group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowerkit.ir.quantized import TINY, QuantizedWeight, int8_scales, round_to_int8, spread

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
