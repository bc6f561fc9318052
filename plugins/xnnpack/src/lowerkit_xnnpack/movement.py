"""Reshapes, broadcasts, strides and gathers, which XNNPACK has in part or not at all, for values in any order."""

from collections.abc import Sequence
from dataclasses import replace

from lowerkit.plugin import Shape, Size, concat, dynamic_dims, narrow, pad, refuse, regrouping, require
from lowerkit_xnnpack.graph import XnnValue, require_float, with_rank

# A dim is split or merged by slices only up to this many.
_MAX_SLICES = 64


def reshape(x: XnnValue, shape: Sequence[Size]) -> XnnValue:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    return _reshape_by_slices(x, shape) if dynamic_dims(shape) > 1 else x.reshaped(shape)


def unsqueeze(x: XnnValue, dim: int) -> XnnValue:
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def squeeze(x: XnnValue, *dims: int) -> XnnValue:
    dropped = {dim % x.rank for dim in dims}
    return reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dropped])


def subsample(x: XnnValue, dim: int, step: int) -> XnnValue:
    """Return each `step`th element along `dim`, from the first."""
    size = x.shape[dim]
    if step == 1 or size == 1:
        return x
    if not isinstance(size, int):
        refuse(f"a step of {step} along a dynamic dimension", kind="dynamic_size")
    count, axis, stored = -(-size // step), x.axis(dim), x.stored_shape
    x = pad(x, {dim: (0, count * step - size)}, 0)
    rows = reshape(x.permute(x.order), (*stored[:axis], count, step, *stored[axis + 1 :]))
    return squeeze(narrow(rows, axis + 1, 0, 1), axis + 1).permute([x.axis(d) for d in range(x.rank)])


def expand(x: XnnValue, shape: Sequence[Size]) -> XnnValue:
    """Broadcast by a multiplication with ones, which is left out if every user broadcasts anyway."""
    x = with_rank(x, len(shape))
    source = x
    for dim, size in enumerate(shape):
        if size != x.shape[dim]:
            if not isinstance(size, int):
                refuse("it broadcasts to a dynamic size, which a delegate is not told", kind="dynamic_size")
            x = x * x.graph.full([size if d == dim else 1 for d in range(x.rank)], 1, x.dtype)
    return x if x is source else replace(x, unexpanded=source)


def take(x: XnnValue, dim: int, indices: Sequence[int]) -> XnnValue:
    """Return the elements at these indices along `dim`. Each run of neighbours takes one slice."""
    runs: list[range] = []
    for index in indices:
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    require(0 < len(runs) <= _MAX_SLICES, f"XNNPACK has no gather, and this would take {len(runs)} slices")
    return concat([narrow(x, dim, run.start, len(run)) for run in runs], dim)


def _reshape_by_slices(x: XnnValue, shape: Shape) -> XnnValue:
    """Reshape to several dynamic dims, which XNNPACK's own reshape cannot do.

    Slices and broadcasts leave dynamic dims alone. So each group of fixed dims is merged into its last one by cutting
    and joining, and then split in the same way onto dims of size 1.
    """
    groups = regrouping(x.shape, shape)
    changed = [x.shape[dim] for old, new in groups or () if len(old) + len(new) > 2 for dim in old]
    if groups is None or not all(isinstance(size, int) for size in changed):
        refuse(
            "it splits or merges a dynamic dimension beside another, and XNNPACK can infer only one",
            kind="dynamic_size",
        )
    extra = max(len(shape) - x.rank, 0)
    x = with_rank(x, x.rank + extra)
    for old, _ in groups:
        for dim in reversed(old[:-1]):
            x = _restack(x, dim + extra, old[-1] + extra, x.shape[dim + extra])
    spare = [dim for dim, size in enumerate(x.shape) if size == 1]
    source = {}
    for old, new in groups:
        source[new[-1]] = old[-1] + extra
        for dim in new[:-1]:
            source[dim] = spare.pop(0)
            x = _restack(x, old[-1] + extra, source[dim], shape[dim])
    kept = [source[dim] if dim in source else spare.pop() for dim in range(len(shape))]
    return _drop_leading_dims(x.permute([*spare, *kept]), len(spare))


def _restack(x: XnnValue, dim: int, onto: int, count: Size) -> XnnValue:
    """Cut `dim` into `count` pieces, and join them along another."""
    assert isinstance(count, int)
    require(count <= _MAX_SLICES, f"beside two dynamic dimensions it would take {count} slices", kind="dynamic_size")
    size = x.shape[dim] // count
    assert isinstance(size, int)
    return concat([narrow(x, dim, index * size, size) for index in range(count)], onto)


def _drop_leading_dims(x: XnnValue, count: int) -> XnnValue:
    """Drop leading dims of size 1. A global average is the one node that lowers the rank of any shape, by two."""
    if count % 2:
        x, count = with_rank(x, x.rank + 1), count + 1
    for _ in range(count // 2):
        require_float(x)
        rest = [dim for dim in x.order if dim > 1]
        x = x.arranged((*rest[:-1], 0, 1, rest[-1]))
        x = x.graph.emit("GlobalAvgPooling2d", [x], x.shape[2:], tuple(dim - 2 for dim in rest), flags=0)
    return x
