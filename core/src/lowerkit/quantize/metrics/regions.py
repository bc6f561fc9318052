"""Finds the regions of an output whose values are far smaller than its others, and yet matter.

Beside a mask's fill value, or beside boxes in pixels, logits and scores add nothing to an output's energy, so they
could be all noise at a high SQNR. But most outputs have some small values that do not matter: a silent channel, an
unlikely class, or a logit that happens to lie near 0. So a region is taken apart only on good evidence:

1. The magnitudes have a gap. They are those of the slices along one dim, or of the single elements.
2. What lies below the gap is far smaller than what lies above it.
3. It looks like a quantity of its own. It has everyday values beside large ones, or it is the first or the last
   half of the dim or more, as a `cat` leaves it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerkit.quantize.calibration.ranges import LEAST_MASK_FILL

# A gap is a factor of at least this between two magnitudes, with no other in between.
_GAP = 6
_BINS_PER_OCTAVE = 4
# This is the ratio of root mean squares from which int8 leaves the smaller values only a few steps.
_FAR_APART = 25
# If the large values are less than this share they may be outliers, as transformers have.
_OUTLIERS_SHARE = 0.1
# The small values must then be smaller by this ratio.
_FAR_APART_FROM_OUTLIERS = 100
# Everyday values, such as scores, have at least this root mean square.
_EVERYDAY = 0.01
# Large values, such as coordinates in pixels, have at least this one.
_LARGE = 10
# A channel that a ReLU nearly silences has less than this share of values that are not 0.
_LIVELY_SHARE = 0.25
# Fewer values than this may lie below a gap by chance.
_ENOUGH_VALUES = 4
# A slice of fewer values than this has no steady magnitude, so neighbouring slices are also taken together.
_STEADY_VALUES = 8


def find_small_regions(values: Tensor) -> Iterator[Tensor]:
    """Yield a bool tensor with the shape of `values`, which must be finite, for each region that is judged apart."""
    magnitudes = values.abs()
    # Probabilities and sound lie in -1..1. Their small values are meant to count for little.
    if not values.numel() or magnitudes.max() <= 1:
        return
    unmasked = _find_unmasked(magnitudes)
    if not unmasked.all():
        yield unmasked
        values = values.where(unmasked, 0)
        magnitudes = values.abs()
    if values.max() <= 0 or magnitudes.max() <= 1:  # The same goes for the logs of probabilities.
        return
    energies = magnitudes.double().square_()
    for scales in _list_scales(energies, unmasked):
        for border in _find_gaps(scales):
            below = scales < border
            if _stands_apart(below, energies):
                yield below & unmasked


def _find_unmasked(magnitudes: Tensor) -> Tensor:
    """Return which elements hold no mask's fill value."""
    if magnitudes.max() >= LEAST_MASK_FILL:
        for border in _find_gaps(magnitudes):
            is_fill = magnitudes >= border
            if magnitudes[is_fill].min() >= LEAST_MASK_FILL:
                return ~is_fill
    return torch.ones_like(magnitudes, dtype=torch.bool)


def _list_scales(energies: Tensor, counts: Tensor) -> Iterator[Tensor]:
    """Yield the root mean squares of the parts, for each way to cut the tensor. `counts` leaves out the masked."""
    dims = [dim for dim, size in enumerate(energies.shape) if size > 1]
    if len(dims) > 1 and energies.max() >= _LARGE**2:
        yield energies.sqrt()
    for dim in dims:
        size = energies.shape[dim]
        shape = [size if other == dim else 1 for other in range(energies.dim())]
        sums, numbers = energies.sum_to_size(shape), counts.sum_to_size(shape)
        yield (sums / numbers.clamp(min=1)).sqrt()
        if energies.numel() // size < _STEADY_VALUES and size >= 4 * _STEADY_VALUES:
            yield (_sum_neighbours(sums) / _sum_neighbours(numbers).clamp(min=1)).sqrt()


def _sum_neighbours(along_one_dim: Tensor) -> Tensor:
    """Give each element the sum of its block of `_STEADY_VALUES` neighbours."""
    size = along_one_dim.numel()
    blocks = F.pad(along_one_dim.flatten(), (0, -size % _STEADY_VALUES)).view(-1, _STEADY_VALUES)
    return blocks.sum(1).repeat_interleave(_STEADY_VALUES)[:size].view(along_one_dim.shape)


def _find_gaps(scales: Tensor) -> list[float]:
    """Return a number inside each gap between the scales that are not 0, lowest first. This needs no sorting."""
    bins = scales[scales > 0].log2().mul_(_BINS_PER_OCTAVE).floor_().long()
    if not bins.numel():
        return []
    lowest = int(bins.min())
    occupied = (bins.sub_(lowest).bincount().nonzero().flatten() + lowest).tolist()
    width = math.log2(_GAP) * _BINS_PER_OCTAVE
    return [2 ** ((low + high + 1) / 2 / _BINS_PER_OCTAVE) for low, high in pairwise(occupied) if high - low > width]


def _stands_apart(below: Tensor, energies: Tensor) -> bool:
    """Return whether the parts that lie below a gap meet the second and the third of the module's conditions."""
    is_small = below.expand(energies.shape)
    small, large = energies[is_small], energies[~is_small]
    live_small, live_large = int(small.count_nonzero()), int(large.count_nonzero())
    small_scale, large_scale = math.sqrt(small.sum() / live_small), math.sqrt(large.sum() / live_large)
    are_outliers = live_large < _OUTLIERS_SHARE * (live_small + live_large)
    if large_scale < small_scale * (_FAR_APART_FROM_OUTLIERS if are_outliers else _FAR_APART):
        return False

    # A part that is all zeros, being dead or masked, is on neither side.
    sides = below[energies.sum_to_size(below.shape) > 0]
    is_one_run = int(sides.diff().count_nonzero()) == 1
    if live_small < _ENOUGH_VALUES and not (is_one_run and large.min().sqrt() >= _LARGE):
        return False
    live_share = live_small / (int(sides.sum()) * energies.numel() // below.numel())
    if small_scale >= _EVERYDAY and large_scale >= _LARGE and live_share >= _LIVELY_SHARE:
        return True
    return is_one_run and 2 * int(sides.sum()) >= sides.numel()
