"""Writes indexing as copies of whole rows.

The runtime's kernels for `index`, `index_put`, `gather` and `scatter` work out the place of each element by itself,
which takes 15 to 50 ns. `index_select`, and `index` with a single vector, copy a whole row at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir.types import size_of
from lowerkit.passes.decompositions.registry import aten, fixed, is_large, not_yet_rewritten, rewrite, typical

# From this number of elements on, a row is worth copying as a whole.
WIDE = 8
# Writing by a gather copies the whole tensor twice, which pays if at least one element in this many is written.
_LEAST_WRITTEN = 32
# A backend is given a transposition by itself only from this number of elements on.
_LEAST_TRANSPOSED = 1 << 15
Indices = Sequence[Tensor | None]


def _list_given(indices: Sequence[Any]) -> dict[int, Any]:
    return {dim: index for dim, index in enumerate(indices) if index is not None}


def _read_integer_indices(node: Node) -> dict[int, Tensor]:
    """Return the op's indices by their dims, or none if one is a mask."""
    given = {dim: ir.value(index) for dim, index in _list_given(ir.arguments(node)["indices"]).items()}
    return given if all(index.dtype in (torch.int32, torch.int64) for index in given.values()) else {}


def indexes_adjacent_dims(node: Node) -> bool:
    dims = list(_read_integer_indices(node))
    return bool(dims) and dims[-1] - dims[0] == len(dims) - 1


def _merge_indices(shape: Sequence[Any], given: dict[int, Tensor]) -> Tensor:
    """Return one index into the flattened dims.

    Each index looks up its offset, so that a negative one counts from the back and one out of range is refused.
    """
    places, stride = None, 1
    for dim, index in reversed(given.items()):
        offsets = (torch.arange(shape[dim]) * stride)[index.flatten()].view(index.shape)
        places, stride = offsets if places is None else offsets + places, stride * shape[dim]
    assert places is not None
    return places


def _reads_one_by_one(node: Node) -> bool:
    given = _read_integer_indices(node)
    is_a_vector = [index.dim() for index in given.values()] == [1]
    return bool(given) and not is_a_vector and is_large(node, typical(ir.value(node).numel()))


@rewrite(aten.index.Tensor, when=_reads_one_by_one)
def read_rows(x: Tensor, indices: Indices, *, node: Node) -> Any:
    given, result = _list_given(indices), ir.value(node)
    if len(given) == 1:
        return aten.index(x, [index if index is None else index.flatten() for index in indices]).reshape(result.shape)
    first, last = min(given), max(given)
    if last - first >= len(given):  # The dims of indices that stand apart come first in the result.
        return aten.index(x.movedim(list(given), list(range(len(given)))), list(given.values()))
    if _is_a_grid(list(given.values())):
        # The last dim is copied element by element, so it is indexed when the tensor is smallest.
        growing = [dim for dim in reversed(given) if typical(given[dim].numel()) > typical(x.shape[dim])]
        for dim in (*(dim for dim in given if dim not in growing), *growing):
            x = aten.index(x, [None] * dim + [given[dim].flatten()])
        return x.reshape(result.shape)
    if sum(typical(x.shape[dim]) for dim in given) > typical(result.numel()):
        return NotImplemented
    return x.flatten(first, last).index_select(first, _merge_indices(x.shape, given).flatten()).reshape(result.shape)


def _is_a_grid(indices: Sequence[Tensor]) -> bool:
    """Return whether each index runs along a dim of its own, in order, as those of a resize do."""
    runs_along = [
        [dim for dim in range(-index.dim(), 0) if not (fixed(index.shape[dim]) and index.shape[dim] == 1)]
        for index in indices
    ]
    dims = [dim for found in runs_along for dim in found]
    return all(len(found) <= 1 for found in runs_along) and dims == sorted(set(dims))


def _picks_columns(node: Node) -> bool:
    """Return whether the op picks single elements along the last dim, for many rows."""
    x, result = ir.value(node.all_input_nodes[0]), ir.value(node)
    if node.target is aten.index.Tensor:
        is_last = [(dim, index.dim()) for dim, index in _read_integer_indices(node).items()] == [(x.dim() - 1, 1)]
    else:
        is_last = x.dim() > 0 and ir.arguments(node)["dim"] % x.dim() == x.dim() - 1
    if not is_last or x.dtype != torch.float32 or not fixed(*x.shape, *result.shape):
        return False
    is_dense = 4 * result.numel() >= x.numel() and min(x.numel(), result.numel()) >= _LEAST_TRANSPOSED
    return math.prod(x.shape[:-1]) >= WIDE and is_dense


@rewrite(aten.index_select.default, aten.index.Tensor, when=_picks_columns, needs_backend=True)
def pick_columns_as_rows(x: Tensor, *how: Any) -> Tensor:
    """A backend transposes twice in a fraction of the time that the kernel takes to copy single elements."""
    rows = x.reshape(-1, x.shape[-1]).T
    picked = rows[how[0][-1]] if len(how) == 1 else rows.index_select(0, how[1])
    return picked.T.reshape(*x.shape[:-1], -1)


@rewrite(aten.flip.default, when=is_large)
def flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


