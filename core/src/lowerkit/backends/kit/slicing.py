"""Slices, concatenations and padding, for a `Dataflow` whose values may lie in any order.

The functions here work out shapes and orders, and leave out what would do nothing. The backend only emits its kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import ClassVar

import torch

from lowerkit.backends.hookspecs import Int8
from lowerkit.backends.kit.dataflow import Dataflow, Ordered, V
from lowerkit.backends.kit.layouts import INHERITED, REDUCED, heaviest
from lowerkit.backends.kit.rules import Rules, refuse, require, static
from lowerkit.ir.quantized import QParams
from lowerkit.ir.types import Shape, Size, TensorType

aten = torch.ops.aten


class SlicingDataflow(Dataflow[V], ABC):
    """A `Dataflow` with the three kernels that `narrow`, `concat` and `pad` need.

    Each method is given the `shape` of its result, which keeps the order of its operands.
    """

    # Reasons call the backend by this name.
    NAME: ClassVar[str]
    # This is the largest number of operands of a concatenation. A longer one is done in steps.
    MAX_CONCAT: ClassVar[int]

    @abstractmethod
    def emit_slice(self, x: V, dim: int, start: int, shape: Shape) -> V:
        """Emit the part of `x` that begins at `start` along `dim`. If its size is dynamic, it ends where `x` does."""

    @abstractmethod
    def emit_concat(self, parts: Sequence[V], dim: int, shape: Shape, qparams: QParams | None) -> V:
        """Emit the parts joined along `dim`. They all lie in one order, and there may be only one."""

    @abstractmethod
    def emit_pad(self, x: V, amounts: Sequence[tuple[int, int]], fill: float, shape: Shape) -> V:
        """Emit `x` with `fill` before and after each dim. `amounts` has the dims as they lie in memory."""


def narrow(x: V, dim: int, start: int, size: Size) -> V:
    """Return `size` elements along `dim`, from `start` on. A dynamic size must reach the end of the dim."""
    dim %= x.rank
    if size == x.shape[dim]:
        return x
    require(isinstance(size, int) or start + size == x.shape[dim], _cannot_count_back(x), kind="dynamic_size")
    return x.graph.emit_slice(x, dim, start, _resize_dim(x.shape, dim, size))


def concat(parts: Sequence[V], dim: int, qparams: QParams | None = None) -> V:
    """Return the parts joined along `dim`, in the order of the one that would cost most to transpose.

    A backend without float gives the `qparams` of the result, which are passed on to its `emit_concat`.
    """
    graph = parts[0].graph
    limit = graph.MAX_CONCAT
    while len(parts) > limit:
        parts = [concat(parts[start : start + limit], dim, qparams) for start in range(0, len(parts), limit)]
    computed = [part for part in parts if part.data is None]
    lead = heaviest(computed or parts)
    dim %= lead.rank
    shape = _resize_dim(lead.shape, dim, sum(part.shape[dim] for part in parts))
    return graph.emit_concat([part.arranged(lead.order) for part in parts], dim, shape, qparams)


def pad(x: V, amounts: Mapping[int, tuple[int, int]], fill: float) -> V:
    """Return `x` with `fill` added before and after each dim in `amounts`. A negative amount crops."""
    added = [(0, 0)] * x.rank
    for dim, (before, after) in amounts.items():
        kept = x.shape[dim] + min(before, 0) + min(after, 0)
        require(not isinstance(kept, int) or kept > 0, "it crops all that it was given")
        x = narrow(x, dim, max(-before, 0), kept)
        added[dim] = max(before, 0), max(after, 0)
    if all(sides == (0, 0) for sides in added):
        return x
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, added, strict=True))
    return x.graph.emit_pad(x, [added[dim] for dim in x.order], fill, shape)


def add_slicing_rules(
    rule: Rules[V],
    *,
    reshape: Callable[[V, Shape], V] = Ordered.reshaped,
    subsample: Callable[[V, int, int], V] | None = None,
) -> None:
    """Register the rules for `slice`, `select` and `split_with_sizes`, which all come down to `narrow`.

    Args:
        rule: The rules of a backend whose builder is a `SlicingDataflow`.
        reshape: How the backend gives a value another shape.
        subsample: `subsample(x, dim, step)` returns every `step`th element. Without it, a step declines the slice.
    """

    @rule(aten.slice.Tensor, layout=INHERITED, symbolic=["end"], int8=Int8.SHARES_QPARAMS)
    def slice_(x: V, dim: int, start: int | None, _end: Size | None, step: int, *, out: TensorType) -> V:
        count = out.shape[dim]
        require(count != 0, "a tensor is empty")
        covered = narrow(x, dim, _count_from_front(x, dim, start or 0), (count - 1) * step + 1)
        if step == 1 or count == 1:
            return covered
        if subsample is None:
            refuse(f"step={step}: {x.graph.NAME}'s slice has no step")
        return subsample(covered, dim, step)

    @rule(aten.select.int, layout=REDUCED, int8=Int8.SHARES_QPARAMS)
    def select(x: V, dim: int, index: int, *, out: TensorType) -> V:
        return reshape(narrow(x, dim, _count_from_front(x, dim, index), 1), out.shape)

    @rule(aten.split_with_sizes.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
    def split(x: V, sizes: list[int], dim: int) -> list[V | None]:
        starts = accumulate(sizes, initial=0)
        return [narrow(x, dim, start, size) if size else None for start, size in zip(starts, sizes, strict=False)]


def _count_from_front(x: Ordered, dim: int, index: int) -> int:
    """Return where along `dim` an index points that may be negative, as in Python."""
    if index >= 0:
        return index
    return max(static(x.shape[dim], _cannot_count_back(x)) + index, 0)


def _cannot_count_back(x: Ordered) -> str:
    return f"{x.graph.NAME} cannot count back from a dynamic size"


def _resize_dim(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
