"""Sizes that depend on data, such as the number of boxes above a threshold.

Such a size is a symbol like that of a dynamic input, with two differences. An op finds it while the program runs, and
it may be 0. Some dims of the inputs may be 0 too, and are then handled in the same way.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import sympy
import torch
from torch.fx import Graph, Node

from lowerkit.ir.attributes import Mark, add_mark, has_mark, value
from lowerkit.ir.graph import SYMBOLIC, leaves, symbols_in, tensors
from lowerkit.upstream.symbols import depends_on_data, find_bounds

aten = torch.ops.aten
# A tensor is empty if any of these sizes is 0. For most tensors there are none.
Emptiness: TypeAlias = frozenset[sympy.Expr]
# These read a size from data even where export has learnt what it must be, as from an assertion.
_ALWAYS_FINDING = (aten._local_scalar_dense.default, aten.masked_select.default, aten.nonzero.default)
# For each shape environment, the dims of the inputs that may be 0. To torch, each of them is at least 2.
_ZERO_DIMS: WeakKeyDictionary[Any, frozenset[sympy.Symbol]] = WeakKeyDictionary()


def allow_to_be_zero(dims: Iterable[sympy.Symbol], env: Any) -> None:
    """Say which dims of a method's inputs may be 0."""
    _ZERO_DIMS[env] = frozenset(dims)


def may_be_zero(size: Any) -> bool:
    """Return whether a dynamic size may be 0 in some call."""
    return bool(_find_emptiness([size]))


def found_sizes(node: Node) -> set[sympy.Symbol]:
    """Return the symbols that the op's result has, and that none of its arguments could tell."""
    return _list_new_symbols(node) if has_mark(node, Mark.FINDS_A_SIZE) else set()


def find_size_sources(graph: Graph) -> dict[sympy.Symbol, Node]:
    """Return the first op that finds each size."""
    return {symbol: node for node in reversed(graph.nodes) for symbol in found_sizes(node)}


def mark_if_it_finds_a_size(node: Node) -> None:
    """Give a new op the mark FINDS_A_SIZE if it is due."""
    has_data_size = any(map(depends_on_data, symbols_in(value(node))))
    if node.target in _ALWAYS_FINDING or (has_data_size and _list_new_symbols(node)):
        add_mark(node, Mark.FINDS_A_SIZE)


def empty_when(node: Node) -> Emptiness:
    """Return the sizes that leave the op nothing to compute if one is 0, since all its results are then empty."""
    by_result = [_find_emptiness(tensor.shape) for tensor in tensors(value(node))]
    return frozenset.intersection(*by_result) if by_result and not has_mark(node, Mark.FINDS_A_SIZE) else frozenset()


def may_meet_empty_tensors(node: Node) -> bool:
    """Return whether the op may have to run although one of its tensors is empty, as a sum of no boxes does."""
    around = tensors([value(other) for other in (node, *node.all_input_nodes)])
    skipped_when = empty_when(node)
    return not all(_find_emptiness(tensor.shape) <= skipped_when for tensor in around)


def _list_new_symbols(node: Node) -> set[sympy.Symbol]:
    return symbols_in(value(node)) - symbols_in([value(x) if isinstance(x, Node) else x for x in leaves(node)])


def _find_emptiness(shape: Iterable[Any]) -> Emptiness:
    factors: set[sympy.Expr] = set()
    for size in shape:
        if isinstance(size, SYMBOLIC):
            bases = [factor.as_base_exp()[0] for factor in sympy.Mul.make_args(size.node.expr)]
            factors.update(base for base in bases if _reaches_zero(base, size.node.shape_env))
    return frozenset(factors)


def _reaches_zero(expr: sympy.Expr, env: Any) -> bool:
    zeros = dict.fromkeys(expr.free_symbols & _ZERO_DIMS.get(env, frozenset()), sympy.S.Zero)
    if zeros or any(map(depends_on_data, expr.free_symbols)):
        return bool(find_bounds(expr.xreplace(zeros), env)[0] < 1)
    return False
