"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable

import torch

from lowerkit.plugin import INHERITED, Int8, Op, TensorType, narrow, require, static
from lowerkit_xnnpack import arithmetic
from lowerkit_xnnpack.arithmetic import clamp, exp, in_float32, log, rsqrt, sigmoid, sqrt, square, unary
from lowerkit_xnnpack.graph import XnnValue, binary
from lowerkit_xnnpack.movement import reshape
from lowerkit_xnnpack.ops.table import aten, rule

# In float16 XNNPACK's own are only estimates.
_sqrt, _rsqrt = map(in_float32, (sqrt, rsqrt))


@in_float32
def _log(x: XnnValue) -> XnnValue:
    """Some of XNNPACK's kernels give 88.4 for infinity. The second term is infinite then, and otherwise 0."""
    return log(x) + clamp(x - torch.finfo(torch.float32).max, low=0)


@in_float32
def _exp(x: XnnValue) -> XnnValue:
    """XNNPACK's own exp overflows a little sooner than the true value does."""
    return square(exp(x * 0.5))


_PLAIN: dict[Op, Callable[[XnnValue], XnnValue]] = {
    aten.abs.default: arithmetic.absolute,
    aten.ceil.default: arithmetic.ceil,
    aten.cos.default: arithmetic.cos,
    aten.exp.default: _exp,
    aten.floor.default: arithmetic.floor,
    aten.hardsigmoid.default: lambda x: clamp(x * (1 / 6) + 0.5, 0, 1),
    aten.hardswish.default: arithmetic.hardswish,
    aten.log.default: _log,
    aten.log2.default: lambda x: _log(x) * (1 / math.log(2)),
    aten.log10.default: lambda x: _log(x) * (1 / math.log(10)),
    aten.neg.default: arithmetic.negate,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.rsqrt.default: _rsqrt,
    aten.sigmoid.default: sigmoid,
    aten.silu.default: lambda x: x * sigmoid(x),
    aten.sin.default: arithmetic.sin,
    aten.sqrt.default: _sqrt,
    aten.tanh.default: arithmetic.tanh,
    aten.trunc.default: arithmetic.trunc,
}
_KEPT_WHOLE = (aten.hardsigmoid.default, aten.hardswish.default, aten.silu.default)
for _op, _function in _PLAIN.items():
    rule(_op, layout=INHERITED, preserve=_op in _KEPT_WHOLE)(_function)


@rule(aten.relu.default, layout=INHERITED, int8=Int8.ACTIVATION)
def relu(x: XnnValue) -> XnnValue:
    return clamp(x, low=0)


@rule(aten.hardtanh.default, aten.clamp.default, layout=INHERITED, int8=Int8.ACTIVATION)
def clamp_to_numbers(x: XnnValue, low: float | None, high: float | None) -> XnnValue:
    return clamp(x, -math.inf if low is None else low, math.inf if high is None else high)


@rule(aten.gelu.default, layout=INHERITED)
def gelu(x: XnnValue, approximate: str) -> XnnValue:
    return arithmetic.gelu(x) if approximate == "none" else _tanh_gelu(x)


@in_float32
def _tanh_gelu(x: XnnValue) -> XnnValue:
    """XNNPACK's own GELU is the exact one. (1 + tanh(u)) / 2 is sigmoid(2u)."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (square(x) * (0.044715 * slope) + slope))


@rule(aten.leaky_relu.default, layout=INHERITED)
def leaky_relu(x: XnnValue, slope: float) -> XnnValue:
    require(math.isfinite(slope), f"negative_slope={slope}")
    return unary("LeakyReLU", x, negative_slope=float(slope))


@rule(aten.elu.default, layout=INHERITED, preserve=True)
def elu(x: XnnValue, alpha: float, scale: float, input_scale: float) -> XnnValue:
    if input_scale == 1 and 1e-4 < alpha < 1e4:
        return unary("ELU", x, alpha=float(alpha)) * scale
    require(input_scale > 0, f"input_scale={input_scale}: XNNPACK's ELU bends only below zero")
    return (clamp(x, low=0) + unary("ELU", clamp(x, high=0) * input_scale, alpha=1.0) * alpha) * scale


@rule(aten.celu.default, layout=INHERITED, preserve=True)
def celu(x: XnnValue, alpha: float) -> XnnValue:
    return elu(x, alpha, 1, 1 / alpha)


@rule(aten.prelu.default, layout=INHERITED, preserve=True)
def prelu(x: XnnValue, slope: XnnValue) -> XnnValue:
    per_channel = (slope.shape[0], *[1] * (x.rank - 2)) if slope.rank and x.rank > 1 else ()
    return binary("PReLU", x, reshape(slope, per_channel))


@rule(aten.glu.default, layout=INHERITED, preserve=True)
def glu(x: XnnValue, dim: int) -> XnnValue:
    half = static(x.shape[dim], "it halves a dynamic dimension") // 2
    return narrow(x, dim, 0, half) * sigmoid(narrow(x, dim, half, half))


@rule(aten.softplus.default, layout=INHERITED, preserve=True)
@in_float32
def softplus(x: XnnValue, beta: float, threshold: float) -> XnnValue:
    # From 15 on, softplus(x) and x are the same float.
    require(threshold >= 15, f"threshold={threshold}: XNNPACK cannot switch to x where the two still differ")
    return _softplus(x * beta) / beta


@rule(aten.mish.default, layout=INHERITED, preserve=True)
@in_float32
def mish(x: XnnValue) -> XnnValue:
    """The factor tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2)."""
    e = exp(clamp(x, high=20))
    n = e * (e + 2)
    return x * (n / (n + 2))


@rule(aten.log_sigmoid.default, layout=INHERITED, preserve=True)
@in_float32
def log_sigmoid(x: XnnValue) -> XnnValue:
    return arithmetic.negate(_softplus(arithmetic.negate(x)))


def _softplus(x: XnnValue) -> XnnValue:
    """Computing log(1 + e) loses a small e, so what the addition rounded away is put back."""
    e = exp(arithmetic.negate(arithmetic.absolute(x)))
    rounded = e + 1
    return clamp(x, low=0) + (log(rounded) + (e - (rounded - 1)) / rounded)


@rule(aten.pow.Tensor_Scalar, layout=INHERITED)
@in_float32
def power(x: XnnValue, exponent: float) -> XnnValue:
    require(exponent and math.isfinite(exponent), f"exponent {exponent}")
    if 2 * exponent not in range(-32, 33):
        require(exponent % 1, f"exponent {exponent} would take too many multiplications")
        # The first root keeps the largest floats within the logarithm's range. The second turns a negative base into
        # NaN, which XNNPACK's exp would not pass on.
        return _exp(_log(_sqrt(x)) * (2 * exponent)) + _sqrt(clamp(x, high=0))
    result = _sqrt(x) if exponent % 1 else None
    for place in range(int(abs(exponent)).bit_length()):
        x = square(x) if place else x
        if int(abs(exponent)) >> place & 1:
            result = x if result is None else result * x
    assert result
    return result if exponent > 0 else 1 / result


@rule(aten.pow.Scalar, layout=INHERITED)
@in_float32
def power_of_a_number(base: float, x: XnnValue) -> XnnValue:
    require(0 < base < math.inf, f"base {base}: XNNPACK computes this as exp(x * log(base))")
    return _exp(x * math.log(base))


@rule(aten._to_copy.default, layout=INHERITED)
def convert(x: XnnValue, _dtype: torch.dtype | None, *, out: TensorType) -> XnnValue:
    return x.to(out.dtype)
