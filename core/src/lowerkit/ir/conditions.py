"""Decides conditions on sizes by trying sizes, since sympy can prove little about floor divisions."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch

from lowerkit.ir import provenance
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import MODULO

# A condition is tried at about this many points, which covers every remainder of the strides that models have.
_POINTS = 4096
# With more combinations of sizes than this, only a sample is tried.
_MOST_POINTS = 16 * _POINTS
# This stands for the largest value of a size that has no bound.
_HUGE = 1 << 24
_WAYS_TO_RULE_OUT_ONE = (("!=", 1), (">", 1), (">=", 2))


def list_outcomes(condition: sympy.Basic, bounds: Mapping[sympy.Symbol, tuple[int, int]]) -> set[bool]:
    """Return the truth values that the condition takes while each of its symbols is within its bounds."""
    function = symbols.as_function(condition, list(bounds))
    count = int(_POINTS ** (1 / max(len(bounds), 1)))
    constants = [abs(int(number)) for number in condition.atoms(sympy.Integer)]
    outcomes: set[bool] = set()
    for point in _list_points([_choose_sizes(low, high, count, constants) for low, high in bounds.values()]):
        try:
            outcomes.add(bool(function(*point)))
        except ArithmeticError:  # No tensor has these sizes.
            continue
        if len(outcomes) == 2:
            break
    return outcomes


def find_sizes(
    conditions: Sequence[sympy.Basic], bounds: Mapping[sympy.Symbol, tuple[Any, Any]], near: Mapping[sympy.Symbol, int]
) -> dict[sympy.Symbol, int] | None:
    """Return sizes within the bounds that meet all the conditions, as near as may be to these, if any are found."""
    functions = [symbols.as_function(condition, list(bounds)) for condition in conditions]
    count = int(_POINTS ** (1 / max(len(bounds), 1)))
    constants = [abs(int(number)) for condition in conditions for number in condition.atoms(sympy.Integer)]
    choices = [
        _choose_sizes(low, min(high, _HUGE), count, [*constants, *near.values()]) for low, high in bounds.values()
    ]
    found = []
    for point in _list_points(choices):
        with suppress(ArithmeticError):
            if all(function(*point) for function in functions):
                found.append(dict(zip(bounds, point, strict=True)))
                if not near:
                    break
    return min(found, key=lambda sizes: sum(abs(sizes[key] - size) for key, size in near.items()), default=None)


def list_assumptions(env: Any) -> list[sympy.Basic]:
    """List the conditions on sizes under which a trace holds, without those that matter only to PyTorch's shortcuts."""
    assumptions: dict[sympy.Basic, None] = {}
    for guard in env.guards:
        expr = env.replace(guard.expr)
        # PyTorch asks whether two sizes are equal so as to skip work. Its code for unequal ones is general.
        is_a_shortcut = isinstance(expr, sympy.Ne) and not provenance.is_users_file(symbols.find_asking_file(guard))
        if expr.free_symbols and not is_a_shortcut and not is_about_size_one(expr):
            assumptions[expr] = None
    return list(assumptions)


def has_a_partial_guard(env: Any) -> bool:
    """Return whether the model's own code has made a guard, not on a remainder, that fails for some sizes."""
    asked = [guard.expr for guard in env.guards if provenance.is_users_file(symbols.find_asking_file(guard))]
    for expr in map(env.replace, asked):
        bounds = {symbol: symbols.find_bounds(symbol, env) for symbol in expr.free_symbols}
        is_a_branch = bounds and not (expr.has(*MODULO) or is_about_size_one(expr))
        if is_a_branch and find_sizes([sympy.Not(expr)], bounds, {}) is not None:
            return True
    return False


