"""Large weights that are computed whenever they are read, and never kept.

A model in float32 takes twice the memory of its checkpoint, and each scaled or rounded copy of it as much again. But
each of those is a cheap function of something smaller. A `LazyTensor` holds that function, and behaves as the tensor
that it stands for. So passes, backends and the model's own code need not know of it.

A view of a lazy tensor is lazy too. A matrix product reads it in blocks, and a lookup reads only its own rows. Any
other op computes the tensor for that one use. It cannot be written to.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lowerkit.upstream.pytorch import Op, make_wrapper_tensor, multiply_by_transpose, pytree, schema, untraced

aten = torch.ops.aten
# A tensor with fewer elements than this is computed at once, since it would cost more time than it saves memory.
SMALLEST_LAZY = 1 << 18
# A block has about this number of elements. It then stays in the CPU's cache between being computed and being read.
BLOCK_ELEMENTS = 1 << 19
# These pick some indices of a tensor's first dim.
Rows: TypeAlias = slice | Tensor
# No memory has these addresses, and no weight is as large as the distance between two.
_ADDRESSES = itertools.count(1 << 62, 1 << 40)


@dataclass(frozen=True, eq=False)
class RowSource:
    """What a lazy tensor and all its views read.

    Attributes:
        compute_rows: It returns these indices of the first dim.
        quantized: The `QuantizedWeight` whose floats these are, if there is one.
        address: Where it pretends to lie, for code that tells tensors apart by their `data_ptr`.
    """

    shape: torch.Size
    compute_rows: Callable[[Rows], Tensor]
    quantized: Any = None
    address: int = field(default_factory=_ADDRESSES.__next__)

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])


class LazyTensor(Tensor):
    """A view of a `RowSource`, whose strides and offset are as if all of that lay contiguously in memory."""

    source: RowSource

    def __new__(cls, source: RowSource, like: Tensor) -> "LazyTensor":
        """`like` has the dtype, the shape, the strides and the offset."""
        tensor: LazyTensor = make_wrapper_tensor(cls, like)
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Op, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view and isinstance(args[0], LazyTensor) and op is not aten.view.dtype:
            return _view(op, args, kwargs)
        if (in_parts := _IN_PARTS.get(op)) and (result := in_parts(*args, **kwargs)) is not None:
            return result
        if schema(op).is_mutable and isinstance(args[0], LazyTensor):
            raise RuntimeError(f"{op} writes to a weight that lowerkit keeps in its checkpoint or in fewer bits")
        args, kwargs = pytree.tree_map_only(LazyTensor, materialize, (args, kwargs))
        return op(*args, **kwargs)

    def data_ptr(self) -> int:
        return self.source.address + int(self.storage_offset()) * self.element_size()

    # These methods read a tensor's memory without any op.
    def numpy(self, *, force: bool = False) -> Any:
        return materialize(self).numpy(force=force)

    def tolist(self) -> Any:
        return materialize(self).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialize(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self  # It never changes.

    def __repr__(self, **_options: Any) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"


def make_lazy(
    shape: Sequence[int], dtype: torch.dtype, compute_rows: Callable[[Rows], Tensor], quantized: Any = None
) -> Tensor:
    """Return the tensor that has these rows, as for `RowSource`. A small one is plain, unless it is `quantized`."""
    if not quantized and (len(shape) < 2 or math.prod(shape) < max(SMALLEST_LAZY, 1)):
        return compute_rows(slice(None))
    with untraced():
        return LazyTensor(RowSource(torch.Size(shape), compute_rows, quantized), _make_meta(shape, dtype))


def widen(data: Tensor) -> Tensor:
    """Return a tensor of any float dtype in float32."""
    if data.dtype == torch.float32 or data.dim() < 2:
        return data.float()
    if is_transposed(data):
        return widen(data.t()).t()
    if not data.is_contiguous():  # Its layout may matter, as that of a channels-last filter does.
        return data.float()
    return make_lazy(data.shape, torch.float32, lambda rows: read_rows(data, rows).float())


def multiply(data: Tensor, factors: Tensor) -> Tensor:
    """Return the product in the dtype of `data`."""
    if torch.broadcast_shapes(data.shape, factors.shape) != data.shape or data.dim() != 2:
        return (data * factors).to(data.dtype)
    factors = factors.expand(data.shape)
    if is_transposed(data):
        return multiply(data.t(), factors.t()).t()
    return make_lazy(data.shape, data.dtype, lambda rows: (read_rows(data, rows) * factors[rows]).to(data.dtype))


def materialize(data: Tensor) -> Tensor:
    """Return a plain tensor with the same values. Of a lazy one's source, only the rows that it sees are computed."""
    if not isinstance(data, LazyTensor):
        return data
    with untraced(), torch.no_grad():
        if not data.numel():
            return torch.empty(data.shape, dtype=data.dtype)
        start, row_size = int(data.storage_offset()), data.source.row_size
        last = start + sum((size - 1) * stride for size, stride in zip(data.shape, data.stride(), strict=True))
        rows = data.source.compute_rows(slice(start // row_size, last // row_size + 1)).contiguous()
        return rows.as_strided(data.shape, data.stride(), rows.storage_offset() + start % row_size)


def read_rows(data: Tensor, rows: Rows) -> Tensor:
    """Return `data[rows]` as a plain tensor. It may be a view of `data`."""
    if isinstance(data, LazyTensor) and is_whole(data):
        return data.source.compute_rows(rows)
    return materialize(data[rows])


def list_blocks(data: Tensor, elements: int = 0) -> list[slice]:
    """Divide the first dim into blocks of about this number of elements, which by default is `BLOCK_ELEMENTS`."""
    elements = elements or BLOCK_ELEMENTS
    if isinstance(data, LazyTensor):
        # Each block would compute all rows of the source that it touches.
        touches_all = data.stride(0) < max(data.stride())
        elements = max(elements, data.numel() if touches_all else data.source.row_size)
    count = max(elements * len(data) // max(data.numel(), 1), 1)
    return [slice(start, start + count) for start in range(0, max(len(data), 1), count)]


def read_blocks(data: Tensor, elements: int = 0) -> Iterator[Tensor]:
    """Yield plain tensors whose concatenation is `data`. `elements` is as for `list_blocks`."""
    if not data.dim():
        yield materialize(data)
        return
    for rows in list_blocks(data, elements):
        yield read_rows(data, rows)


def map_blocks(function: Callable[[Tensor], Tensor], data: Tensor, elements: int = 0) -> Tensor:
    """Return the result of a function that treats each row by itself. `elements` is as for `list_blocks`."""
    # The parts go straight into the result. Kept between the freed blocks, they would stop those from being reused.
    result = None
    for rows in list_blocks(data, elements):
        part = function(read_rows(data, rows))
        if result is None:
            result = part.new_empty(len(data), *part.shape[1:])
        result[rows] = part
    assert result is not None
    return result


def is_whole(data: LazyTensor) -> bool:
    """Return whether the tensor is its source, and no other view of that."""
    return data.shape == data.source.shape and data.is_contiguous()


def is_transposed(data: Tensor) -> bool:
    """Return whether the tensor is a matrix whose columns lie contiguously, and not its rows."""
    return data.dim() == 2 and not data.is_contiguous() and data.t().is_contiguous()


def _make_meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _view(op: Op, args: Any, kwargs: Any) -> Any:
    """Have torch work out the strides of the views, on a tensor that has no data."""
    data, *rest = args
    with untraced(), torch.inference_mode(data.is_inference()):
        like = _make_meta(data.source.shape, data.dtype).as_strided(data.shape, data.stride(), data.storage_offset())
        views = op(like, *rest, **kwargs)
        return pytree.tree_map_only(Tensor, lambda view: LazyTensor(data.source, view), views)


def _multiply_in_blocks(x: Tensor, weight: Tensor) -> Tensor | None:
    """Return the matrix product with a weight that is lazy."""
    if not isinstance(weight, LazyTensor) or not weight.numel():
        return None
    x = materialize(x).contiguous()
    product = x.new_zeros(len(x), weight.shape[1])
    if weight.stride(0) == 1:  # It is transposed, as that of a linear layer is.
        by_output = weight.t()
        for rows in list_blocks(by_output):
            product[:, rows] = multiply_by_transpose(x, read_rows(by_output, rows))
    else:
        for rows in list_blocks(weight):
            product.addmm_(x[:, rows], read_rows(weight, rows))
    return product


def _multiply_and_add(bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Tensor | None:
    product = None if factors else _multiply_in_blocks(x, weight)
    return None if product is None else product.add_(materialize(bias))


def _multiply_batches(x: Tensor, weights: Tensor) -> Tensor | None:
    """torch makes a batch of one weight, if the rows that a linear layer gets are not contiguous."""
    if not len(weights) or (len(weights) > 1 and weights.stride(0)):
        return None
    product = _multiply_in_blocks(x.flatten(0, 1), weights[0])
    return None if product is None else product.unflatten(0, x.shape[:2])


def _look_up(table: Tensor, ids: Tensor, *_for_training: Any) -> Tensor | None:
    if not (isinstance(table, LazyTensor) and is_whole(table)) or not ids.numel():
        return None
    if ids.min() < 0 or ids.max() >= len(table):
        raise IndexError("index out of range in self")
    return table.source.compute_rows(ids.flatten().long()).reshape(*ids.shape, -1)


def _reduce(op: Op, data: Tensor, dims: Sequence[int] = (), keepdim: bool = False, **options: Any) -> Tensor | None:
    """Return the sum or an extreme of all elements, as that of the blocks' own."""
    if dims or keepdim or options or not data.dim():
        return None
    blocks = read_blocks(data.t() if is_transposed(data) else data)
    result: Tensor = op(torch.stack([op(block) for block in blocks]))
    return result


def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """transformers stacks the matrices of a mixture of experts while it loads them."""
    if dim or not _are_lazy_and_alike(parts):
        return None
    places = torch.arange(len(parts))

    def compute_rows(rows: Rows) -> Tensor:
        return torch.stack([materialize(parts[place]) for place in places[rows].tolist()])

    return make_lazy((len(parts), *parts[0].shape), parts[0].dtype, compute_rows)


def _concatenate(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """It then joins two such stacks along a later dim."""
    if not _are_lazy_and_alike(parts) or not dim % parts[0].dim():
        return None
    shape = list(parts[0].shape)
    shape[dim] *= len(parts)
    return make_lazy(shape, parts[0].dtype, lambda rows: torch.cat([read_rows(part, rows) for part in parts], dim))


def _are_lazy_and_alike(parts: Sequence[Tensor]) -> bool:
    return all(isinstance(x, LazyTensor) and (x.shape, x.dtype) == (parts[0].shape, parts[0].dtype) for x in parts)


# These compute an op without all of a lazy operand at once. Each returns None for operands that it cannot help with.
_IN_PARTS: dict[Op, Callable[..., Tensor | None]] = {
    aten.mm.default: _multiply_in_blocks,
    aten.addmm.default: _multiply_and_add,
    aten.bmm.default: _multiply_batches,
    aten.embedding.default: _look_up,
    **{op: partial(_reduce, op) for op in (aten.amax.default, aten.amin.default, aten.sum.default)},
    aten.stack.default: _stack,
    aten.cat.default: _concatenate,
}
