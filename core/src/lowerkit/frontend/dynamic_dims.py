"""Reads the user's `dynamic_shapes`, and judges whether a trace has kept those dims dynamic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import nn
from torch.export import Dim

from lowerkit import ir
from lowerkit.ir.conditions import find_sizes, find_smallest_size, is_about_size_one, list_assumptions, list_outcomes
from lowerkit.runtime.signature.mappings import with_plain_dicts
from lowerkit.settings import Request
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import MODULO, PythonPrinter, map_dim_specs, pytree

# This has the user's `Dim` for each dynamic axis of one input. That of an int is under 0.
Axes: TypeAlias = dict[int, Any]


@dataclass(eq=False)
class _Integer:
    """Stands for an int among the inputs, since equal ints cannot be told apart by their ids."""


def read_dynamic_shapes(model: nn.Module, request: Request) -> tuple[list[Axes], Any]:
    """Return the axes of each flat input, and `dynamic_shapes` in a form that torch.export takes."""
    example = request.args, request.kwargs
    args, kwargs = pytree.tree_map(lambda leaf: _Integer() if type(leaf) is int else leaf, example)
    by_id: dict[int, Axes] = {}
    for_export: dict[int, Any] = {}

    def note(leaf: Any, spec: Any) -> None:
        for_export[id(leaf)] = spec
        if isinstance(leaf, torch.Tensor) and spec:
            pairs = spec.items() if isinstance(spec, dict) else enumerate(spec)
            by_id[id(leaf)] = {axis % leaf.dim(): dim for axis, dim in pairs if _is_dynamic(dim)}
        elif isinstance(leaf, _Integer) and _is_dynamic(spec):
            by_id[id(leaf)] = {0: spec}
            for_export[id(leaf)] = Dim.DYNAMIC  # Export takes no named Dim for an int. `Dims` gives it its name.

    leaves, shapes = pytree.tree_leaves((args, kwargs)), request.dynamic_shapes
    if not shapes:
        return [{} for _ in leaves], shapes
    try:
        map_dim_specs(note, model, *with_plain_dicts((args, kwargs)), shapes)
    except Exception:  # If they do not fit the inputs, torch.export says so better than we could.
        return [{} for _ in leaves], shapes
    specs = map_dim_specs(lambda leaf: for_export.get(id(leaf)), model, args, kwargs)
    return [by_id.get(id(leaf), {}) for leaf in leaves], specs


def copy_for_tracing(example: Any, axes: Axes) -> Any:
    """Return a copy in which a dynamic size of 0 or 1 is 2. Export takes those as fixed, whatever it is told."""
    if not isinstance(example, torch.Tensor):
        return example
    if not example.numel():
        return example.new_zeros([max(size, 2) if axis in axes else size for axis, size in enumerate(example.shape)])
    repeats = [
        2 if size == 1 and axis in axes and axes[axis].max != 1 else 1 for axis, size in enumerate(example.shape)
    ]
    if max(repeats, default=1) == 1:
        return example.clone()
    nhwc = not example.is_contiguous()
    return example.repeat(repeats).contiguous(memory_format=torch.channels_last if nhwc else torch.contiguous_format)


def are_still_dynamic(axes_by_tensor: Sequence[Axes], fakes: Sequence[torch.Tensor], env: Any) -> bool:
    """Return whether the trace holds for the sizes that the user named, but for conditions that a call can check."""
    roots: dict[Any, str] = {}
    for axes, fake in zip(axes_by_tensor, fakes, strict=False):
        for axis, dim in axes.items():
            size = ir.expression_of(fake.shape[axis])
            if _kind_of(dim) != "AUTO" and size.is_Integer and dim.min != dim.max:
                return False
            if isinstance(dim, Dim) and not size.is_Integer:
                low, is_the_limit = find_smallest_size(size, env) if size.is_Symbol else (0, True)
                high = symbols.find_bounds(size, env)[1]
                is_narrowed = (low > max(dim.min, 2) and not is_the_limit) or (math.isfinite(high) and high < dim.max)
                name = getattr(dim, "root", dim).__name__
                if is_narrowed or any(roots.setdefault(symbol, name) != name for symbol in size.free_symbols):
                    return False
    return all(_holds_at_largest_sizes(guard, env) for guard in list_assumptions(env) if not guard.has(*MODULO))


def find_narrowest_guard(axes_by_tensor: Sequence[Axes], fakes: Sequence[torch.Tensor], env: Any) -> tuple[int, str]:
    """Return the index and the text of the first guard that fails at the largest sizes, or else at the smallest."""
    dims = {
        symbols.read_first_symbol(fake.shape[axis]): dim
        for axes, fake in zip(axes_by_tensor, fakes, strict=False)
        for axis, dim in axes.items()
    }
    names = {symbol: sympy.Symbol(getattr(dim, "__name__", "size"), integer=True) for symbol, dim in dims.items()}
    for end in ("max", "min"):
        bounds = {symbol: getattr(dim, end) for symbol, dim in dims.items()}
        sizes = symbols.read_examples(env) | {key: max(size, 2) for key, size in bounds.items() if type(size) is int}
        for index, guard in enumerate(env.guards):
            if guard.expr.free_symbols <= set(sizes) and not is_about_size_one(guard.expr):
                point = {symbol: (int(sizes[symbol]),) * 2 for symbol in guard.expr.free_symbols}
                if list_outcomes(guard.expr, point) == {False}:
                    return index, PythonPrinter().doprint(guard.expr.xreplace(names)).replace("torch.sym_", "")
    return len(env.guards), "the sizes are as in the example"


def name_symbols(dims: Sequence[Axes], fakes: Sequence[Any]) -> dict[sympy.Symbol, tuple[int, int]]:
    """Return the flat input and the axis that each symbol of a trace was made for."""
    places = {}
    for index, (axes, fake) in enumerate(zip(dims, fakes, strict=True)):
        for axis in axes:
            symbol = symbols.read_first_symbol(fake.shape[axis] if isinstance(fake, torch.Tensor) else fake)
            places[symbol] = index, axis
    return places


def resize_to_meet(
    conditions: Sequence[sympy.Basic],
    places: Mapping[sympy.Symbol, tuple[int, int]],
    leaves: Sequence[Any],
    dims: Sequence[Axes],
) -> list[Any] | None:
    """Return flat inputs whose sizes meet the conditions and the user's `Dim`s, if there are any. They hold zeros."""
    sizes, bounds, near = {}, {}, {}
    for index, axes in enumerate(dims):
        for axis, dim in axes.items():
            root: Any = getattr(dim, "root", dim)
            symbol = sympy.Symbol(getattr(root, "__name__", f"dim {index} {axis}"), integer=True)
            sizes[index, axis] = symbol if root is dim else dim.fn(symbol)
            bounds[symbol] = max(root.min or 0, 2), root.max if isinstance(root.max, int) else math.inf
            size = leaves[index].shape[axis] if isinstance(leaves[index], torch.Tensor) else leaves[index]
            near[symbol] = int(ir.solve_for(sizes[index, axis], symbol, size))
    renamed = [one.xreplace({symbol: sizes[place] for symbol, place in places.items()}) for one in conditions]
    if (found := find_sizes(renamed, bounds, near)) is None:
        return None

    def resize(index: int, x: Any) -> Any:
        new = {axis: int(sizes[index, axis].xreplace(found)) for axis in dims[index]}
        if not new or not isinstance(x, torch.Tensor):
            return new.get(0, x)
        layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
        return x.new_zeros([new.get(axis, size) for axis, size in enumerate(x.shape)]).contiguous(memory_format=layout)

    return [resize(index, x) for index, x in enumerate(leaves)]


