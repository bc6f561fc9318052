"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable
from operator import methodcaller

import torch

from lowerkit.plugin import INHERITED, Int8, Op, TensorType, require
from lowerkit_qnn.graph import FLOATS, QnnValue, elementwise, per_channel, require_float
from lowerkit_qnn.integers import find_exact_qparams
from lowerkit_qnn.ops.table import aten, rule

# For each of these functions of PyTorch, this has the op of QNN that computes it.
_KINDS = {
    "abs": "ElementWiseAbs",
    "ceil": "ElementWiseCeil",
    "cos": "ElementWiseCos",
    "floor": "ElementWiseFloor",
    "hardswish": "HardSwish",
    "log": "ElementWiseLog",
    "neg": "ElementWiseNeg",
    "rsqrt": "ElementWiseRsqrt",
    "sigmoid": "Sigmoid",
    "sin": "ElementWiseSin",
    "sqrt": "ElementWiseSquareRoot",
    "tanh": "Tanh",
}
# In float16, exp is 0 below the first of these, and overflows above the second.
_RANGE_OF_EXP = {"min_value": -20.0, "max_value": 12.0}


def exp(x: QnnValue) -> QnnValue:
    """QNN 2.49's own gives any number for an operand far outside that range, such as -131008 for -100."""
    return x.apply("ReluMinMax", **_RANGE_OF_EXP).apply("ElementWiseExp")


_FUNCTIONS: dict[Op, Callable[[QnnValue], QnnValue]] = {
    **{getattr(aten, name).default: methodcaller("apply", kind) for name, kind in _KINDS.items()},
    aten.exp.default: exp,
    aten.hardsigmoid.default: lambda x: (x * (1 / 6) + 0.5).apply("ReluMinMax", min_value=0.0, max_value=1.0),
    aten.reciprocal.default: lambda x: elementwise("ElementWiseDivide", 1, x),
    aten.silu.default: lambda x: x * x.apply("Sigmoid"),
}
_KEPT_WHOLE = (aten.hardsigmoid.default, aten.hardswish.default, aten.silu.default)


def _register(op: Op, function: Callable[[QnnValue], QnnValue]) -> None:
    @rule(op, layout=INHERITED, preserve=op in _KEPT_WHOLE)
    def of_floats(x: QnnValue) -> QnnValue:
        require_float(x)
        return function(x)


for _op, _function in _FUNCTIONS.items():
    _register(_op, _function)


@rule(aten.relu.default, layout=INHERITED, int8=Int8.ACTIVATION)
def relu(x: QnnValue) -> QnnValue:
    return x.apply("Relu")


@rule(aten.hardtanh.default, aten.clamp.default, layout=INHERITED, int8=Int8.ACTIVATION)
def clamp(x: QnnValue, low: float | None, high: float | None) -> QnnValue:
    """As in PyTorch, `high` wins if the bounds cross."""
    require_float(x)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    require(not math.isnan(low) and not math.isnan(high), "a bound is NaN")
    if -math.inf < low < high < math.inf:
        return x.apply("ReluMinMax", min_value=float(low), max_value=float(high))
    raised = x if low == -math.inf else elementwise("ElementWiseMaximum", x, low)
    return raised if high == math.inf else elementwise("ElementWiseMinimum", raised, high)


@rule(aten.gelu.default, layout=INHERITED)
def gelu(x: QnnValue, _approximate: str) -> QnnValue:
    """The exact function and its approximation by tanh differ by less than float16 rounds.

    QNN's own op is a table for integers. In float16 its errors are biased, and cost MiniLM 12 dB more than a tanh's.
    """
    if find_exact_qparams(x.node):
        return x.apply("Gelu")
    # Beyond these bounds the tanh is 1 or -1, and the cube could overflow.
    near = x.apply("ReluMinMax", min_value=-8.0, max_value=8.0)
    slope = math.sqrt(2 / math.pi)
    return ((near * (near * near * (0.044715 * slope) + slope)).apply("Tanh") + 1) * (x * 0.5)


@rule(aten.leaky_relu.default, layout=INHERITED)
def leaky_relu(x: QnnValue, slope: float) -> QnnValue:
    return x.apply("Prelu", x.graph.full((1,), slope, x.dtype))


@rule(aten.prelu.default, layout=INHERITED, preserve=True)
def prelu(x: QnnValue, slope: QnnValue) -> QnnValue:
    by_channel = per_channel(slope, x.rank) if slope.rank and x.rank > 1 else slope.reshaped(())
    return elementwise("Prelu", x, by_channel)


@rule(aten.elu.default, layout=INHERITED, preserve=True)
def elu(x: QnnValue, alpha: float, scale: float, input_scale: float) -> QnnValue:
    require(input_scale == 1, f"input_scale={input_scale}")
    return x.apply("Elu", alpha=float(alpha)) * scale


@rule(aten._to_copy.default, layout=INHERITED)
def convert(x: QnnValue, _dtype: torch.dtype | None, *, out: TensorType) -> QnnValue:
    require(out.dtype in FLOATS, f"it converts to {out.dtype}", kind="dtype")
    return x.to(out.dtype)
