"""A routine's tensors, and the portable kernels that it calls on them.

An array has a bound on its shape, for which memory is planned. Each kernel works out the real shape of its result, and
fails the call if that does not fit. Every operation here also takes an empty array, except where it says otherwise.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lowerkit.assembly.listing import Jump, KernelCall, Label, Value, current
from lowerkit.assembly.numbers import Int, Number, choose, is_float

INT = torch.int32
SIZE_KERNEL = "aten::sym_size.int"


class Array(Value):
    """A tensor. Most have one dim. Indices and counts are int32.

    Attributes:
        bound: Its largest shape.
        data: The content of a constant.
        is_static: It always has the shape of its bound.
        place: Where it lies in planned memory, if it is a compiled method's state.
    """

    place: Any = None

    def __init__(self, dtype: torch.dtype, bound: Sequence[int], data: torch.Tensor | None = None) -> None:
        self.dtype, self.bound, self.data = dtype, tuple(bound), data
        self.is_static = data is not None
        self.block = current().block if data is None else None

    @property
    def room(self) -> int:
        """The most elements that it can have."""
        return math.prod(self.bound)

    @property
    def size(self) -> Number:
        """The size of its first dim."""
        return self.size_of(0)

    def size_of(self, dim: int) -> Number:
        result = Number(0)
        current().append(KernelCall([self, dim, result], [result], SIZE_KERNEL))
        return result

    def set(self, other: "Array") -> None:
        """Take the shape and the content of another array."""
        _write("alias_copy.out", self, other.to(self.dtype))

    def item(self) -> Number:
        """Return the first element, which must exist."""
        result = Number(False if self.dtype == torch.bool else 0.0 if self.dtype.is_floating_point else 0)
        current().append(KernelCall([self, result], [result], "aten::_local_scalar_dense"))
        return result

    def to(self, dtype: torch.dtype) -> "Array":
        return self if dtype == self.dtype else _call("_to_copy.out", dtype, self.bound, self, False, None)

    def long(self) -> "Array":
        return self.to(torch.int64)

    def reshape(self, *sizes: Int, bound: Sequence[int] | None = None) -> "Array":
        """Without a `bound`, the one size that is not known now is bounded by the array's room."""
        known = math.prod(size for size in sizes if isinstance(size, int) and size > 0)
        bound = bound or [size if isinstance(size, int) and size > 0 else self.room // known for size in sizes]
        return _call("view_copy.out", self.dtype, bound, self, list(sizes))

    def permute(self, *dims: int) -> "Array":
        return _call("permute_copy.out", self.dtype, [self.bound[dim] for dim in dims], self, list(dims))

    def __getitem__(self, index: Any) -> Any:
        """Index the first dim by a slice, a mask, an array of places, or one place, which may count from the end."""
        if isinstance(index, slice):
            is_known = isinstance(index.stop, int) and index.stop > 0
            rows = min(self.bound[0], index.stop) if is_known else self.bound[0]
            return self.narrow(index.start, index.stop, rows)
        if isinstance(index, Array):
            return self._take(index.positions() if index.dtype == torch.bool else index)
        row = _call("select_copy.int_out", self.dtype, self.bound[1:], self, 0, index)
        return row if row.bound else row.item()

    def __setitem__(self, index: "Array | Int", values: "Array | Number | float") -> None:
        """Write in place. The places may not be negative."""
        places = index if isinstance(index, Array) else array([index])
        if not isinstance(values, Array):
            count = places.size if isinstance(index, Array) else 1
            values = full(count, values, self.dtype, places.room)
        operands = [self, OptionalArrays([places]), values.to(self.dtype), False, self]
        current().append(KernelCall(operands, [self], "aten::index_put_"))

    def narrow(self, start: Int | None, stop: Int | None, room: int) -> "Array":
        """Return a slice of the first dim that is known to have at most `room` rows."""
        return _call("slice_copy.Tensor_out", self.dtype, (room, *self.bound[1:]), self, 0, start, stop, 1)

    def _take(self, places: "Array") -> "Array":
        result = Array(self.dtype, (places.room, *self.bound[1:]))
        if self.is_static:
            return _write("index_select.out", result, self, 0, places)
        # The kernel refuses an empty array, even if nothing is taken from it.
        listing, is_empty, end = current(), Label(), Label()
        listing.append(Jump([self.size > 0], label=is_empty))
        _write("index_select.out", result, self, 0, places)
        listing.append(Jump([False], label=end))
        listing.append(is_empty)
        result.set(self)
        listing.append(end)
        return result

    def positions(self) -> "Array":
        """Return the places at which a mask is true."""
        found = _call("nonzero.out", torch.int64, (self.room, 1), self)
        return found.reshape(-1).to(INT)

    def any(self) -> Number:
        return _call("any.all_out", torch.bool, (), self).item()

    def cumsum(self) -> "Array":
        dtype = INT if self.dtype == torch.bool else self.dtype
        return _call("cumsum.out", dtype, self.bound, self, 0, None)

    def argmax(self) -> Any:
        """Return the first place of the largest value, or an array of those of each row. There must be a value."""
        return self._reduce("argmax.out", torch.int64, len(self.bound) - 1)

    def argmin(self) -> Any:
        return self._reduce("argmin.out", torch.int64, len(self.bound) - 1)

    def max(self) -> Any:
        """Return the largest value, or an array of those of each row. There must be a value."""
        return self._reduce("amax.out", self.dtype, [len(self.bound) - 1])

    def min(self) -> Any:
        return self._reduce("amin.out", self.dtype, [len(self.bound) - 1])

    def _reduce(self, kernel: str, dtype: torch.dtype, dim: Any) -> Any:
        result = _call(kernel, dtype, self.bound[:-1], self, dim, False)
        return result if result.bound else result.item()

    def topk(self, count: Int, *, largest: bool = True) -> tuple["Array", "Array"]:
        """Return that number of the largest or smallest values in order, and their places. Ties come in any order."""
        room = min(count, self.room) if isinstance(count, int) else self.room
        results = [Array(self.dtype, [room]), Array(torch.int64, [room])]
        current().append(KernelCall([self, count, 0, largest, True, *results, results], results, "aten::topk.values"))
        return results[0], results[1].to(INT)

    def softmax(self) -> "Array":
        return _call("_softmax.out", self.dtype, self.bound, self, len(self.bound) - 1, False)

    def log_softmax(self) -> "Array":
        return _call("_log_softmax.out", self.dtype, self.bound, self, len(self.bound) - 1, False)

    def sigmoid(self) -> "Array":
        return _call("sigmoid.out", self.dtype, self.bound, self)

    def ceil(self) -> "Array":
        return _call("ceil.out", self.dtype, self.bound, self)

    def abs(self) -> "Array":
        return _call("abs.out", self.dtype, self.bound, self)

    def clamp(self, least: Number | float | None = None, most: Number | float | None = None) -> "Array":
        return _call("clamp.out", self.dtype, self.bound, self, least, most)

    def minimum(self, other: "Array") -> "Array":
        return self._combine("minimum.out", "", other)

    def maximum(self, other: "Array") -> "Array":
        return self._combine("maximum.out", "", other)

    def fill_where(self, mask: "Array", value: Number | float) -> "Array":
        return _call("masked_fill.Scalar_out", self.dtype, self.bound, self, mask, value)

    def _combine(self, with_array: str, with_number: str, other: Any, *more: Any, dtype: Any = None) -> "Array":
        """Call the kernel that suits the other operand. Two arrays get one dtype, since mixed ones are far slower."""
        if not isinstance(other, Array):
            if is_float(other) and not self.dtype.is_floating_point:
                raise TypeError("convert an array of integers before it meets a float")
            return _call(with_number, dtype or self.dtype, self.bound, self, other, *more)
        common, bound = torch.promote_types(self.dtype, other.dtype), tuple(map(max, self.bound, other.bound))
        return _call(with_array, dtype or common, bound, self.to(common), other.to(common), *more)

    def _compare(self, name: str, other: Any) -> "Array":
        return self._combine(f"{name}.Tensor_out", f"{name}.Scalar_out", other, dtype=torch.bool)

    def __add__(self, other: Any) -> "Array":
        return self._combine("add.out", "add.Scalar_out", other, 1)

    def __sub__(self, other: Any) -> "Array":
        return self._combine("sub.out", "sub.Scalar_out", other, 1)

    def __rsub__(self, other: Number | float) -> "Array":
        return self._combine("", "rsub.Scalar_out", other, 1)

    def __mul__(self, other: Any) -> "Array":
        return self._combine("mul.out", "mul.Scalar_out", other)

    def __truediv__(self, other: Any) -> "Array":
        return self._combine("div.out", "div.Scalar_out", other)

    def __mod__(self, other: Any) -> "Array":
        """Neither operand may be negative."""
        return self._combine("remainder.Tensor_out", "remainder.Scalar_out", other)

    def __rshift__(self, other: Any) -> "Array":
        return self._combine("bitwise_right_shift.Tensor_out", "bitwise_right_shift.Tensor_Scalar_out", other)

    def __and__(self, other: Any) -> "Array":
        return self._combine("bitwise_and.Tensor_out", "bitwise_and.Scalar_out", other)

    def __or__(self, other: Any) -> "Array":
        return self._combine("bitwise_or.Tensor_out", "bitwise_or.Scalar_out", other)

    def __invert__(self) -> "Array":
        return _call("bitwise_not.out", self.dtype, self.bound, self)

    def __eq__(self, other: Any) -> "Array":  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: Any) -> "Array":  # type: ignore[override]
        return self._compare("ne", other)

    def __lt__(self, other: Any) -> "Array":
        return self._compare("lt", other)

    def __le__(self, other: Any) -> "Array":
        return self._compare("le", other)

    def __gt__(self, other: Any) -> "Array":
        return self._compare("gt", other)

    def __ge__(self, other: Any) -> "Array":
        return self._compare("ge", other)

    __radd__, __rmul__ = __add__, __mul__


