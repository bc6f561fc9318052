"""Moving data: reshape, slice, concatenate, pad and broadcast, for values in any order."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerkit.plugin import Shape, Size, dynamic_dims, heaviest, refuse, regrouping, require
from lowerkit_xnnpack.graph import Value, require_float, with_rank

_MAX_CONCAT = 5
# A dim is split or merged by slices only up to this many.
_MAX_SLICES = 64
# XNNPACK cuts a slice short at the end of its dim.
_TO_THE_END = 1 << 30


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    return _regrouped(x, shape) if dynamic_dims(shape) > 1 else x.reshaped(shape)


def unsqueeze(x: Value, dim: int) -> Value:
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def squeeze(x: Value, *dims: int) -> Value:
    dropped = {dim % x.rank for dim in dims}
    return reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dropped])


def narrow(x: Value, dim: int, start: int, size: Size) -> Value:
    """A dynamic `size` must reach the end of the dim."""
    dim %= x.rank
    if size == x.shape[dim]:
        return x
    require(isinstance(size, int) or size + start == x.shape[dim], "XNNPACK cannot count back from a dynamic size")
    axis = x.axis(dim)
    offsets = [start if place == axis else 0 for place in range(x.rank)]
    shape = _with(x.shape, dim, size)
    sizes = [shape[d] if isinstance(shape[d], int) else _TO_THE_END for d in x.order]
    return x.graph.emit(
        "StaticSlice",
        [x],
        shape,
        x.order,
        fold=lambda data: data.narrow(axis, start, size),
        offsets=offsets,
        sizes=sizes,
    )


def every(x: Value, dim: int, step: int) -> Value:
    """Each `step`th element along `dim`, from the first."""
    size = x.shape[dim]
    if step == 1 or size == 1:
        return x
    if not isinstance(size, int):
        refuse(f"a step of {step} along a dynamic dimension")
    count, axis, stored = -(-size // step), x.axis(dim), x.stored_shape
    x = pad(x, {dim: (0, count * step - size)}, 0)
    rows = reshape(x.permute(x.order), (*stored[:axis], count, step, *stored[axis + 1 :]))
    return squeeze(narrow(rows, axis + 1, 0, 1), axis + 1).permute([x.axis(d) for d in range(x.rank)])


def concat(parts: Sequence[Value], dim: int) -> Value:
    while len(parts) > _MAX_CONCAT:
        parts = [concat(parts[start : start + _MAX_CONCAT], dim) for start in range(0, len(parts), _MAX_CONCAT)]
    if len(parts) == 1:
        return parts[0]
    require(parts[0].dtype != torch.int8, "XNNPACK joins int8 tensors only where they stand for floats")
    lead = heaviest([part for part in parts if part.data is None] or parts)
    axis = lead.axis(dim)
    shape = _with(lead.shape, dim, sum(part.shape[dim] for part in parts))
    arranged = [part.arranged(lead.order) for part in parts]
    return lead.graph.emit(
        f"Concatenate{len(parts)}", arranged, shape, lead.order, fold=lambda *data: torch.cat(data, axis), axis=axis
    )


def pad(x: Value, amounts: dict[int, tuple[int, int]], value: float) -> Value:
    """Before and after each dim named. A negative amount crops."""
    for dim, (before, after) in amounts.items():
        x = narrow(x, dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
    grown = [[max(amounts.get(dim, (0, 0))[side], 0) for dim in range(x.rank)] for side in (0, 1)]
    if not any(grown[0] + grown[1]):
        return x
    require_float(x)
    shape = tuple(size + before + after for size, before, after in zip(x.shape, *grown, strict=True))
    pre, post = ([side[dim] for dim in x.order] for side in grown)
    return x.graph.emit(
        "StaticConstantPad", [x], shape, x.order, pre_paddings=pre, post_paddings=post, padding_value=value
    )


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """A multiplication by ones, which is left out if every user broadcasts anyway."""
    small = x = with_rank(x, len(shape))
    for dim, size in enumerate(shape):
        if size != x.shape[dim]:
            if not isinstance(size, int):
                refuse("it broadcasts to a dynamic size, which a delegate is not told")
            x = x * x.graph.full([size if d == dim else 1 for d in range(x.rank)], 1, x.dtype)
    return x if x is small else replace(x, unexpanded=small)


def take(x: Value, dim: int, indices: Sequence[int]) -> Value:
    """The elements at these places along `dim`, as slices of neighbours."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and sum(runs[-1]) == index:
            runs[-1][1] += 1
        else:
            runs.append([index, 1])
    require(0 < len(runs) <= _MAX_SLICES, f"XNNPACK has no gather, and this would take {len(runs)} slices")
    return concat([narrow(x, dim, start, size) for start, size in runs], dim)


def _regrouped(x: Value, shape: Shape) -> Value:
    """A reshape to several dynamic dims, which XNNPACK's own cannot do. Slices and broadcasts leave them alone."""
    groups = regrouping(x.shape, shape)
    changed = [x.shape[dim] for old, new in groups or () if len(old) + len(new) > 2 for dim in old]
    if groups is None or not all(isinstance(size, int) for size in changed):
        refuse("it splits or merges a dynamic dimension beside another, and XNNPACK can infer only one")
    extra = max(len(shape) - x.rank, 0)
    x = with_rank(x, x.rank + extra)
    for old, _ in groups:
        for dim in reversed(old[:-1]):
            x = _restacked(x, dim + extra, old[-1] + extra, x.shape[dim + extra])
    spare = [dim for dim, size in enumerate(x.shape) if size == 1]
    source = {}
    for old, new in groups:
        source[new[-1]] = old[-1] + extra
        for dim in new[:-1]:
            source[dim] = spare.pop(0)
            x = _restacked(x, old[-1] + extra, source[dim], shape[dim])
    kept = [source[dim] if dim in source else spare.pop() for dim in range(len(shape))]
    return _without_leading(x.permute([*spare, *kept]), len(spare))


def _restacked(x: Value, dim: int, onto: int, count: Size) -> Value:
    """Cut `dim` into `count` pieces, and join them along another."""
    assert isinstance(count, int)
    require(count <= _MAX_SLICES, f"beside two dynamic dimensions it would take {count} slices")
    size = x.shape[dim] // count
    assert isinstance(size, int)
    return concat([narrow(x, dim, index * size, size) for index in range(count)], onto)


def _without_leading(x: Value, count: int) -> Value:
    """A global average that drops its two dims is the one node that lowers the rank of any shape."""
    if count % 2:
        x, count = with_rank(x, x.rank + 1), count + 1
    for _ in range(count // 2):
        require_float(x)
        rest = [dim for dim in x.order if dim > 1]
        x = x.arranged((*rest[:-1], 0, 1, rest[-1]))
        x = x.graph.emit("GlobalAvgPooling2d", [x], x.shape[2:], tuple(dim - 2 for dim in rest), flags=0)
    return x


def _with(shape: Shape, dim: int, size: Size) -> Shape:
    return tuple(size if place == dim % len(shape) else old for place, old in enumerate(shape))
