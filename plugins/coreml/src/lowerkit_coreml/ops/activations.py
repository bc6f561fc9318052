"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import DEQUANTIZE, QUANTIZE, ROUND_ROWS, Int8, Op, TensorType, require
from lowerkit_coreml.graph import MilGraph, MilValue, Var
from lowerkit_coreml.movement import per_channel
from lowerkit_coreml.ops.table import aten, rule


def trunc(x: Var) -> Var:
    return mb.mul(x=mb.sign(x=x), y=mb.floor(x=mb.abs(x=x)))


def _log(graph: MilGraph, x: Var, base: float = math.e) -> Var:
    y = mb.log(x=x, epsilon=graph.number(0))
    return y if base == math.e else mb.mul(x=y, y=graph.number(1 / math.log(base)))


def _hardsigmoid(graph: MilGraph, x: Var) -> Var:
    return mb.sigmoid_hard(x=x, alpha=graph.number(1 / 6), beta=graph.number(0.5))


def _softplus(graph: MilGraph, x: Var) -> Var:
    """Core ML's own softplus overflows in fp16 from about 11 on."""
    return mb.add(x=mb.relu(x=x), y=mb.softplus(x=mb.mul(x=mb.abs(x=x), y=graph.number(-1))))


def _same(name: str) -> Callable[[MilGraph, Var], Var]:
    return lambda _graph, x: getattr(mb, name)(x=x)


_SMOOTH = "abs acos asin atan cos cosh erf exp sigmoid silu sin sinh sqrt tan tanh".split()
_FUNCTIONS: dict[Op, Callable[[MilGraph, Var], Var]] = {
    **{getattr(aten, name).default: _same(name) for name in _SMOOTH},
    aten.hardsigmoid.default: _hardsigmoid,
    aten.hardswish.default: lambda graph, x: mb.mul(x=x, y=_hardsigmoid(graph, x)),
    aten.log.default: _log,
    aten.log2.default: lambda graph, x: _log(graph, x, 2),
    aten.log10.default: lambda graph, x: _log(graph, x, 10),
    aten.mish.default: lambda graph, x: mb.mul(x=x, y=mb.tanh(x=_softplus(graph, x))),
    aten.reciprocal.default: lambda graph, x: mb.real_div(x=graph.number(1), y=x),
    aten.rsqrt.default: lambda graph, x: mb.rsqrt(x=x, epsilon=graph.number(0)),
}
_STEPS: dict[Op, Callable[[MilGraph, Var], Var]] = {
    **{getattr(aten, name).default: _same(name) for name in ("ceil", "floor", "sign")},
    aten.trunc.default: lambda _graph, x: trunc(x),
}


def _register(op: Op, function: Callable[[MilGraph, Var], Var]) -> None:
    @rule(op)
    def elementwise(graph: MilGraph, x: MilValue, *, out: TensorType) -> Var:
        if op in _STEPS:
            graph.keep_precision(x)
        return function(graph, graph.operand(x, out.dtype))


for _op, _function in (_FUNCTIONS | _STEPS).items():
    _register(_op, _function)


@rule(aten.neg.default)
def negate(graph: MilGraph, x: MilValue) -> Var:
    return mb.mul(x=x.var, y=graph.operand(-1, x.dtype))


@rule(aten.relu.default, int8=Int8.ACTIVATION)
def relu(x: MilValue) -> Var:
    return mb.relu(x=x.var)


@rule(aten.hardtanh.default, aten.clamp.default, int8=Int8.ACTIVATION)
def clamp(graph: MilGraph, x: MilValue, low: float | None, high: float | None, *, out: TensorType) -> Var:
    y = graph.operand(x, out.dtype)
    alpha, beta = (None if bound is None else graph.operand(bound, out.dtype) for bound in (low, high))
    if alpha is not None and beta is not None and alpha < beta and out.dtype.is_floating_point:
        return mb.clip(x=y, alpha=alpha, beta=beta)
    y = y if alpha is None else mb.maximum(x=y, y=alpha)
    return y if beta is None else mb.minimum(x=y, y=beta)


