"""Elementwise functions of values."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.nn import functional as F

from lowerkit.plugin import UNBOUNDED, require
from lowerkit_xnnpack.graph import FLOATS, Operand, XnnValue, binary, require_float

Rule = TypeVar("Rule", bound=Callable[..., Any])
FLOAT_MAX = torch.finfo(torch.float32).max
# On x86 this flag of a node chooses a true root. The usual estimate goes wrong at 0 and near the largest float.
_CONSISTENT_ARITHMETIC = 0x2000


def unary(kind: str, x: XnnValue, fold: Callable[..., torch.Tensor] | None = None, **params: Any) -> XnnValue:
    require_float(x)
    return x.graph.emit(kind, [x], x.shape, x.order, fold=fold, **params)


def _make_unary(kind: str, fold: Callable[..., torch.Tensor], flags: int = 0) -> Callable[[XnnValue], XnnValue]:
    return lambda x: unary(kind, x, fold, flags=flags)


absolute = _make_unary("Abs", torch.abs)
ceil = _make_unary("Ceiling", torch.ceil)
floor = _make_unary("Floor", torch.floor)
negate = _make_unary("Negate", torch.neg)
square = _make_unary("Square", torch.square)
sqrt = _make_unary("SquareRoot", torch.sqrt, _CONSISTENT_ARITHMETIC)
rsqrt = _make_unary("ReciprocalSquareRoot", torch.rsqrt, _CONSISTENT_ARITHMETIC)
exp = _make_unary("Exp", torch.exp)
log = _make_unary("Log", torch.log)
sin = _make_unary("Sin", torch.sin)
cos = _make_unary("Cos", torch.cos)
tanh = _make_unary("Tanh", torch.tanh)
sigmoid = _make_unary("Sigmoid", torch.sigmoid)
gelu = _make_unary("Gelu", F.gelu)
hardswish = _make_unary("Hardswish", F.hardswish)


def minimum(a: XnnValue, b: Operand) -> XnnValue:
    return binary("Minimum", a, b)


def maximum(a: XnnValue, b: Operand) -> XnnValue:
    return binary("Maximum", a, b)


def clamp(x: XnnValue, low: float = -math.inf, high: float = math.inf) -> XnnValue:
    """Clamp to two numbers. As in PyTorch, `high` wins if the bounds cross."""
    require_float(x)
    require(not math.isnan(low) and not math.isnan(high), "a bound is NaN")
    low, high = torch.tensor([min(low, high), high], dtype=torch.float64).to(x.dtype).tolist()
    if (low, high) == UNBOUNDED:
        return x
    return x.graph.emit("Clamp", [x], x.shape, x.order, bounds=(low, high), fold=lambda data: data.clamp(low, high))


def trunc(x: XnnValue) -> XnnValue:
    return floor(clamp(x, low=0)) + ceil(clamp(x, high=0))


def in_float32(rule: Rule) -> Rule:
    """Run a rule of several steps in float32 when its operands are float16, as PyTorch's kernel does.

    Its nodes stay in float32 under `quantize="fp16"` too, apart from those that it marks itself.
    """

    def widen(argument: Any) -> Any:
        if isinstance(argument, list):
            return [widen(item) for item in argument]
        return argument.to(torch.float32) if isinstance(argument, XnnValue) and argument.dtype in FLOATS else argument

    @wraps(rule)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first = next(argument for argument in args if isinstance(argument, XnnValue))
        require_float(first)
        dtype = kwargs["out"].dtype if "out" in kwargs else first.dtype
        with first.graph.marking_for_float16(False):
            result = rule(*map(widen, args), **kwargs)
        return result.to(dtype) if isinstance(result, XnnValue) else [item and item.to(dtype) for item in result]

    return cast(Rule, wrapper)
