"""Traces sparse tensors, which ExecuTorch lacks, as dense ones whose entries are remembered.

Almost any op gives the right values on the dense tensor. A matrix product and the ops that lead up to one read only the
entries, so their time and memory grow with the number of those, and the dense tensor is then dropped as dead code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.frontend.known_values import outside_the_trace
from lowerkit.upstream.exporting import outside_function_modes
from lowerkit.upstream.pytorch import is_fake, pytree, read_sparse_entries, registered_in

_LAYOUTS = {
    "to_sparse": torch.sparse_coo,
    "to_sparse_coo": torch.sparse_coo,
    "to_sparse_csr": torch.sparse_csr,
    "to_sparse_csc": torch.sparse_csc,
}
_PRODUCTS = frozenset("__matmul__ _sparse_mm matmul mm mv spmm".split())
# These act on each value alone, and leave 0 as it is. The second kind need the values of one place added up first.
_LINEAR = frozenset("__neg__ __truediv__ clone cpu detach div double float neg to type_as".split())
_NOT_LINEAR = frozenset("__abs__ __pow__ abs bfloat16 bool half long pow relu sqrt square tanh".split())
_READING_ENTRIES = frozenset("_indices _nnz _values col_indices crow_indices indices values".split())


@dataclass(frozen=True)
class _Entries:
    """The places and the values of a sparse tensor. Values with the same place add up."""

    # This has a row for each sparse dim, and a column for each value.
    indices: Tensor
    values: Tensor
    shape: Sequence[Any]
    layout: torch.layout = torch.sparse_coo
    # Whether the places are distinct, and in row-major order.
    is_coalesced: bool = False

    def coalesce(self) -> "_Entries":
        if self.is_coalesced:
            return self
        indices, places = _merge_places(self.indices, self.shape)
        values = self.values.new_zeros(indices.shape[1], *self.values.shape[1:]).index_add(0, places, self.values)
        return replace(self, indices=indices, values=values, is_coalesced=True)

    def transpose(self) -> "_Entries":
        layout = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}.get(self.layout, self.layout)
        return _Entries(self.indices.flip(0), self.values, self.shape[::-1], layout)

    def multiply(self, x: Tensor) -> Tensor:
        """Return the product of this matrix with a dense matrix or vector."""
        terms = x.index_select(0, self.indices[1]) * self.values.reshape(-1, *[1] * (x.dim() - 1))
        return terms.new_zeros(self.shape[0], *x.shape[1:]).index_add(0, self.indices[0], terms)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and self.values.dim() == 1


def hide_sparse_tensors(model: nn.Module) -> None:
    """Turn sparse parameters and buffers into attributes, which export leaves real. The caller restores the model."""
    for module in model.modules():
        for table in registered_in(module):
            for name in [name for name, held in table.items() if _is_sparse(held)]:
                vars(module)[name] = table.pop(name)


def require_no_sparse_tensors(program: ExportedProgram) -> None:
    """Refuse a program that the user has exported with sparse tensors in it."""
    values = ir.tensors([ir.value(node) for node in program.graph.nodes if node.op != "output"])
    if any(x.layout != torch.strided for x in values):
        raise LowerkitError(
            "it has a sparse tensor, which ExecuTorch lacks. Give lower the module, and not its export."
        )


class SparseTracer:
    """Serves one trace."""

    def __init__(self) -> None:
        # By the id of each tensor that stands for a sparse one, this has the tensor and, if known, its entries.
        self._entries: dict[int, tuple[Tensor, _Entries | None]] = {}
        # By the id of each real sparse tensor, this has that tensor and the one that stands for it.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Trace a function that makes or takes a sparse tensor. For any other, return NotImplemented."""
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name in _CONSTRUCTORS:
            return self._make(_CONSTRUCTORS[name](*args, **kwargs))
        operands = ir.tensors((args, kwargs))
        if not any(id(x) in self._entries or _is_sparse(x) for x in operands):
            return self._make(_find_entries(args[0], _LAYOUTS[name])) if name in _LAYOUTS else NotImplemented
        args, kwargs = pytree.tree_map_only(Tensor, self._stand_in_for, (args, kwargs))
        if name.endswith("_") and not name.endswith("__") and id(args[0]) in self._entries:
            raise LowerkitError(
                f"it changes a sparse tensor in place with {name}. Use the form without the underscore."
            )
        result = self._multiply(name, args, kwargs)
        if result is NotImplemented and args and (entries := self._get_entries(args[0])):
            result = self._call_on_entries(name, function, entries, args[1:], kwargs)
        return self._call_on_dense(name, function, args, kwargs) if result is NotImplemented else result

    def require_dense(self, outputs: Any) -> None:
        if any(id(x) in self._entries or _is_sparse(x) for x in ir.tensors(outputs)):
            raise LowerkitError(
                "it returns a sparse tensor, which ExecuTorch lacks. Return its to_dense(), or its indices and values."
            )

    def _get_entries(self, x: Any) -> _Entries | None:
        return self._entries.get(id(x), (x, None))[1]

    def _make(self, entries: _Entries) -> Tensor:
        zeros = torch.zeros(list(entries.shape), dtype=entries.values.dtype)
        dense = zeros.index_put(entries.indices.unbind(), entries.values, accumulate=True)
        self._entries[id(dense)] = dense, entries
        return dense

    def _stand_in_for(self, x: Tensor) -> Tensor:
        if not _is_sparse(x):
            return x
        if id(x) not in self._stand_ins:
            with outside_the_trace():
                indices, values, is_coalesced = read_sparse_entries(x)
                entries = _Entries(indices, values, x.shape, x.layout, is_coalesced)
            self._stand_ins[id(x)] = x, self._make(entries)
        return self._stand_ins[id(x)][1]

    def _multiply(self, name: str, args: Any, kwargs: Any) -> Any:
        """Trace a product that has one sparse operand, or return NotImplemented."""
        if name in ("addmm", "_sparse_addmm") and len(args) == 3:
            product = self._multiply("mm", args[1:], {})
            if product is not NotImplemented:
                return kwargs.get("beta", 1) * args[0] + kwargs.get("alpha", 1) * product
        if len(args) != 2 or kwargs or sum(id(x) in self._entries for x in args) != 1:
            return NotImplemented
        left, right = map(self._get_entries, args)
        if name in _PRODUCTS and left and left.is_matrix and args[1].dim() <= 2:
            return left.multiply(args[1])
        if name in _PRODUCTS and right and right.is_matrix and args[0].dim() <= 2:
            return right.transpose().multiply(args[0].t()).t()
        if name in ("__mul__", "__rmul__", "mul") and (entries := left or right):
            factor = args[1] if left else args[0]
            if isinstance(factor, Tensor) and factor.dim():
                entries = replace(entries, shape=torch.broadcast_shapes(entries.shape, factor.shape))
                if entries.shape != args[0 if left else 1].shape:
                    return NotImplemented
                factor = factor.expand(entries.shape)[entries.indices.unbind()]
            return self._make(replace(entries, values=entries.values * factor))
        return NotImplemented

    def _call_on_entries(self, name: str, function: Any, entries: _Entries, args: Any, kwargs: Any) -> Any:
        """Trace a function whose first operand has these entries, or return NotImplemented."""
        if name in _READING_ENTRIES:
            return _read_entries(name, entries)
        if name in ("layout", "is_sparse", "is_sparse_csr", "is_coalesced"):
            is_coo, is_csr = entries.layout == torch.sparse_coo, entries.layout == torch.sparse_csr
            return {"layout": entries.layout, "is_sparse": is_coo, "is_sparse_csr": is_csr}.get(
                name, entries.is_coalesced
            )
        if name == "coalesce":
            return self._make(entries.coalesce())
        if name in _LAYOUTS:
            return self._make(replace(entries, layout=_LAYOUTS[name]))
        if name in _LINEAR or name in _NOT_LINEAR:
            entries = entries if name in _LINEAR else entries.coalesce()
            return self._make(replace(entries, values=function(entries.values, *args, **kwargs)))
        if not entries.is_matrix:
            return NotImplemented
        if name in ("t", "T", "mT") or (name == "transpose" and len({dim % 2 for dim in args}) == 2):
            return self._make(entries.transpose())
        if name in ("__add__", "add") and len(args) == 1 and not kwargs and (other := self._get_entries(args[0])):
            indices, values = torch.cat([entries.indices, other.indices], 1), torch.cat([entries.values, other.values])
            return self._make(_Entries(indices, values, entries.shape, entries.layout))
        dim = next(iter([*args, *kwargs.values()]), None) if len(args) + len(kwargs) == 1 else None
        dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
        if name in ("_sparse_sum", "sum") and isinstance(dim, int):
            kept = 1 - dim % 2
            return self._make(_Entries(entries.indices[kept : kept + 1], entries.values, [entries.shape[kept]]))
        if name in ("_sparse_softmax", "_sparse_log_softmax") and isinstance(dim, int):
            entries = entries.coalesce()
            logs = _log_softmax(entries.values, entries.indices[1 - dim % 2], entries.shape[1 - dim % 2])
            return self._make(replace(entries, values=logs if "log" in name else logs.exp()))
        return NotImplemented

    def _call_on_dense(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if name in _READING_ENTRIES or "softmax" in name or (name == "_sparse_mm" and len(args) + len(kwargs) > 2):
            raise LowerkitError(
                f"lowerkit cannot follow {name.removeprefix('_sparse_')} of this sparse tensor. Call to_dense() on it "
                "first, or write the step on its indices and values, with index_select and index_add."
            )
        if name == "to_dense":
            return args[0].to(*args[1:], dtype=kwargs.get("dtype"), copy=True)
        if name == "coalesce" or name in _LAYOUTS:
            return args[0]
        dense_forms: Any = {"_sparse_mm": torch.mm, "_sparse_addmm": torch.addmm, "_sparse_sum": torch.sum}
        result = dense_forms.get(name, function)(*args, **kwargs)
        # PyTorch's result is sparse if all the operands are.
        if isinstance(result, Tensor) and result.dim() and all(id(x) in self._entries for x in ir.tensors(args)):
            self._entries.setdefault(id(result), (result, None))
        return result


def _is_sparse(x: Any) -> bool:
    """Return whether this is a real sparse tensor."""
    with outside_function_modes():
        return isinstance(x, Tensor) and x.layout not in (torch.strided, torch.jagged) and not is_fake(x)


def _read_entries(name: str, entries: _Entries) -> Any:
    if entries.layout not in (torch.sparse_coo, torch.sparse_csr):
        return NotImplemented
    entries = entries.coalesce() if entries.layout == torch.sparse_csr else entries
    if name == "crow_indices":
        rows = entries.indices[0]
        return rows.new_zeros(entries.shape[0] + 1).index_add(0, rows + 1, torch.ones_like(rows)).cumsum(0)
    if name == "col_indices":
        return entries.indices[1]
    if name == "_nnz":
        return entries.values.shape[0]
    return entries.values if name.endswith("values") else entries.indices


def _merge_places(indices: Tensor, shape: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the distinct places in row-major order, and for each of the given ones its number among them."""
    flat = indices[0]
    for dim in range(1, indices.shape[0]):
        flat = flat * shape[dim] + indices[dim]
    flat, numbers = flat.unique(return_inverse=True)
    rows = []
    for size in reversed(shape[: indices.shape[0]]):
        rows.append(flat % size)
        flat = flat // size
    return torch.stack(rows[::-1]), numbers


def _log_softmax(values: Tensor, groups: Tensor, count: Any) -> Tensor:
    """Normalize each group of values by itself."""
    zeros = values.new_zeros(count)
    shifted = values - zeros.scatter_reduce(0, groups, values, "amax", include_self=False).index_select(0, groups)
    return shifted - zeros.index_add(0, groups, shifted.exp()).index_select(0, groups).log()


def _find_entries(dense: Tensor, layout: torch.layout) -> _Entries:
    indices = dense.nonzero().t()
    return _Entries(indices, dense[indices.unbind()], dense.shape, layout, is_coalesced=True)


def _from_coordinates(indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **options: Any) -> _Entries:
    indices, values = torch.as_tensor(indices).long(), torch.as_tensor(values, dtype=dtype)
    return _Entries(indices, values, _require_size(size), is_coalesced=bool(options.get("is_coalesced")))


def _from_rows(
    crow_indices: Any, col_indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **_options: Any
) -> _Entries:
    starts, columns = torch.as_tensor(crow_indices).long(), torch.as_tensor(col_indices).long()
    if starts.dim() != 1:
        raise LowerkitError(
            "lowerkit cannot follow a batch of compressed sparse matrices. Use torch.sparse_coo_tensor."
        )
    ends = starts[1:]
    rows = ends.new_zeros(columns.shape[0] + 1).index_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]
    values = torch.as_tensor(values, dtype=dtype)
    return _Entries(torch.stack([rows, columns]), values, _require_size(size), torch.sparse_csr, is_coalesced=True)


def _from_columns(ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any) -> _Entries:
    return _from_rows(ccol_indices, row_indices, values, _require_size(size)[::-1], **options).transpose()


def _require_size(size: Any) -> tuple[Any, ...]:
    if size is None:
        raise LowerkitError("the shape of a sparse tensor there would depend on its indices. Give it a size.")
    return tuple(size)


_CONSTRUCTORS: dict[str, Callable[..., _Entries]] = {
    "sparse_coo_tensor": _from_coordinates,
    "sparse_csr_tensor": _from_rows,
    "sparse_csc_tensor": _from_columns,
}
