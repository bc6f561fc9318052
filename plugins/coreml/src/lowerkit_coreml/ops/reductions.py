"""Sums, means, extremes and softmax."""

import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Op, Size, TensorType, product, refuse, require
from lowerkit_coreml.graph import MilGraph, MilValue, Var, type_name
from lowerkit_coreml.ops.table import aten, rule

Dims = list[int] | int | None


def _reduce(name: str, x: Var, dims: Dims, keepdim: bool) -> Var:
    axes = [dims] if isinstance(dims, int) else dims or list(range(x.rank))
    return getattr(mb, f"reduce_{name}")(x=x, axes=axes, keep_dims=keepdim or len(axes) == x.rank)


def _register(name: str, *ops: Op) -> None:
    @rule(*ops)
    def reduction(graph: MilGraph, x: MilValue, dims: Dims = None, keepdim: bool = False, *, out: TensorType) -> Var:
        y = graph.operand(x, out.dtype)
        if out.dtype == torch.bool:  # Bools are reduced as numbers.
            y = graph.cast(y, graph.float)
        return _reduce(name, y, dims, keepdim)


_register("mean", aten.mean.dim)
_register("prod", aten.prod.dim_int)
_register("max", aten.amax.default, aten.max.default, aten.any.default, aten.any.dim)
_register("min", aten.amin.default, aten.min.default)


@rule(aten.sum.dim_IntList)
def total(graph: MilGraph, x: MilValue, dims: list[int] | None, keepdim: bool, *, out: TensorType) -> Var:
    """Along a dynamic dim, floats are summed by a matrix product, as attention sums them.

    Masked mean pooling with `reduce_sum` along such a dim is reported to crash on the GPU and the Neural Engine.
    """
    y = graph.operand(x, out.dtype)
    dims = dims or list(range(y.rank))
    dynamic = [dim for dim in dims if x.rank and not x.is_static(dim)]
    if not dynamic or not out.dtype.is_floating_point:
        return _reduce("sum", y, dims, keepdim)
    for dim in dynamic:
        y = _multiply_by_ones(graph, y, dim, x.shape[dim])
    if fixed := [dim for dim in dims if dim not in dynamic]:
        y = _reduce("sum", y, fixed, True)
    return y if keepdim or not out.rank else mb.squeeze(x=y, axes=dims)


def _multiply_by_ones(graph: MilGraph, x: Var, dim: int, size: Size) -> Var:
    """Sum along `dim`, which stays with size 1."""
    ones, last = graph.ones(size, type_name(x)), x.rank - 1
    if dim == last:
        return mb.matmul(x=x, y=mb.expand_dims(x=ones, axes=[1]))
    row = mb.expand_dims(x=ones, axes=[0])
    if dim == last - 1:
        return mb.matmul(x=row, y=x)
    swap = list(range(x.rank))
    swap[dim], swap[last - 1] = last - 1, dim
    return mb.transpose(x=mb.matmul(x=row, y=mb.transpose(x=x, perm=swap)), perm=swap)


@rule(aten.mean.default)
def mean_of_all(x: MilValue) -> Var:
    return _reduce("mean", x.var, None, False)


def _register_extreme(name: str) -> None:
    @rule(getattr(aten, f"arg{name}").default)
    def place(graph: MilGraph, x: MilValue, dim: int | None, keepdim: bool) -> Var:
        if dim is None:
            refuse("dim=None: over all dims it is reported to crash Core ML")
        graph.keep_precision(x)
        return getattr(mb, f"reduce_arg{name}")(x=x.var, axis=dim, keep_dims=keepdim or x.rank < 2)

    @rule(getattr(aten, name).dim)
    def value_and_place(graph: MilGraph, x: MilValue, dim: int, keepdim: bool) -> tuple[Var, Var]:
        indices = place(graph, x, dim, keepdim)
        return _reduce(name, x.var, dim, keepdim), indices


_register_extreme("max")
_register_extreme("min")


@rule(aten.var.correction)
def variance(graph: MilGraph, x: MilValue, dims: Dims, correction: float | None, keepdim: bool) -> Var:
    count = product([x.shape[dim] for dim in dims] if isinstance(dims, list) and dims and x.rank else x.shape)
    lost = 1 if correction is None else correction
    centred = mb.sub(x=x.var, y=_reduce("mean", x.var, dims, True))
    biased = _reduce("mean", mb.mul(x=centred, y=centred), dims, keepdim)
    if not lost:
        return biased
    if isinstance(count, int):
        require(count > lost, "it has no degrees of freedom")
        return mb.mul(x=biased, y=graph.number(count / (count - lost)))
    size = graph.cast(graph.sizes([count]), "fp32")
    return mb.mul(x=biased, y=graph.cast(mb.real_div(x=size, y=mb.sub(x=size, y=float(lost))), graph.float))


@rule(aten._softmax.default)
def softmax(x: MilValue, dim: int, half_to_float: bool) -> Var:
    require(not half_to_float, "half_to_float=True", kind="dtype")
    return mb.softmax(x=x.var, axis=dim)


@rule(aten._log_softmax.default)
def log_softmax(graph: MilGraph, x: MilValue, dim: int, half_to_float: bool) -> Var:
    """The logarithm of a softmax would be -inf wherever that underflows."""
    require(not half_to_float, "half_to_float=True", kind="dtype")
    shifted = mb.sub(x=x.var, y=_reduce("max", x.var, dim, True))
    return mb.sub(x=shifted, y=mb.log(x=_reduce("sum", mb.exp(x=shifted), dim, True), epsilon=graph.number(0)))


@rule(aten.cumsum.default)
def cumsum(graph: MilGraph, x: MilValue, dim: int, _dtype: torch.dtype | None, *, out: TensorType) -> Var:
    return mb.cumsum(x=graph.operand(x, out.dtype), axis=dim)
