"""Finds the size against which each element of an output is judged.

An output's largest value is the wrong measure for much of it, if it holds a mask's fill value, or boxes beside scores.
"""

import math
from collections.abc import Iterator

import torch

# A slice sets its own scale only if it is this many times smaller than the rest, so chance alone seldom does it.
_SLICE_HEADROOM = 4
# The largest of fewer values than this says little about a slice.
SMALLEST_SLICE = 8
# For normally distributed values, this many times their first decile is eight standard deviations.
_DECILE_HEADROOM = 64
# Kernels approximate functions to within a share of 1, so no scale is below this share of 1, or of the largest value.
_FINEST = 1e-3
_SAMPLES = 1 << 14


def find_scales(values: torch.Tensor) -> torch.Tensor:
    """Return for each finite value the largest that is in its region. In an ordinary tensor that is all of it.

    A region is a slice along any axis, or all the values that are far smaller than some others, wherever they lie.
    """
    sizes = values.abs()
    largest = float(sizes.max())
    # A fill value counts once, however much of the tensor it covers.
    distinct = sample(sizes).unique()
    ordinary = _DECILE_HEADROOM * quantile(distinct[distinct > 0], 0.1) or largest
    scales = sizes.clamp(min=min(ordinary, largest))
    for others in list_slicings(sizes.shape, SMALLEST_SLICE):
        scales = torch.minimum(scales, _SLICE_HEADROOM * sizes.amax(others, keepdim=True))
    return scales.clamp(min=max(_FINEST * min(largest, 1), torch.finfo(torch.float32).tiny))


def coarsen(scales: torch.Tensor) -> torch.Tensor:
    """Return the scales by which an error is stated and capped, in which a nearly silent channel is no region."""
    return scales.clamp(min=min(float(scales.max()), 1))


def list_slicings(shape: torch.Size, fewest: int) -> Iterator[list[int]]:
    """For each axis whose slices have at least `fewest` elements, yield the axes that such a slice spans."""
    for axis, length in enumerate(shape):
        if len(shape) > 1 and length > 1 and math.prod(shape) // length >= fewest:
            yield [other for other in range(len(shape)) if other != axis]


def sample(values: torch.Tensor) -> torch.Tensor:
    """Return enough of the values for a quantile, flat. A fixed step could miss a whole column, so they are drawn."""
    flat = values.flatten()
    if len(flat) <= _SAMPLES:
        return flat
    return flat[torch.randint(len(flat), (_SAMPLES,), generator=torch.Generator().manual_seed(0))]


def quantile(flat: torch.Tensor, share: float) -> float:
    """Return the value below which this share of the values lies, or 0 if there are none."""
    return float(flat.kthvalue(max(math.ceil(share * len(flat)), 1)).values) if len(flat) else 0.0