def as_table(x: Tensor, indices: Indices, values: Tensor) -> tuple[Tensor, Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Restate an `index_put` with indices of adjacent dims as one that writes rows of a matrix.

    Returns:
        The matrix, the place of each row that is written, those rows, and a function that turns the matrix back.
    """
    given = _list_given(indices)
    first, end, places = min(given), max(given) + 1, _merge_indices(x.shape, given)
    before, after = x.shape[:first], x.shape[end:]
    length, width = math.prod(x.shape[first:end]), math.prod(before) * math.prod(after)
    shape = (*before, *places.shape, *after)
    values = values.reshape(values.shape[-len(shape) :]) if values.dim() > len(shape) else values

    def put_first(tensor: Tensor, count: Any) -> Tensor:
        return tensor.reshape(*before, count, *after).movedim(first, 0).reshape(count, width)

    def restore(table: Tensor) -> Tensor:
        return table.view(length, *before, *after).movedim(0, first).reshape(x.shape)

    return put_first(x, length), places.flatten(), put_first(values.expand(shape), places.numel()), restore


def _write_by_gather(x: Tensor, dim: int, places: Tensor, rows: Tensor) -> Tensor:
    """Of several rows for one place the last is kept."""
    length = x.shape[dim]
    sources = torch.arange(length).scatter(0, places, torch.arange(places.shape[0]) + length)
    return torch.cat([x, rows], dim).index_select(dim, sources)


def _overwrites(node: Node) -> bool:
    x, _, values, accumulates = ir.arguments(node).values()
    is_plain = not accumulates and not ir.state(x) and ir.value(x).dtype == ir.value(values).dtype
    return is_plain and not_yet_rewritten(node) and indexes_adjacent_dims(node)


@rewrite(aten.index_put.default, when=_overwrites)
def write_rows(x: Tensor, indices: Indices, values: Tensor, _accumulates: bool, *, node: Node) -> Any:
    """State is left alone, since the program writes that in place."""
    given = _list_given(indices)
    first, last, places = min(given), max(given), _merge_indices(x.shape, given)
    before, after = x.shape[:first], x.shape[last + 1 :]
    width, shape = typical(math.prod(after)), (*before, *places.shape, *after)
    written = typical(math.prod(shape))
    if ir.data_dependent_sizes(node):  # As into a detector's pooled regions.
        is_worth_it = width >= WIDE**2 and not before and places.dim() == len(given) == 1
        is_worth_it = is_worth_it and values.dim() == x.dim() and not fixed(values.shape[0])
    else:
        is_worth_it = is_large(node, written) and typical(x.numel()) <= min(width, _LEAST_WRITTEN) * 2 * written
        is_worth_it = is_worth_it and width * typical(math.prod(before)) >= WIDE
    if not is_worth_it or values.dim() > len(shape):
        return NotImplemented
    rows = values.expand(shape).reshape(*before, places.numel(), *after)
    return _write_by_gather(x.flatten(first, last), first, places.flatten(), rows).view(x.shape)


def is_row_index(node: Node) -> bool:
    """Return whether the index of a gather or a scatter is the same all along each wide row behind its dim."""
    named = ir.arguments(node)
    x, index = ir.value(named["self"]), named["index"]
    if not x.dim() or ir.value(index).dim() != x.dim() or not is_large(node, typical(ir.value(index).numel())):
        return False
    row = range(named["dim"] % x.dim() + 1, x.dim())
    is_whole = all(fixed(x.shape[d], ir.value(index).shape[d]) and x.shape[d] == ir.value(index).shape[d] for d in row)
    return is_whole and math.prod(x.shape[d] for d in row) >= WIDE and all(_is_repeated(index, d) for d in row)


def _is_repeated(index: Node, dim: int) -> bool:
    if (data := ir.constant(index)) is not None:
        return bool((data == data.narrow(dim, 0, 1)).all())
    if index.target not in (aten.expand.default, aten.repeat.default):
        return False
    source, from_the_back = ir.value(index.all_input_nodes[0]), dim - ir.value(index).dim()
    return source.dim() < -from_the_back or (fixed(size := source.shape[from_the_back]) and size == 1)


def list_row_places(shape: Sequence[Any], dim: int, index: Tensor) -> Tensor:
    """Return the places that a gather's or a scatter's index names among the first dims, which have this shape."""
    for behind in range(len(shape), index.dim()):
        index = index.narrow(behind, 0, 1)
    index = index.reshape(index.shape[: len(shape)]).long()
    if len(shape) == 1:
        return index
    strides = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    # Unlike a product, this refuses an index that is out of range.
    places = (torch.arange(shape[dim]) * strides[dim]).index_select(0, index.flatten()).view(index.shape)
    for d in set(range(len(shape))) - {dim}:
        places = places + (torch.arange(index.shape[d]) * strides[d]).view(-1, *[1] * (len(shape) - 1 - d))
    return places.flatten()


def crop(source: Tensor, shape: Sequence[Any]) -> Tensor:
    """Return the part of a scatter's source that its index covers. A slice would ask how two dynamic sizes compare."""
    for dim, size in enumerate(shape):
        if size_of(size) != size_of(source.shape[dim]):
            is_fixed = fixed(size, source.shape[dim])
            source = source.narrow(dim, 0, size) if is_fixed else source.index_select(dim, torch.arange(size))
    return source


@rewrite(aten.gather.default, when=is_row_index)
def gather_rows(x: Tensor, dim: int, index: Tensor, _sparse_gradient: bool) -> Tensor:
    dim %= x.dim()
    return x.flatten(0, dim).index_select(0, list_row_places(x.shape[: dim + 1], dim, index)).view(index.shape)


@rewrite(aten.scatter.src, when=is_row_index)
def scatter_rows(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if typical(x.numel()) > _LEAST_WRITTEN * typical(index.numel()):
        return NotImplemented
    dim %= x.dim()
    rows = crop(source, index.shape).flatten(0, dim)
    return _write_by_gather(x.flatten(0, dim), 0, list_row_places(x.shape[: dim + 1], dim, index), rows).view(x.shape)
