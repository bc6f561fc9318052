"""Rounds a float matrix to 4 or 8 bits: each weight by itself, or so that the errors of a row make up for each other.

torchao has GPTQ too, but for the weights of modules, in its own formats. XNNPACK's kernel needs positive bfloat16
scales and no zero points.
"""

import torch
from torch import Tensor

from lowerkit.ir.quantized import TINY, QuantizedWeight, int8_scales, round_to_int8, spread

# With only 16 steps, clipping a group's largest weights can lose less than covering them. These shares of the
# scale that covers them all are tried.
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85)
_LIMITS = {4: (-8, 7), 8: (-127, 127)}
# The inputs are rounded one by one in blocks of so many, and a block's errors then go to all later inputs at once.
_BLOCK = 64
# This share of the mean is added to the diagonal of the moments, so that an input which was always 0 counts too.
_DAMPING = 0.01
# From few rows, inputs seem more alike than they are. So the diagonal also grows by this times inputs per row.
_SHRINKAGE = 0.5


def round_to_nearest(data: Tensor, channel_dim: int, bits: int, group_size: int) -> QuantizedWeight:
    """Return a weight with each value at its nearest step. In 4 bits it must be a matrix."""
    if bits == 4:
        return round_to_int4(data, channel_dim, group_size)
    return round_to_int8(data, int8_scales(data, channel_dim))


def round_to_int4(data: Tensor, channel_dim: int, group_size: int) -> QuantizedWeight:
    """Return a matrix in 4 bits, with a scale for each group of inputs. Its outputs run along `channel_dim`."""
    scales = _choose_group_scales(data, group_size) if channel_dim == 0 else _choose_group_scales(data.T, group_size).T
    integers = (data / spread(scales, data.shape)).round_().clamp_(*_LIMITS[4])
    return QuantizedWeight(integers.to(torch.int8), 4, scales)


class Compensator:
    """Rounds the matrices that multiply one activation, with error compensation (GPTQ).

    A layer's inputs are correlated. So what rounding one weight adds to the result can mostly be taken back by moving
    the weights of that row which are yet to be rounded. The largest inputs go first, since most are left to help them.
    """

    def __init__(self, moments: Tensor, rows: int) -> None:
        """`moments` is the sum of `x.T @ x` over so many rows of the activation.

        Raises:
            RuntimeError: If the moments are all 0, or not finite.
        """
        moments = moments / moments.diagonal().mean()
        moments.diagonal().mul_(1 + _SHRINKAGE * len(moments) / rows).add_(_DAMPING)
        self._importance = moments.diagonal().clone()
        self._order = self._importance.argsort(descending=True, stable=True)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments[self._order][:, self._order]))
        factor = torch.linalg.cholesky(inverse, upper=True)
        # Row i says how far each later weight must move back, for each unit by which rounding has lowered weight i.
        self._shares = factor.div_(factor.diagonal().clone().unsqueeze(1))

    def round(self, data: Tensor, channel_dim: int, bits: int, group_size: int) -> QuantizedWeight:
        """Return a matrix whose outputs run along `channel_dim`, in the same form as `round_to_nearest` does."""
        rows = data if channel_dim == 0 else data.T
        scales = _choose_group_scales(rows, group_size, self._importance) if bits == 4 else int8_scales(rows, 0)
        groups = (self._order // (rows.shape[1] // scales.shape[1])).tolist()
        # From here on the weights of an input, and the scales of a group, lie side by side.
        weights, steps = rows.T[self._order], scales.T.contiguous()
        integers = torch.empty(weights.shape, dtype=torch.int8)
        for start in range(0, len(weights), _BLOCK):
            end = min(start + _BLOCK, len(weights))
            for place in range(start, end):
                step = steps[groups[place]]
                integers[place] = nearest = (weights[place] / step).round_().clamp_(*_LIMITS[bits])
                error = weights[place].addcmul_(nearest, step, value=-1)  # It takes the place of the weight.
                weights[place + 1 : end].addr_(self._shares[place, place + 1 : end], error, alpha=-1)
            weights[end:].addmm_(self._shares[start:end, end:].T, weights[start:end], alpha=-1)
        integers = integers[self._order.argsort()]
        if channel_dim == 0:
            return QuantizedWeight(integers.T.contiguous(), bits, scales)
        return QuantizedWeight(integers, bits, scales.T)


def _choose_group_scales(rows: Tensor, group_size: int, importance: Tensor | None = None) -> Tensor:
    """Return, for each group in each row, the scale of the clipping that leaves the least squared error.

    `importance` has a factor for the error at each input.
    """
    groups = rows.unflatten(1, (-1, group_size))
    covering = torch.maximum(groups.amax(2, keepdim=True) / 7, groups.amin(2, keepdim=True) / -8).clamp(min=TINY)
    best_scales, least_error = covering, torch.full_like(covering, torch.inf)
    for share in _CLIPPINGS:
        scales = (covering * share).bfloat16().float()  # Kernels hold the scales in bfloat16.
        errors = (groups / scales).round_().clamp_(*_LIMITS[4]).mul_(scales).sub_(groups).square_()
        error = (errors if importance is None else errors.mul_(importance.view(-1, group_size))).sum(2, keepdim=True)
        del errors  # It is as large as the weight, and would live on beside the next one.
        best_scales = torch.where(error < least_error, scales, best_scales)
        least_error = torch.minimum(error, least_error)
    return best_scales.squeeze(2)
