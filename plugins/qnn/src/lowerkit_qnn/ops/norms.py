"""Normalization."""

import math
from collections.abc import Sequence

import torch

from lowerkit.plugin import CHANNELS_LAST, INHERITED, ROWS, Size, batch_norm_factors, channels_last, product, require
from lowerkit_qnn.graph import QnnValue, per_channel, require_float
from lowerkit_qnn.ops.table import aten, rule

Outputs = tuple[QnnValue, None, None]  # The statistics are needed only for training.


@rule(aten._native_batch_norm_legit_no_training.default, layout=INHERITED)
def batch_norm(
    x: QnnValue,
    weight: QnnValue | None,
    bias: QnnValue | None,
    average: QnnValue,
    variance: QnnValue,
    _momentum: float,
    eps: float,
) -> Outputs:
    """The mean is subtracted first, and not as part of an offset, which would cancel against a large product."""
    scale, _ = batch_norm_factors(weight, bias, average, variance, eps)
    centred = x - per_channel(average.to(x.dtype), x.rank)
    return _scale_channels(centred, x.graph.constant(scale), bias), None, None


@rule(aten.native_layer_norm.default, layout=ROWS)
def layer_norm(x: QnnValue, shape: list[int], weight: QnnValue | None, bias: QnnValue | None, eps: float) -> Outputs:
    if len(shape) == 1 and weight and bias and weight.data is not None and bias.data is not None:
        return _normalize_rows("LayerNorm", x, shape, eps, weight, bias), None, None
    return _normalize_rows("LayerNorm", x, shape, eps) * (weight or 1) + (bias or 0), None, None


@rule(aten.rms_norm.default, layout=ROWS, preserve=True)
def rms_norm(x: QnnValue, shape: list[int], weight: QnnValue | None, eps: float | None) -> QnnValue:
    return _normalize_rows("RmsNorm", x, shape, torch.finfo(x.dtype).eps if eps is None else eps) * (weight or 1)


@rule(aten.native_group_norm.default, layout=CHANNELS_LAST)
def group_norm(
    x: QnnValue,
    weight: QnnValue | None,
    bias: QnnValue | None,
    batch: Size,
    channels: int,
    area: Size,
    groups: int,
    eps: float,
) -> Outputs:
    require_float(x)
    require(
        all(not one or one.data is not None for one in (weight, bias)), "its weights are computed", kind="not_constant"
    )
    image = x if x.rank == 4 else x.reshaped((batch, channels, 1, area))
    factors = [one or x.graph.full((channels,), number, x.dtype) for one, number in ((weight, 1), (bias, 0))]
    y = image.arranged(channels_last(4)).apply("GroupNorm", *factors, epsilon=float(eps), group=groups)
    return y.reshaped(x.shape), None, None


def _normalize_rows(kind: str, x: QnnValue, shape: Sequence[int], eps: float, *factors: QnnValue) -> QnnValue:
    """Normalize over the last dims, which become one. The op takes a weight and a bias, which by default do nothing."""
    require_float(x)
    x, size = x.innermost(*range(-len(shape), 0)), math.prod(shape)
    rows = x.graph.reinterpret(x, (product(x.shape[: -len(shape)]), size), (0, 1))
    factors = factors or tuple(x.graph.full((size,), number, x.dtype) for number in (1, 0))
    return x.graph.reinterpret(rows.apply(kind, *factors, epsilon=float(eps), axes=[1]), x.shape, x.order)


def _scale_channels(x: QnnValue, weight: QnnValue, bias: QnnValue | None) -> QnnValue:
    scaled = x * per_channel(weight.to(x.dtype), x.rank)
    return scaled + per_channel(bias.to(x.dtype), x.rank) if bias else scaled