def is_about_size_one(expr: sympy.Basic) -> bool:
    """Return whether a guard only rules out a size of 0 or 1, which matters to PyTorch's strides and not to values."""
    if isinstance(expr, sympy.Or):
        return any(map(is_about_size_one, expr.args))
    if expr.has(*MODULO):  # A reshape asks whether a size divides 1.
        is_a_remainder = isinstance(expr, sympy.Ne) and isinstance(expr.lhs, tuple(MODULO)) and expr.rhs == 0
        return is_a_remainder and bool(expr.lhs.args[0] == 1)
    return isinstance(expr, sympy.Ne) and any(side in (0, 1) for side in expr.args)


def upper_bound(size: Any) -> Any:
    """Return the largest value of a size as an int, or infinity if it has none."""
    return size if isinstance(size, int) else symbols.find_bounds(size.node.expr, size.node.shape_env)[1]


def find_smallest_size(symbol: sympy.Symbol, env: Any) -> tuple[int, bool]:
    """Return the smallest size of a dim for which the trace holds, and whether any less would empty a tensor.

    Export takes no size to be 1. That raises the dim's lower bound if the size is that of a strided layer's result.
    """
    sizes, own_guards = [], []
    for guard in env.guards:
        if (expr := env.replace(guard.expr)).free_symbols != {symbol}:
            continue
        if provenance.is_users_file(symbols.find_asking_file(guard)):
            own_guards.append(symbols.as_function(expr, [symbol]))
        elif expr.is_Relational and (expr.rel_op, expr.rhs) in _WAYS_TO_RULE_OUT_ONE and not expr.has(*MODULO):
            sizes.append(symbols.as_function(expr.lhs, [symbol]))
    smallest = symbols.find_bounds(symbol, env)[0]
    while sizes and smallest > 1:
        least = min(size(smallest - 1) for size in sizes)
        if least != 1 or not all(holds(smallest - 1) for holds in own_guards):
            return smallest, least < 1
        smallest -= 1
    return smallest, False


def answer_for_sizes_from(least: int, question: torch.SymBool) -> bool | None:
    """Return the condition's truth if that is certain once every size that depends on data is at least `least`."""
    condition, env, bounds = question.node.expr, question.node.shape_env, {}
    for symbol in condition.free_symbols:
        if not symbol.is_integer:
            return None
        low, high = symbols.find_bounds(symbol, env)
        if low < 0 or (high < 2 and not symbols.is_a_size(symbol, env)):  # It is a number or a truth value.
            return None
        bounds[symbol] = min(max(low, least), high), min(high, _HUGE)
    outcomes = list_outcomes(condition, bounds)
    return outcomes.pop() if len(outcomes) == 1 else None


def answer_as_for_any_size(question: torch.SymBool) -> bool | None:
    """Answer PyTorch's own question whether a size is 0 or 1 with no, as export does for the sizes of inputs.

    It asks so as to pick strides and shortcuts, and the general code is right for those sizes too.
    """
    return answer_for_sizes_from(2, question)


def _list_points(choices: Sequence[Sequence[int]]) -> Iterator[Sequence[int]]:
    """Yield every combination of the sizes, or a sample if there are too many, as with a size for each class."""
    if math.prod(map(len, choices)) <= _MOST_POINTS:
        yield from itertools.product(*choices)
        return
    for end in (0, -1):
        corner = [sizes[end] for sizes in choices]
        yield corner
        for index, sizes in enumerate(choices):
            yield from ([*corner[:index], size, *corner[index + 1 :]] for size in sizes)
    draws = random.Random(0)
    for _ in range(_POINTS // len(choices)):
        yield [draws.choice(sizes) for sizes in choices]


def _choose_sizes(low: int, high: int, count: int, constants: list[int]) -> list[int]:
    """Choose a run of sizes at the low end, some spread up to the high end, and those next to the constants."""
    run = range(low, min(low + count, high + 1))
    spread = [high - 1, high, *(high >> shift for shift in range(1, int(math.log2(count + 1))))]
    near_constants = [constant + step for constant in constants for step in (-1, 0, 1)]
    return sorted({*run, *(size for size in (*spread, *near_constants) if low <= size <= high)})
