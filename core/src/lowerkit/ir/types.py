"""Tensor types as a backend's rules see them: sizes that may be symbolic, and an order in memory."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node

from lowerkit.ir.quantized import QParams
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import FloorDiv


@dataclass(frozen=True)
class Symbolic:
    """A size that is known only at run time.

    Unlike a SymInt it cannot be ordered or turned into an int, so a rule cannot fix it to the
    example's size by accident. Two are equal if they are the same expression.
    """

    expr: sympy.Expr
    example: int = field(compare=False)

    def __add__(self, other: "Size") -> "Size":
        return _combine(operator.add, operator.add, self, other)

    def __sub__(self, other: "Size") -> "Size":
        return _combine(operator.sub, operator.sub, self, other)

    def __rsub__(self, other: "Size") -> "Size":
        return _combine(operator.sub, operator.sub, other, self)

    def __mul__(self, other: "Size") -> "Size":
        return _combine(operator.mul, operator.mul, self, other)

    def __floordiv__(self, other: "Size") -> "Size":
        return _combine(FloorDiv, operator.floordiv, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return "dynamic"


# The length of one dim, which is `Symbolic` if it is dynamic.
Size: TypeAlias = int | Symbolic
# The size of each dim, in PyTorch's order.
Shape: TypeAlias = tuple[Size, ...]
# An order lists the dims of a tensor from outermost to innermost in memory. NHWC is (0, 2, 3, 1).
Order: TypeAlias = tuple[int, ...]
# Formats hold the order of each node whose result is not contiguous.
Formats: TypeAlias = dict[Node, Order]


@dataclass(frozen=True)
class TensorType:
    """The shape, dtype and order in memory of a tensor. `shape` is always PyTorch's, whatever the `order`."""

    shape: Shape
    dtype: torch.dtype
    order: Order
    # `Int8Rules` sets this on a partition's inputs and on a rule's `out`.
    qparams: QParams | None = field(default=None, kw_only=True)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def stored_shape(self) -> Shape:
        """The sizes in the order in which the dims lie in memory."""
        return tuple(self.shape[dim] for dim in self.order)

    def axis(self, dim: int) -> int:
        """Return where PyTorch's `dim` lies in memory."""
        return self.order.index(dim % self.rank)

    def is_static(self, *dims: int) -> bool:
        """Return whether these dims, or all of them, have a fixed size."""
        return all(isinstance(self.shape[dim], int) for dim in dims or range(self.rank))


def contiguous(rank: int) -> Order:
    """Return PyTorch's usual order, with the last dim innermost."""
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    """Return the order with dim 1 innermost, such as NHWC."""
    return (0, *range(2, rank), 1) if rank > 2 else contiguous(rank)


def example(size: Size) -> int:
    """Return the size in the example call."""
    return size.example if isinstance(size, Symbolic) else size


def product(sizes: Sequence[Size]) -> Size:
    """Return the product of sizes, any of which may be symbolic."""
    result: Size = math.prod(sizes)
    return result


def dynamic_dims(shape: Shape) -> int:
    """Return how many of the sizes are symbolic."""
    return sum(isinstance(size, Symbolic) for size in shape)


def broadcast(a: Shape, b: Shape) -> Shape:
    """Return the shape that PyTorch broadcasts the two to."""
    rank = max(len(a), len(b))
    pairs = zip(*((1,) * (rank - len(shape)) + shape for shape in (a, b)), strict=True)
    return tuple(n if m == 1 else m for m, n in pairs)


def size_of(size: Any) -> Any:
    """Return a SymInt as a Size, and anything else as it is."""
    if not isinstance(size, torch.SymInt):
        return size
    return _size(size.node.expr, size.node.hint or _make_up_example(size))


def _make_up_example(size: torch.SymInt) -> int:
    """A size that depends on data has no example, so take the one with its symbols at their largest."""
    env = size.node.shape_env
    values = symbols.read_examples(env)
    for symbol in size.node.expr.free_symbols - set(values):
        largest = symbols.find_bounds(symbol, env)[1]
        values[symbol] = sympy.Integer(largest if math.isfinite(largest) else 2)
    return max(int(size.node.expr.xreplace(values)), 1)


def type_of(tensor: torch.Tensor, order: Order | None = None) -> TensorType:
    return TensorType(tuple(map(size_of, tensor.shape)), tensor.dtype, order or contiguous(tensor.dim()))


def regrouping(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Describe a reshape as runs of dims that hold the same elements, leaving out dims of size 1.

    (2, 12) to (2, 3, 4) is [([0], [0]), ([1], [1, 2])]. The result is None if symbolic sizes hide the runs.
    """
    left, right = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while left and right:
        runs = ((i, j) for i in range(1, len(left) + 1) for j in range(1, len(right) + 1))
        for i, j in runs:
            if product([old[dim] for dim in left[:i]]) == product([new[dim] for dim in right[:j]]):
                groups.append((left[:i], right[:j]))
                left, right = left[i:], right[j:]
                break
        else:
            return None
    return None if left or right else groups


def _size(expr: sympy.Expr, example: int) -> Size:
    return int(expr) if expr.is_Integer else Symbolic(expr, example)


def _combine(symbolic: Callable[..., Any], concrete: Callable[[int, int], int], a: Size, b: Size) -> Size:
    exprs = (size.expr if isinstance(size, Symbolic) else sympy.Integer(size) for size in (a, b))
    return _size(symbolic(*exprs), concrete(example(a), example(b)))
