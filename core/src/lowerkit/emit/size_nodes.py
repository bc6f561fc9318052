"""Turns the symbolic sizes in an op's arguments back into nodes that compute them at run time."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.upstream.symbols import find_bounds

# These are all the operators that the runtime has for numbers, by the name of the sympy function.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
    "Equality": operator.eq,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}
_INTEGER_DIVISIONS = ("CleanDiv", "FloorDiv", "Mod", "PythonMod")


class SizeNodes:
    """The sizes of one graph that is being written. Each is computed once, where it is first needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # This is the first node that has each size, as the dim with this index or else as its value.
        self._sources: dict[sympy.Basic, tuple[Node, int | None]] = {}
        self._nodes: dict[sympy.Basic, Any] = {}

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return {symbol for expr in self._sources for symbol in expr.free_symbols}

    def learn(self, node: Node) -> None:
        """Note the sizes that can be read from a node that has been written."""
        result = ir.value(node)
        sizes: Any = enumerate(result.shape) if isinstance(result, torch.Tensor) else [(None, result)]
        for dim, size in sizes:
            if isinstance(size, ir.SYMBOLIC):
                self._sources.setdefault(size.node.expr, (node, dim))

    def compute(self, size: Any) -> Any:
        """Return the node that has this symbolic size at run time, or a number if it turns out to be fixed."""
        return self._compute(size.node.expr)

    def are_all_positive(self, sizes: Collection[sympy.Expr]) -> Node:
        """Return the node that tells at run time whether none of these sizes is 0."""
        product = sympy.Mul(*sizes)
        condition = sympy.StrictGreaterThan(product, 0, evaluate=False)
        if condition not in self._nodes:
            self._nodes[condition] = self._call(operator.gt, self._compute(product), 0)
        node: Node = self._nodes[condition]
        return node

    def are_equal(self, sizes: Mapping[sympy.Symbol, int]) -> Node:
        """Return the node that tells at run time whether each symbol has its size. The runtime has no `and`."""
        differences = [self._call(operator.sub, self._compute(symbol), size) for symbol, size in sizes.items()]
        squares = [self._call(operator.mul, difference, difference) for difference in differences]
        return self._call(operator.eq, reduce(lambda a, b: self._call(operator.add, a, b), squares), 0)

    def _compute(self, expr: Any) -> Any:
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr not in self._nodes:
            self._nodes[expr] = self._build(expr)
        return self._nodes[expr]

    def _build(self, expr: Any) -> Any:
        name = type(expr).__name__
        if expr in self._sources:
            source, dim = self._sources[expr]
            return source if dim is None else self._call(torch.ops.aten.sym_size.int, source, dim)
        if expr.is_Symbol:  # Only a dim derived from it is in sight.
            derived = next(known for known in self._sources if known.free_symbols == {expr})
            size = sympy.Dummy(integer=True)
            self._nodes[size] = self._compute(derived)
            return self._compute(ir.solve_for(derived, expr, size))
        if not expr.free_symbols <= self._list_readable_symbols():  # A body may see only a multiple of it.
            for known in self._sources:
                if isinstance(expr, sympy.Expr) and isinstance(known, sympy.Expr) and (known / expr).is_Integer:
                    return self._call(operator.floordiv, self._compute(known), int(known / expr))
        operands = [self._compute(argument) for argument in expr.args]
        if name in _INTEGER_DIVISIONS and isinstance(operands[1], Node) and ir.may_be_zero(ir.value(operands[1])):
            # A size of 0 would crash the runtime here, and leaves the ops that need the quotient with nothing to do.
            is_a_size = find_bounds(expr.args[1], ir.value(operands[1]).node.shape_env)[0] >= 0
            operands[1] = self._call(torch.sym_max, operands[1], 1) if is_a_size else operands[1]
        if name in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] > 0:
            name, operands = "Mul", operands[:1] * operands[1]
        if name in ("Mod", "PythonMod"):  # The runtime's own gives the sign of the dividend.
            a, b = operands
            return self._call(operator.sub, a, self._call(operator.mul, self._call(operator.floordiv, a, b), b))
        if name == "FloorToInt":
            return self._call(operator.neg, self._call(math.ceil, self._call(operator.neg, *operands)))
        if name in ("Not", "Unequality"):  # The runtime's own negation came only with release 1.4.
            is_true = operands[0] if name == "Not" else self._call(operator.eq, *operands)
            return self._call(operator.eq, is_true, False)
        if name not in _OPERATORS:
            raise LowerkitError(f"the model computes {name} of a dynamic size, which ExecuTorch cannot: {expr}")
        if len(operands) == 1:
            return self._call(_OPERATORS[name], *operands)
        return reduce(lambda a, b: self._call(_OPERATORS[name], a, b), operands)

    def _list_readable_symbols(self) -> set[sympy.Symbol]:
        """Return those that follow from the size of one dim."""
        return {symbol for known in self._sources if len(known.free_symbols) == 1 for symbol in known.free_symbols}

    def _call(self, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        ir.set_value(node, target(*(ir.value(x) if isinstance(x, Node) else x for x in args)))
        return node