def holds_along_path(conditions: Sequence[sympy.Basic], first: symbols.Knowledge, env: Any) -> bool:
    """Return whether the trace holds at the largest sizes that take its path, which has these conditions on dims."""
    guards = [guard.expr for guard in env.guards if guard.expr.is_Relational and not guard.expr.has(*MODULO)]
    guards = [expr for expr in guards if not isinstance(expr, sympy.Ne)]
    bounds = {symbol: first.find_bounds(symbol) for expr in (*conditions, *guards) for symbol in expr.free_symbols}
    largest = find_sizes(conditions, bounds, {symbol: min(high, 2**31) for symbol, (_, high) in bounds.items()})
    return largest is not None and all(expr.xreplace(largest) == sympy.true for expr in guards)


def _holds_at_largest_sizes(guard: Any, env: Any) -> bool:
    """Return False for a guard that leaves only sizes near the example's, as a Python loop over a size does."""
    largest = {symbol: symbols.find_bounds(symbol, env)[1] for symbol in guard.free_symbols}
    if not all(map(math.isfinite, largest.values())):
        return True  # Such a dim is refused later, with a better message.
    return list_outcomes(guard, {symbol: (size, size) for symbol, size in largest.items()}) == {True}


def _kind_of(dim: Any) -> str:
    """Return "AUTO", "DYNAMIC" or "STATIC" for those constants of `Dim`, and "" for anything else."""
    return getattr(getattr(dim, "type", None), "name", "")


def _is_dynamic(dim: Any) -> bool:
    return not (dim is None or isinstance(dim, int) or _kind_of(dim) == "STATIC")
