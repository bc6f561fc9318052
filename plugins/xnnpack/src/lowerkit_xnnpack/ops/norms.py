"""Normalization. The variance is always taken of centred values, since E[x²] - E[x]² cancels."""

from collections.abc import Sequence

import torch

from lowerkit.plugin import INHERITED, Size, require
from lowerkit_xnnpack.arithmetic import in_float32, rsqrt
from lowerkit_xnnpack.contraction import as_lanes, may_be_few_rows, mean, mean_square
from lowerkit_xnnpack.graph import XnnValue
from lowerkit_xnnpack.movement import reshape
from lowerkit_xnnpack.ops.table import aten, rule

Outputs = tuple[XnnValue, None, None]  # The statistics are needed only for training.
_LONG_RUN = 128


@rule(aten._native_batch_norm_legit_no_training.default, layout=INHERITED)
@in_float32
def batch_norm(
    x: XnnValue,
    weight: XnnValue | None,
    bias: XnnValue | None,
    average: XnnValue,
    variance: XnnValue,
    _momentum: float,
    eps: float,
) -> Outputs:
    """This is a multiply and an add, which `fuse` folds into a convolution before them if it can."""
    scale = rsqrt(variance + eps) * (weight or 1)
    return x * _per_channel(scale, x) + _per_channel((bias or 0) - average * scale, x), None, None


@rule(aten._native_batch_norm_legit.no_stats, layout=INHERITED)
@in_float32
def batch_norm_by_the_batch(
    x: XnnValue, weight: XnnValue | None, bias: XnnValue | None, training: bool, _momentum: float, eps: float
) -> Outputs:
    require(training, "it has neither running statistics nor leave to use the batch's")
    scale, shift = (part and _per_channel(part, x) for part in (weight, bias))
    return _standardize(x, [0, *range(2, x.rank)], eps, scale, shift), None, None


@rule(aten.native_layer_norm.default, layout=INHERITED)
@in_float32
def layer_norm(x: XnnValue, shape: list[int], weight: XnnValue | None, bias: XnnValue | None, eps: float) -> Outputs:
    return _standardize(x, range(x.rank - len(shape), x.rank), eps, weight, bias), None, None


@rule(aten.rms_norm.default, layout=INHERITED, preserve=True)
@in_float32
def rms_norm(x: XnnValue, shape: list[int], weight: XnnValue | None, eps: float | None) -> XnnValue:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return x * rsqrt(mean_square(x, range(x.rank - len(shape), x.rank)) + eps) * (weight or 1)


@rule(aten.native_group_norm.default, layout=INHERITED, symbolic=["N", "HxW"])
@in_float32
def group_norm(
    x: XnnValue,
    weight: XnnValue | None,
    bias: XnnValue | None,
    _n: Size,
    channels: int,
    _area: Size,
    groups: int,
    eps: float,
) -> Outputs:
    """Average each channel over its positions, which is fast in any order, and then the few channels of a group."""

    def group_mean(per_channel: XnnValue) -> XnnValue:
        grouped = reshape(per_channel, (x.shape[0], groups, channels // groups))
        spread = mean(grouped, [2]) * x.graph.full((channels // groups,), 1, x.dtype)
        return reshape(spread, per_channel.shape)

    def repeat_for_row(vector: XnnValue) -> XnnValue:
        """Repeat a vector of channels for a whole row of the image, where that makes an op with it faster.

        XNNPACK calls its kernel for each run that both operands have, and a few channels make a short one.
        """
        if (
            x.rank < 4
            or x.order[-1] != 1
            or channels >= _LONG_RUN
            or not isinstance(width := x.shape[x.order[-2]], int)
        ):
            return vector
        return vector * x.graph.full([width if dim == x.order[-2] else 1 for dim in range(x.rank)], 1, x.dtype)

    positions = range(2, x.rank)
    centred = x - repeat_for_row(group_mean(mean(x, positions)))
    scale = rsqrt(group_mean(mean_square(centred, positions)) + eps) * (_per_channel(weight, x) if weight else 1)
    scaled = centred * repeat_for_row(scale)
    with x.graph.marking_for_float16(True):
        return scaled + (repeat_for_row(_per_channel(bias, x)) if bias else 0), None, None


def _standardize(
    x: XnnValue, dims: Sequence[int], eps: float, weight: XnnValue | None, bias: XnnValue | None
) -> XnnValue:
    # Each mean would otherwise copy its operand into lanes, since another node reads that too.
    lanes = None if may_be_few_rows(x) else as_lanes(x, dims)
    values, dims = (lanes, (2, 3)) if lanes else (x, dims)
    centred = values - mean(values, dims)
    standard = centred * rsqrt(mean_square(centred, dims) + eps)
    return (x.graph.reinterpret(standard, x.shape, x.order) if lanes else standard) * (weight or 1) + (bias or 0)


def _per_channel(vector: XnnValue, x: XnnValue) -> XnnValue:
    return reshape(vector, (*vector.shape, *[1] * (x.rank - 2)))
