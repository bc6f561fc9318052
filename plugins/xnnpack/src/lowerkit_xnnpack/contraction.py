"""Sums over dims: matrix products and reductions. A reduction keeps its dims, with size 1."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.nn import functional as F

from lowerkit.plugin import Shape, broadcast, contiguous, dynamic_dims, narrow, product, require
from lowerkit_xnnpack.arithmetic import clamp, negate, square
from lowerkit_xnnpack.graph import XnnValue, require_float
from lowerkit_xnnpack.movement import squeeze, unsqueeze

TRANSPOSE_B = 0x1
_KEEP_DIMS = 0x40
# A longer row of ones costs more memory than an exact sum is worth.
_MAX_ONES = 4096
# A long row is averaged as a matrix with this number of columns, which XNNPACK's mean takes side by side.
_LANES = 16
_FEW_ROWS = 8


def linear(x: XnnValue, weight: XnnValue, bias: XnnValue | None = None) -> XnnValue:
    """Multiply by a `weight` of [outputs, inputs]. XNNPACK packs a constant one once, when the program loads."""
    require_float(x, weight)
    if weight.data is None:
        y = matmul(x, weight.transpose(0, 1))
        return y if bias is None else y + bias
    if bias is not None and (bias.data is None or bias.shape != weight.shape[:1]):
        return linear(x, weight) + bias
    x = x.innermost(-1)
    inputs = [x, weight.arranged((0, 1))]
    if bias:
        inputs.append(bias)
    return x.graph.emit("FullyConnected", inputs, (*x.shape[:-1], weight.shape[0]), x.order, fold=F.linear)


def matmul(a: XnnValue, b: XnnValue) -> XnnValue:
    """Multiply as `torch.matmul` does, with its broadcasting and its rules for vectors."""
    require_float(a, b)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if b.rank == 2 and b.data is not None:
        return linear(a, b.transpose(0, 1))
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    a = a.innermost(-2, -1) if a.rank == b.rank else a.arranged(contiguous(a.rank))
    batch = a.order[:-2] if a.rank == b.rank else contiguous(b.rank - 2)
    # XNNPACK reads the right operand either way round, and packs it faster when transposed.
    transposed = b.order[-1] != b.rank - 1
    b = b.arranged((*batch, b.rank - 1, b.rank - 2) if transposed else (*batch, b.rank - 2, b.rank - 1))
    order = a.order if a.rank == b.rank else contiguous(len(shape))
    return a.graph.emit("BatchMatrixMultiply", [a, b], shape, order, flags=TRANSPOSE_B if transposed else 0)


def along(x: XnnValue, dim: int, matrix: XnnValue) -> XnnValue:
    """Apply `matrix`, which is [outputs, inputs], to each vector along `dim`."""
    return linear(x.transpose(dim, -1), matrix).transpose(dim, -1)


def total(x: XnnValue, dims: Sequence[int]) -> XnnValue:
    """Sum over `dims`, if possible by a product with ones, which unlike a scaled mean counts a mask exactly."""
    for dim in sorted(_longer_than_one(x, dims), key=x.axis, reverse=True):
        size = x.shape[dim]
        if not isinstance(size, int):
            rows = x.transpose(dim, -1) if x.rank > 1 else unsqueeze(x, 0)
            summed = matmul(rows, _ones_along(rows).transpose(-2, -1))
            x = summed.transpose(dim, -1) if x.rank > 1 else squeeze(summed, 0)
        elif size > _MAX_ONES and dynamic_dims(x.shape) <= 1:
            x = mean(x, [dim]) * size
        else:
            x = along(x, dim, x.graph.full((1, size), 1, x.dtype))
    return x


def mean(x: XnnValue, dims: Sequence[int]) -> XnnValue:
    if x.node.kind == "Square":  # As in a norm that a model writes out.
        return mean_square(replace(x, node=x.node.inputs[0], unexpanded=None), dims)
    return _mean_of(lambda values: values, x, dims, fits_float16=True)


def mean_square(x: XnnValue, dims: Sequence[int]) -> XnnValue:
    """XNNPACK squares and averages in one pass, if no reshape stands between the two."""
    size = x.stored_shape[-1] if x.rank else 1
    if (
        may_be_few_rows(x)
        and _longer_than_one(x, dims) == list(x.order[-1:])
        and isinstance(size, int)
        and 1 < size <= _MAX_ONES
    ):
        # With one token, a norm's time is that of its nodes. This has the fewest, and its bias takes the epsilon.
        return along(square(x), x.order[-1], x.graph.full((1, size), 1 / size, x.dtype))
    return _mean_of(square, x, dims, fits_float16=False)


def may_be_few_rows(x: XnnValue) -> bool:
    rows = product(x.stored_shape[:-1])
    return not isinstance(rows, int) or rows < _FEW_ROWS


def as_lanes(x: XnnValue, dims: Sequence[int]) -> XnnValue | None:
    """Return the same bytes as [rows, 1, size / lanes, lanes], if `dims` are innermost and a mean over them gains."""
    size, outer = product([x.shape[dim] for dim in dims]), x.rank - len(dims)
    if set(dims) != set(x.order[outer:]) or not isinstance(size, int) or size < _LANES**2 // 2 or size % _LANES:
        return None
    return x.graph.reinterpret(x, (product(x.stored_shape[:outer]), 1, size // _LANES, _LANES), contiguous(4))


def _mean_of(
    function: Callable[[XnnValue], XnnValue], x: XnnValue, dims: Sequence[int], *, fits_float16: bool
) -> XnnValue:
    require_float(x)
    dims = _longer_than_one(x, dims)
    if not dims:
        return function(x)
    shape = _reduce_shape(x.shape, dims)
    if x.rank >= 3 and set(x.order[-3:-1]) - {dim for dim in range(x.rank) if x.shape[dim] == 1} == set(dims):
        with x.graph.marking_for_float16(fits_float16):  # This kernel adds in float32 on any CPU.
            return x.graph.emit("GlobalAvgPooling2d", [function(x)], shape, x.order, flags=_KEEP_DIMS)
    if dynamic_dims(x.shape) > 1:
        return total(function(x), dims) / count(x, dims)
    # XNNPACK's mean is vectorized across the dims behind the reduced ones, and adds one by one if there are none.
    if lanes := as_lanes(x, dims):
        means = linear(_average_image(function(lanes)), x.graph.full((1, _LANES), 1 / _LANES, x.dtype))
        return x.graph.reinterpret(means, shape, x.order)
    size = product([x.shape[dim] for dim in dims])
    if set(dims) == set(x.order[-len(dims) :]) and isinstance(size, int) and _LANES < size <= _MAX_ONES:
        return total(function(x), dims) / size
    x, image = _as_image(x, dims)
    return x.graph.reinterpret(_average_image(function(image)), shape, x.order)


def _average_image(image: XnnValue) -> XnnValue:
    return image.graph.emit(
        "GlobalAvgPooling2d", [image], _reduce_shape(image.shape, [2]), image.order, flags=_KEEP_DIMS
    )


def count(x: XnnValue, dims: Sequence[int]) -> XnnValue | int:
    """Return how many elements a reduction over `dims` takes in. A delegate has to count a dynamic size."""
    result: XnnValue | int = 1
    for dim in dims:
        size = x.shape[dim]
        result *= size if isinstance(size, int) else total(_ones_along(x.transpose(dim, -1)), [-1])
    return result


def largest(x: XnnValue, dims: Sequence[int]) -> XnnValue:
    require_float(x)
    dims = _longer_than_one(x, dims)
    if not dims:
        return x
    require(
        x.is_static(*dims),
        "XNNPACK's max pool needs a fixed window, and this dimension is dynamic",
        kind="dynamic_size",
    )
    x, image = _as_image(x, dims)
    window: dict[str, Any] = {
        "pooling_height": 1,
        "pooling_width": image.shape[2],
        "stride_height": 1,
        "stride_width": 1,
        "dilation_height": 1,
        "dilation_width": 1,
    }
    pooled = x.graph.emit("MaxPooling2d", [image], _reduce_shape(image.shape, [2]), image.order, **window)
    return x.graph.reinterpret(pooled, _reduce_shape(x.shape, dims), x.order)


def smallest(x: XnnValue, dims: Sequence[int]) -> XnnValue:
    return negate(largest(negate(x), dims))


def _as_image(x: XnnValue, dims: Sequence[int]) -> tuple[XnnValue, XnnValue]:
    """Return `x` with `dims` side by side in memory, and the same bytes as [before, 1, dims, after]."""
    axes = sorted(map(x.axis, dims))
    if product(x.stored_shape[axes[0] : axes[-1] + 1]) != product([x.shape[dim] for dim in dims]):
        x = x.innermost(*sorted(dims, key=x.axis))
        axes = sorted(map(x.axis, dims))
    stored, first, end = x.stored_shape, axes[0], axes[-1] + 1
    shape = (product(stored[:first]), 1, product(stored[first:end]), product(stored[end:]))
    return x, x.graph.reinterpret(x, shape, contiguous(4))


def _ones_along(x: XnnValue) -> XnnValue:
    """Return as many ones as the last dim of `x` is long, with every other dim of size 1."""
    for dim in range(x.rank - 1):
        x = narrow(x, dim, 0, 1)
    return clamp(x, 1, 1)


def _longer_than_one(x: XnnValue, dims: Sequence[int]) -> list[int]:
    return [dim % x.rank for dim in dims if x.rank and x.shape[dim] != 1]


def _reduce_shape(shape: Shape, dims: Sequence[int]) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))