@rule(aten.gelu.default)
def gelu(x: MilValue, approximate: str) -> Var:
    return mb.gelu(x=x.var, mode="EXACT" if approximate == "none" else "TANH_APPROXIMATION")


@rule(aten.leaky_relu.default)
def leaky_relu(graph: MilGraph, x: MilValue, slope: float) -> Var:
    return mb.leaky_relu(x=x.var, alpha=graph.number(slope))


@rule(aten.elu.default)
def elu(graph: MilGraph, x: MilValue, alpha: float, scale: float, input_scale: float) -> Var:
    require(input_scale > 0, f"input_scale={input_scale}: Core ML's ELU bends only below zero")
    y = x.var if input_scale == 1 else mb.leaky_relu(x=x.var, alpha=graph.number(input_scale))
    y = mb.elu(x=y, alpha=graph.number(alpha))
    return y if scale == 1 else mb.mul(x=y, y=graph.number(scale))


@rule(aten.softplus.default)
def softplus(graph: MilGraph, x: MilValue, beta: float, threshold: float) -> Var:
    require(threshold >= 15, f"threshold={threshold}: Core ML cannot switch to x where the two still differ")
    if beta == 1:
        return _softplus(graph, x.var)
    return mb.real_div(x=_softplus(graph, mb.mul(x=x.var, y=graph.number(beta))), y=graph.number(beta))


@rule(aten.prelu.default)
def prelu(graph: MilGraph, x: MilValue, slope: MilValue) -> Var:
    """Core ML's own PReLU takes only images."""
    if x.rank == 4 and slope.data is not None and isinstance(x.shape[1], int):
        return mb.prelu(x=x.var, alpha=graph.floats(slope.data.reshape(-1).expand(x.shape[1])))
    below = mb.mul(x=mb.minimum(x=x.var, y=graph.number(0)), y=per_channel(graph, slope.var, x.rank))
    return mb.add(x=mb.relu(x=x.var), y=below)


@rule(aten._to_copy.default)
def convert(graph: MilGraph, x: MilValue, _dtype: torch.dtype | None, *, out: TensorType) -> Var:
    if not out.dtype.is_floating_point:
        graph.keep_precision(x)
    elif not x.dtype.is_floating_point and x.dtype not in (torch.bool, torch.uint8):
        graph.float = "fp32"  # fp16 counts only to 2048.
    if out.dtype == torch.float16:
        graph.float = "fp16"
    return graph.operand(x, out.dtype)


@rule(QUANTIZE)
def quantize(graph: MilGraph, x: MilValue, scale: float, zero: int, low: int, high: int, dtype: torch.dtype) -> Var:
    graph.needs(17, "an int8 activation")
    require(
        (low, high, dtype) == (-128, 127, torch.int8),
        f"it quantizes to {low}..{high}, and not to all of int8",
        kind="quantization",
    )
    _widen_for_scale(graph, scale)
    return mb.quantize(input=x.var, scale=graph.number(scale), zero_point=np.int8(zero), output_dtype="int8")


@rule(DEQUANTIZE)
def dequantize(
    graph: MilGraph, x: MilValue, scale: float, zero: int, _low: int, _high: int, _dtype: torch.dtype
) -> Var:
    _widen_for_scale(graph, scale)
    return mb.dequantize(input=x.source, scale=graph.number(scale), zero_point=np.int8(zero))


def _widen_for_scale(graph: MilGraph, scale: float) -> None:
    if not 1e-4 < scale < 250:
        graph.float = "fp32"


@rule(ROUND_ROWS)
def round_rows(x: MilValue) -> Var:
    """Core ML has no dynamic quantization. It keeps the weight small, and computes in float."""
    return x.var