class OptionalArrays(list[Array]):
    """An operand whose type in the kernel's schema is `Tensor?[]`."""


def constant(values: Any, dtype: torch.dtype = INT) -> Array:
    """Return a table that is stored in the file. It can be made before any routine is written, and serve several."""
    data = torch.tensor(np.asarray(values)).to(dtype).contiguous()
    if not data.numel():
        raise ValueError("a constant needs an element, since the runtime gives an empty one no memory")
    return Array(dtype, data.shape, data)


def array(items: Sequence[Number | float], dtype: torch.dtype = INT) -> Array:
    """Return an array of these numbers, which may be known now or only when the routine runs."""
    if not items:
        return empty(dtype)
    if not any(isinstance(item, Number) for item in items):
        return constant(items, dtype)
    return cat(*(full(1, item, dtype) for item in items))


def empty(dtype: torch.dtype = INT) -> Array:
    return full(0, 0, dtype)


def full(size: Int, value: Number | float, dtype: torch.dtype = INT, room: int = 1) -> Array:
    """`room` bounds a size that is not known now."""
    return _call("full.out", dtype, [max(size, 1) if isinstance(size, int) else room], [size], value)


def arange(size: Int, room: int = 1) -> Array:
    """`room` bounds a size that is not known now."""
    return _call("arange.out", INT, [max(size, 1) if isinstance(size, int) else room], size)


