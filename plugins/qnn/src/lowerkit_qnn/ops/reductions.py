"""Sums, means, extremes and softmax."""

from collections.abc import Sequence

from lowerkit.plugin import REDUCED, ROWS, Int8, Op, TensorType, example, product, require
from lowerkit_qnn.graph import QnnValue, require_float
from lowerkit_qnn.ops.activations import exp
from lowerkit_qnn.ops.table import aten, rule


def reduce(kind: str, x: QnnValue, dims: Sequence[int]) -> QnnValue:
    """Reduce over `dims`, which stay with size 1."""
    require_float(x)
    if not (axes := sorted(x.axis(dim) for dim in dims if x.rank and x.shape[dim] != 1)):
        return x
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    return x.graph.emit(kind, [x], shape, x.order, axes=axes, keep_dims=True)


def _register(kind: str, *ops: Op, int8: Int8 | None = None) -> None:
    @rule(*ops, layout=REDUCED, int8=int8)
    def reduction(x: QnnValue, dims: list[int] | None = None, _keepdim: bool = False, *, out: TensorType) -> QnnValue:
        return reduce(kind, x, dims or range(x.rank)).reshaped(out.shape)


_register("ReduceMean", aten.mean.dim, int8=Int8.RESCALES)
_register("ReduceMean", aten.mean.default)
_register("ReduceSum", aten.sum.dim_IntList)
_register("ReduceMax", aten.amax.default, aten.max.default)
_register("ReduceMin", aten.amin.default, aten.min.default)


@rule(aten.var.correction, layout=REDUCED)
def variance(
    x: QnnValue, dims: list[int] | None, correction: float | None, _keepdim: bool, *, out: TensorType
) -> QnnValue:
    over = dims or range(x.rank)
    count, lost = example(product([x.shape[dim] for dim in over if x.rank])), 1 if correction is None else correction
    require(count > lost, "it has no degrees of freedom")
    centred = x - reduce("ReduceMean", x, over)
    return (reduce("ReduceMean", centred * centred, over) * (count / (count - lost))).reshaped(out.shape)


@rule(aten._softmax.default, layout=ROWS)
def softmax(x: QnnValue, dim: int, half_to_float: bool = False) -> QnnValue:
    """The NPU has it only along the innermost dim."""
    require_float(x)
    require(x.rank and not half_to_float, "it is of one number, or changes the dtype")
    return x.innermost(dim).apply("Softmax", axis=x.rank - 1)


@rule(aten._log_softmax.default, layout=ROWS)
def log_softmax(x: QnnValue, dim: int, half_to_float: bool) -> QnnValue:
    """The logarithm of a softmax would be -inf wherever that underflows."""
    require(not half_to_float, "half_to_float=True", kind="dtype")
    shifted = x - reduce("ReduceMax", x, [dim])
    return shifted - reduce("ReduceSum", exp(shifted), [dim]).apply("ElementWiseLog")
