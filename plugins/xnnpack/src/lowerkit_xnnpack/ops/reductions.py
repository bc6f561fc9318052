"""Sums, means, extremes and softmax."""

from collections.abc import Sequence

import torch

from lowerkit.plugin import INHERITED, REDUCED, ROWS, Int8, TensorType, refuse, require, static
from lowerkit_xnnpack import contraction
from lowerkit_xnnpack.arithmetic import exp, in_float32, log, unary
from lowerkit_xnnpack.graph import FLOATS, XnnValue, with_rank
from lowerkit_xnnpack.movement import reshape
from lowerkit_xnnpack.ops.table import aten, rule

_MAX_TRIANGLE = 512
Dims = list[int] | None


def softmax_along(x: XnnValue, dim: int) -> XnnValue:
    return unary("Softmax", x.innermost(dim)) if x.rank else reshape(softmax_along(with_rank(x, 1), 0), ())


def _dims_or_all(dims: Dims, x: XnnValue) -> Sequence[int]:
    return dims or range(x.rank)


def _widen(x: XnnValue, out: TensorType) -> XnnValue:
    require(out.dtype in FLOATS, f"XNNPACK does not compute in {out.dtype}", kind="dtype")
    return x.to(out.dtype).to(torch.float32)


@rule(aten.sum.dim_IntList, layout=REDUCED)
def total(x: XnnValue, dims: Dims, _keepdim: bool, _dtype: torch.dtype | None, *, out: TensorType) -> XnnValue:
    with x.graph.marking_for_float16(False):
        return reshape(contraction.total(_widen(x, out), _dims_or_all(dims, x)), out.shape).to(out.dtype)


@rule(aten.mean.dim, layout=REDUCED, int8=Int8.RESCALES)
def mean(x: XnnValue, dims: Dims, _keepdim: bool, _dtype: torch.dtype | None, *, out: TensorType) -> XnnValue:
    with x.graph.marking_for_float16(False):
        return reshape(contraction.mean(_widen(x, out), _dims_or_all(dims, x)), out.shape).to(out.dtype)


@rule(aten.mean.default)
def mean_of_all(x: XnnValue, dtype: torch.dtype | None, *, out: TensorType) -> XnnValue:
    return mean(x, None, False, dtype, out=out)


@rule(aten.var.correction, layout=REDUCED)
@in_float32
def variance(x: XnnValue, dims: Dims, correction: float | None, _keepdim: bool, *, out: TensorType) -> XnnValue:
    over = _dims_or_all(dims, x) if x.rank else []
    count, lost = contraction.count(x, over), 1 if correction is None else correction
    require(isinstance(count, XnnValue) or count > lost, "it has no degrees of freedom")
    biased = contraction.mean_square(x - contraction.mean(x, over), over)
    return reshape(biased * (count / (count - lost)), out.shape)


@rule(aten.amax.default, layout=REDUCED)
def largest(x: XnnValue, dims: Dims, _keepdim: bool, *, out: TensorType) -> XnnValue:
    return reshape(contraction.largest(x, _dims_or_all(dims, x)), out.shape)


@rule(aten.amin.default, layout=REDUCED)
def smallest(x: XnnValue, dims: Dims, _keepdim: bool, *, out: TensorType) -> XnnValue:
    return reshape(contraction.smallest(x, _dims_or_all(dims, x)), out.shape)


@rule(aten.max.default, aten.max.dim, layout=REDUCED)
def largest_along(x: XnnValue, dim: int | None = None, keepdim: bool = False, *, out: TensorType) -> object:
    return largest(x, None, keepdim, out=out) if dim is None else (largest(x, [dim], keepdim, out=out), None)


@rule(aten.min.default, aten.min.dim, layout=REDUCED)
def smallest_along(x: XnnValue, dim: int | None = None, keepdim: bool = False, *, out: TensorType) -> object:
    return smallest(x, None, keepdim, out=out) if dim is None else (smallest(x, [dim], keepdim, out=out), None)


@rule(aten._softmax.default, layout=ROWS)
@in_float32
def softmax(x: XnnValue, dim: int, half_to_float: bool) -> XnnValue:
    require(not half_to_float, "half_to_float=True", kind="dtype")
    return softmax_along(x, dim)


@rule(aten._log_softmax.default, layout=INHERITED)
@in_float32
def log_softmax(x: XnnValue, dim: int, half_to_float: bool) -> XnnValue:
    require(not half_to_float, "half_to_float=True", kind="dtype")
    shifted = x - contraction.largest(x, [dim])
    return shifted - log(contraction.total(exp(shifted), [dim]))


@rule(aten.cumsum.default, layout=ROWS)
def cumsum(x: XnnValue, dim: int, _dtype: torch.dtype | None, *, out: TensorType) -> XnnValue:
    size = static(x.shape[dim], "XNNPACK needs a triangular matrix for it, and its length is dynamic") if x.rank else 1
    if size > _MAX_TRIANGLE:
        refuse(f"XNNPACK needs a triangular matrix for it, which is too costly for a length of {size}")
    if size > 1:
        with x.graph.marking_for_float16(False):
            x = contraction.along(_widen(x, out), dim, x.graph.constant(torch.ones(size, size).tril()))
    return x.to(out.dtype)