def draw_integer(stop: int) -> Number:
    """Return a number from 0 up to `stop`, which the runtime draws from the system's source of entropy."""
    return (_call("rand.out", torch.float64, [1], [1]) * stop).long().item()


def cat(*parts: Array, room: int | None = None) -> Array:
    """Join arrays of one dim, in the dtype of the first. `room` is a tighter bound than the sum of theirs."""
    if len(parts) == 1 and room is None:
        return parts[0]
    dtype, room = parts[0].dtype, room or sum(part.room for part in parts)
    return _call("cat.out", dtype, [room], [part.to(dtype) for part in parts], 0)


def repeat_indices(counts: Array, room: int) -> Array:
    """Return each place of `counts` as often as the count there says."""
    return _call("repeat_interleave.Tensor_out", counts.dtype, [room], counts, None)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose between two numbers by a number, or else by a mask between two arrays, or an array and a number."""
    if isinstance(condition, Number):
        return choose(condition, if_true, if_false)
    if not isinstance(if_true, Array):
        return if_false.fill_where(condition, if_true)
    if not isinstance(if_false, Array):
        return if_true.fill_where(~condition, if_false)
    bound = tuple(map(max, if_true.bound, if_false.bound))
    return _call("where.self_out", if_true.dtype, bound, condition, if_true, if_false.to(if_true.dtype))


def _call(kernel: str, dtype: torch.dtype, bound: Sequence[int], *operands: Any) -> Array:
    return _write(kernel, Array(dtype, bound), *operands)


def _write(kernel: str, result: Array, *operands: Any) -> Array:
    """A kernel takes its result twice, as the argument `out` and as what it returns."""
    current().append(KernelCall([*operands, result, result], [result], f"aten::{kernel}"))
    return result
