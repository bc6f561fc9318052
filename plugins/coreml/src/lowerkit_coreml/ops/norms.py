"""Normalization."""

import math
from collections.abc import Sequence

import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Size, batch_norm_factors, require
from lowerkit_coreml.graph import MilGraph, MilValue, Var, fits_float16
from lowerkit_coreml.movement import per_channel, reshape
from lowerkit_coreml.ops.table import aten, rule

Outputs = tuple[Var, None, None]  # The statistics are needed only for training.
_SMALLEST_HALF = 2.0**-24


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    graph: MilGraph,
    x: MilValue,
    weight: MilValue | None,
    bias: MilValue | None,
    average: MilValue,
    variance: MilValue,
    _momentum: float,
    eps: float,
) -> Outputs:
    """The scale is worked out here, since a variance may be too large or too small for fp16."""
    scale, _ = batch_norm_factors(weight, bias, average, variance, eps)
    if not fits_float16(scale):
        graph.float = "fp32"
    # The mean is subtracted first, and not as part of an offset, which would cancel against a large product.
    shift = bias.source if bias else torch.zeros_like(scale)
    mean, gamma, beta = map(graph.floats, (average.source, scale, shift))
    if x.rank == 2:
        return mb.add(x=mb.mul(x=mb.sub(x=x.var, y=mean), y=gamma), y=beta), None, None
    ones = graph.floats(torch.ones_like(scale))
    return mb.batch_norm(x=x.var, mean=mean, variance=ones, gamma=gamma, beta=beta, epsilon=graph.number(0)), None, None


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_by_the_batch(
    graph: MilGraph,
    x: MilValue,
    weight: MilValue | None,
    bias: MilValue | None,
    training: bool,
    _momentum: float,
    eps: float,
) -> Outputs:
    require(training, "it has neither running statistics nor leave to use the batch's")
    axes = [0, *range(2, x.rank)]
    centred = mb.sub(x=x.var, y=mb.reduce_mean(x=x.var, axes=axes, keep_dims=True))
    return _affine(graph, _unit_rms(graph, centred, axes, eps), weight, bias, x.rank), None, None


@rule(aten.native_layer_norm.default)
def layer_norm(
    graph: MilGraph, x: MilValue, shape: list[int], weight: MilValue | None, bias: MilValue | None, eps: float
) -> Outputs:
    axes, epsilon = list(range(-len(shape), 0)), _epsilon(graph, eps)
    if any(part and part.data is None for part in (weight, bias)):
        return _affine(graph, mb.layer_norm(x=x.var, axes=axes, epsilon=epsilon), weight, bias, 0), None, None
    gamma = weight.var if weight else bias and graph.floats(torch.ones(shape))  # coremltools fails on a beta alone.
    y = mb.layer_norm(x=x.var, axes=axes, gamma=gamma, beta=bias and bias.var, epsilon=epsilon)
    return y, None, None


@rule(aten.native_group_norm.default, symbolic=["N", "HxW"])
def group_norm(
    graph: MilGraph,
    x: MilValue,
    weight: MilValue | None,
    bias: MilValue | None,
    _batch: Size,
    channels: int,
    _area: Size,
    groups: int,
    eps: float,
) -> Outputs:
    grouped = mb.reshape(x=x.var, shape=graph.sizes([x.shape[0], groups, channels // groups, -1]))
    y = reshape(graph, mb.layer_norm(x=grouped, axes=[2, 3], epsilon=_epsilon(graph, eps)), x.shape)
    return _affine(graph, y, weight, bias, x.rank), None, None


@rule(aten.rms_norm.default)
def rms_norm(graph: MilGraph, x: MilValue, shape: list[int], weight: MilValue | None, eps: float | None) -> Var:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(graph, _unit_rms(graph, x.var, range(x.rank - len(shape), x.rank), eps), weight, None, 0)


def _unit_rms(graph: MilGraph, x: Var, axes: Sequence[int], eps: float) -> Var:
    """Divide by the root mean square. This counts in units of the largest value, so that no square leaves fp16."""
    over, floor = {"axes": list(axes), "keep_dims": True}, _epsilon(graph, math.sqrt(eps))
    unit = mb.maximum(x=mb.reduce_max(x=mb.abs(x=x), **over), y=floor)
    y, small = mb.real_div(x=x, y=unit), mb.real_div(x=floor, y=unit)
    power = mb.add(x=mb.reduce_mean(x=mb.mul(x=y, y=y), **over), y=mb.mul(x=small, y=small))
    return mb.mul(x=y, y=mb.rsqrt(x=power, epsilon=graph.number(0)))


def _affine(graph: MilGraph, x: Var, weight: MilValue | None, bias: MilValue | None, rank: int) -> Var:
    x = mb.mul(x=x, y=per_channel(graph, weight.var, rank)) if weight else x
    return mb.add(x=x, y=per_channel(graph, bias.var, rank)) if bias else x


def _epsilon(graph: MilGraph, eps: float) -> Var:
    """Return an epsilon that does not round to 0, which would let a constant row give NaN."""
    return graph.number(max(eps, _SMALLEST_HALF) if eps and graph.float == "fp16" else eps)
