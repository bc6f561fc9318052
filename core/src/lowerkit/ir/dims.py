"""Dynamic dims: their names, their bounds, and the conditions under which the graph holds."""

import itertools
import keyword
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import DynamicSizeError, LowerkitError
from lowerkit.ir import MethodGraph
from lowerkit.ir.conditions import find_smallest_size, is_about_size_one, list_assumptions, list_outcomes
from lowerkit.runtime.signature import formulas
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import PythonPrinter


class Dims:
    """The symbols in the shapes of one method's inputs.

    Attributes:
        bounds: The smallest and the largest size of each dim, by the user's name for it.
    """

    def __init__(self, method: MethodGraph, inputs: Sequence[str], specs: Sequence[dict[int, Any]]) -> None:
        """`inputs` names each flat input, and `specs` has the user's `Dim` for each of its dynamic axes, if known."""
        self._env: Any = method.fake_mode.shape_env
        self._names: dict[sympy.Symbol, str] = {}
        self.bounds: dict[str, tuple[int, int]] = {}
        for node, name, spec in zip(method.inputs, inputs, itertools.chain(specs, itertools.repeat({})), strict=False):
            if isinstance(number := ir.value(node), torch.SymInt):
                for symbol in number.node.expr.free_symbols - set(self._names):
                    self._add_integer(symbol, name, spec.get(0))
            for axis, size in enumerate(symbolic_sizes(node)):
                for symbol in size.free_symbols - set(self._names):
                    self._add(symbol, method, name, axis, getattr(spec.get(axis), "root", spec.get(axis)))

    @property
    def names(self) -> Mapping[sympy.Symbol, str]:
        """The user's name for each symbol."""
        return self._names

    def formula(self, size: Any) -> Any:
        """Return a size as a number, as text in the user's names, or as None if it depends on data."""
        expr = ir.expression_of(size)
        if expr.is_Integer:
            return int(expr)
        if not expr.free_symbols <= set(self._names):
            return None
        renamed = expr.xreplace({old: sympy.Symbol(name, integer=True) for old, name in self._names.items()})
        return PythonPrinter().doprint(renamed).replace("torch.sym_", "")

    def range(self, size: Any) -> list[int | None]:
        """Return the smallest and largest value of a size, taking it to grow or shrink steadily with the dims."""
        if not isinstance(size, torch.SymInt):
            return [size, size]
        at_lowest, at_highest = (
            size.node.expr.xreplace(
                {symbol: sympy.Integer(self.bounds[name][end]) for symbol, name in self._names.items()}
            )
            for end in (0, 1)
        )
        if not (at_lowest.is_Integer and at_highest.is_Integer):  # It depends on data.
            return [None, None]
        return [int(min(at_lowest, at_highest)), int(max(at_lowest, at_highest))]

    def largest_growth(self) -> float:
        """Return how many times larger than in the example a dim may be."""
        examples = self._examples()
        growths = [self.bounds[name][1] / max(int(examples[symbol]), 1) for symbol, name in self._names.items()]
        return max([1, *growths])

    def conditions(self) -> list[str]:
        """Return what export assumed beyond the bounds, such as an even size under `Dim.AUTO`."""
        texts = set()
        for expr in list_assumptions(self._env):
            if expr.free_symbols <= set(self._names):
                bounds = {symbol: self._as_traced(symbol) for symbol in expr.free_symbols}
                if False in list_outcomes(expr, bounds):
                    texts.add(self.formula(expr))
        conditions = sorted(text for text in texts if isinstance(text, str))
        for condition in conditions:
            if not formulas.is_checkable(condition):
                raise DynamicSizeError(
                    f"the model was traced for sizes with {condition}, which a program cannot check. Make that "
                    "dimension static, or bound it so that this always holds."
                )
        return conditions

    @contextmanager
    def kept_dynamic(self, node: Node) -> Iterator[None]:
        """Raise an error if taking `node` apart in this block narrows the shapes that the program accepts."""
        known = len(self._env.guards)
        what = ir.describe(node) if self._names else ""  # The node will be gone afterwards.
        yield
        for expr in self._find_assumptions(self._env.guards[known:]):
            raise DynamicSizeError(
                f"{what} can be lowered only where {self.formula(expr)}. Make that dimension static, "
                "or bound it so that this always holds."
            )

    def _add(self, symbol: sympy.Symbol, method: MethodGraph, argument: str, axis: int, dim: Any) -> None:
        name = self._choose_name(getattr(dim, "__name__", None) or f"{argument}_dim{axis}")
        allowed = self._env.var_to_range[symbol]
        if not allowed.upper.is_Integer or allowed.upper >= 2**31:
            raise LowerkitError(
                f"dimension {axis} of {argument!r} ({name}) is dynamic and has no largest size. ExecuTorch plans "
                f'memory ahead, so give it one: torch.export.Dim("{name}", max=...)'
            )
        low = max(int(allowed.lower), 1)
        if low > 2:
            low = min(low, max(find_smallest_size(symbol, self._env)[0], getattr(dim, "min", None) or 1))
        # Export reports "from 2" for what it means to hold from 1.
        if low <= 2 and (getattr(dim, "min", None) or 0) < 2:
            low = 1 if _works_at_one(symbol, method, self._examples(symbol)) else 2
        self._names[symbol] = name
        self.bounds[name] = (low, int(allowed.upper))

    def _add_integer(self, symbol: sympy.Symbol, argument: str, dim: Any) -> None:
        wanted_low, wanted_high = getattr(dim, "min", None), getattr(dim, "max", None)
        symbols.narrow_bounds(
            symbol,
            self._env,
            wanted_low if isinstance(wanted_low, int) else -math.inf,
            wanted_high if isinstance(wanted_high, int) else math.inf,
        )
        low, high = symbols.find_bounds(symbol, self._env)
        if high >= 2**31:
            raise LowerkitError(
                f"argument {argument!r} is a dynamic int and has no largest value. ExecuTorch plans memory ahead, so "
                f'give it one: torch.export.Dim("{argument}", min=..., max=...)'
            )
        name = self._names[symbol] = self._choose_name(getattr(dim, "__name__", None) or argument)
        # Without a smallest value of its own it starts at 1, as a dim does.
        smallest = find_smallest_size(symbol, self._env)[0] if math.isfinite(low) else 1
        self.bounds[name] = (max(smallest, wanted_low) if isinstance(wanted_low, int) else smallest, high)

    def _as_traced(self, symbol: sympy.Symbol) -> tuple[int, int]:
        """Return a dim's bounds without the sizes at which a tensor has a dim of 1. No guard speaks of those."""
        low, high = self.bounds[self._names[symbol]]
        return min(max(low, 2, symbols.find_bounds(symbol, self._env)[0]), high), high

    def _choose_name(self, wish: str) -> str:
        name = re.sub(r"\W+", "_", wish).strip("_")
        while name in self.bounds or keyword.iskeyword(name) or not formulas.names(name):
            name += "_"
        return name

    def _examples(self, *without: sympy.Symbol) -> dict[sympy.Symbol, Any]:
        return {symbol: size for symbol, size in symbols.read_examples(self._env).items() if symbol not in without}

    def _find_assumptions(self, guards: Sequence[Any]) -> Iterator[sympy.Basic]:
        """Yield the guards that some shape within the bounds breaks."""
        for guard in guards:
            expr = guard.expr
            used = sorted(expr.free_symbols, key=str)
            if not used or not set(used) <= set(self._names) or is_about_size_one(expr):
                continue
            tried = itertools.product(*(_sample_sizes(*self._as_traced(symbol)) for symbol in used))
            points = (dict(zip(used, map(sympy.Integer, sizes), strict=True)) for sizes in tried)
            if any(expr.xreplace(point) == sympy.false for point in itertools.islice(points, 500)):
                yield expr


def symbolic_sizes(node: Node) -> list[sympy.Expr]:
    """Return the expression of each dim of the node's results, with 0 for a dim of fixed size."""
    sizes = [size for tensor in ir.tensors(ir.value(node)) for size in tensor.shape]
    return [size.node.expr if isinstance(size, torch.SymInt) else sympy.S.Zero for size in sizes]


def _works_at_one(symbol: sympy.Symbol, method: MethodGraph, others: dict[sympy.Symbol, Any]) -> bool:
    """Return whether no tensor becomes empty when the dim is 1, and the other dims are as in the example."""
    sizes = {size for node in method.ops() for size in symbolic_sizes(node) if symbol in size.free_symbols}
    at_one = [size.xreplace({**others, symbol: sympy.S.One}) for size in sizes]
    return not any(size.is_Integer and size < 1 for size in at_one)


def _sample_sizes(low: int, high: int) -> list[int]:
    """Return sizes at both ends of a range, and enough in a row to meet every small remainder."""
    return sorted({*range(low, min(low + 4, high)), max(low, high - 1), high})
