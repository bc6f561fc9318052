"""Sums, means, extremes and softmax."""

import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Op, TensorType, product, refuse, require
from lowerkit_coreml.graph import Graph, Value, Var
from lowerkit_coreml.ops.table import aten, rule

Dims = list[int] | int | None


def _reduced(name: str, x: Var, dims: Dims, keepdim: bool) -> Var:
    axes = [dims] if isinstance(dims, int) else dims or list(range(x.rank))
    return getattr(mb, f"reduce_{name}")(x=x, axes=axes, keep_dims=keepdim or len(axes) == x.rank)


def _register(name: str, *ops: Op) -> None:
    @rule(*ops)
    def reduction(graph: Graph, x: Value, dims: Dims = None, keepdim: bool = False, *, out: TensorType) -> Var:
        # Bools are reduced as numbers.
        y = (
            graph.cast(graph.operand(x, out.dtype), graph.float)
            if out.dtype == torch.bool
            else graph.operand(x, out.dtype)
        )
        return _reduced(name, y, dims, keepdim)


_register("sum", aten.sum.dim_IntList)
_register("mean", aten.mean.dim)
_register("prod", aten.prod.dim_int)
_register("max", aten.amax.default, aten.max.default, aten.any.default, aten.any.dim)
_register("min", aten.amin.default, aten.min.default)


@rule(aten.mean.default)
def mean_of_all(x: Value) -> Var:
    return _reduced("mean", x.var, None, False)


def _extreme(name: str) -> None:
    @rule(getattr(aten, f"arg{name}").default)
    def place(graph: Graph, x: Value, dim: int | None, keepdim: bool) -> Var:
        if dim is None:
            refuse("dim=None: over all dims it is reported to crash Core ML")
        graph.keep_precision(x)
        return getattr(mb, f"reduce_arg{name}")(x=x.var, axis=dim, keep_dims=keepdim or x.rank < 2)

    @rule(getattr(aten, name).dim)
    def value_and_place(graph: Graph, x: Value, dim: int, keepdim: bool) -> tuple[Var, Var]:
        indices = place(graph, x, dim, keepdim)
        return _reduced(name, x.var, dim, keepdim), indices


_extreme("max")
_extreme("min")


@rule(aten.var.correction)
def variance(graph: Graph, x: Value, dims: Dims, correction: float | None, keepdim: bool) -> Var:
    count, lost = (
        product([x.shape[dim] for dim in dims] if isinstance(dims, list) and dims and x.rank else x.shape),
        correction,
    )
    lost = 1 if lost is None else lost
    centred = mb.sub(x=x.var, y=_reduced("mean", x.var, dims, True))
    biased = _reduced("mean", mb.mul(x=centred, y=centred), dims, keepdim)
    if not lost:
        return biased
    if isinstance(count, int):
        require(count > lost, "it has no degrees of freedom")
        return mb.mul(x=biased, y=graph.number(count / (count - lost)))
    size = graph.cast(graph.sizes([count]), "fp32")
    return mb.mul(x=biased, y=graph.cast(mb.real_div(x=size, y=mb.sub(x=size, y=float(lost))), graph.float))


@rule(aten._softmax.default)
def softmax(x: Value, dim: int, half_to_float: bool) -> Var:
    require(not half_to_float, "half_to_float=True")
    return mb.softmax(x=x.var, axis=dim)


@rule(aten._log_softmax.default)
def log_softmax(graph: Graph, x: Value, dim: int, half_to_float: bool) -> Var:
    """The logarithm of a softmax would be -inf wherever that underflows."""
    require(not half_to_float, "half_to_float=True")
    shifted = mb.sub(x=x.var, y=_reduced("max", x.var, dim, True))
    return mb.sub(x=shifted, y=mb.log(x=_reduced("sum", mb.exp(x=shifted), dim, True), epsilon=graph.number(0)))


@rule(aten.cumsum.default)
def cumsum(graph: Graph, x: Value, dim: int, _dtype: torch.dtype | None, *, out: TensorType) -> Var:
    return mb.cumsum(x=graph.operand(x, out.dtype), axis=dim)
