"""Functions of one tensor, element by element."""

import math

import torch

from lowerkit.plugin import INHERITED, Int8, Op, QParams, TensorType, require
from lowerkit_nxp.graph import TfliteValue
from lowerkit_nxp.ops.binary import binary, multiply
from lowerkit_nxp.ops.table import aten, rule

PROBABILITY = QParams(1 / 256, -128)
_RELUS: dict[tuple[float, float], str] = {(0, math.inf): "RELU", (0, 6): "RELU6"}


def _register(op: Op, kind: str, role: Int8 | QParams = Int8.RESCALES) -> None:
    @rule(op, layout=INHERITED, int8=role, preserve=op is aten.hardswish.default)
    def function(x: TfliteValue, *, out: TensorType) -> TfliteValue:
        return x.graph.op(kind, [x], x.shape, x.order, role if isinstance(role, QParams) else out.qparams)


_register(aten.abs.default, "ABS")
_register(aten.exp.default, "EXP")
_register(aten.hardswish.default, "HARD_SWISH")
_register(aten.log.default, "LOG")
_register(aten.sigmoid.default, "LOGISTIC", PROBABILITY)
_register(aten.tanh.default, "TANH", QParams(1 / 128, 0))


@rule(aten.rsqrt.default, layout=INHERITED, int8=Int8.RESCALES)
def rsqrt(x: TfliteValue, *, out: TensorType) -> TfliteValue:
    """The kernel stops the program at a negative value."""
    return x.graph.op("RSQRT", [relu(x)], x.shape, x.order, out.qparams)


@rule(aten.neg.default, layout=INHERITED, int8=Int8.RESCALES)
def negate(x: TfliteValue, *, out: TensorType) -> TfliteValue:
    return multiply(x, -1, out=out)


@rule(aten.relu.default, layout=INHERITED, int8=Int8.ACTIVATION)
def relu(x: TfliteValue) -> TfliteValue:
    return clamp(x, 0, None)


@rule(aten.hardtanh.default, aten.clamp.default, layout=INHERITED, int8=Int8.ACTIVATION)
def clamp(x: TfliteValue, low: float | None, high: float | None) -> TfliteValue:
    """Behind a layer it is usually nothing at all: the range of int8 ends where it would clamp."""
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    require(not any(map(math.isnan, bounds)), "a bound is NaN")
    lowest, highest = x.grid.integers(torch.tensor(bounds, dtype=torch.float32)).tolist()
    if (lowest, highest) != (-128, 127) and bounds in _RELUS:
        return x.graph.op(_RELUS[bounds], [x], x.shape, x.order, None)
    if lowest > -128:
        x = binary("MAXIMUM", x, bounds[0], x.grid)
    if highest < 127:
        x = binary("MINIMUM", x, bounds[1], x.grid)
    return x


@rule(aten.leaky_relu.default, layout=INHERITED, int8=Int8.RESCALES)
def leaky_relu(x: TfliteValue, slope: float, *, out: TensorType) -> TfliteValue:
    require(0 <= slope < math.inf, f"negative_slope={slope}: Neutron's is not below 0")
    return x.graph.op("LEAKY_RELU", [x], x.shape, x.order, out.qparams, alpha=float(slope))


@rule(aten.prelu.default, layout=INHERITED, int8=Int8.RESCALES, preserve=True)
def prelu(x: TfliteValue, slope: TfliteValue, *, out: TensorType) -> TfliteValue:
    require(slope.data is not None, "its slope is computed at run time", kind="not_constant")
    require(x.rank <= 4, f"it has {x.rank} dimensions, and Neutron's PReLU takes 4")
    per_channel = (slope.shape[0], *[1] * (x.rank - 2)) if slope.rank and x.rank > 1 else ()
    return binary("PRELU", x, slope.reshaped(per_channel), out.qparams)
