"""Sizes and conditions stored as text, such as "2*height + 1". A file's text is never given to `eval`."""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial, reduce
from typing import Any, TypeAlias

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, float, max, min, round)},
    **{f"math.{function.__name__}": function for function in (math.ceil, math.floor, math.sqrt, math.trunc)},
}


# This is given a function and its operands. It computes the result, or writes the instructions that will.
Apply: TypeAlias = Callable[..., Any]
_HIGHEST_POWER = 8


def evaluate(formula: str | int, sizes: Mapping[str, Any], apply: Apply = operator.call) -> Any:
    """Return the formula's value, or raise a ValueError if it has anything but arithmetic and comparisons."""

    def walk(node: ast.AST) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(op, a) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], walk(a))
            case ast.BinOp(a, ast.Pow(), ast.Constant(int() as power)) if 0 < power <= _HIGHEST_POWER:
                return reduce(partial(apply, operator.mul), [walk(a)] * power)
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], walk(a), walk(b))
            case ast.BoolOp(op, operands):
                return reduce(partial(apply, _OPERATORS[type(op)]), map(walk, operands))
            case ast.Call(function, operands, []) if (name := ast.unparse(function)) in _FUNCTIONS:
                return apply(_FUNCTIONS[name], *map(walk, operands))
        raise ValueError(f"cannot evaluate {formula!r}")

    return formula if isinstance(formula, int) else walk(_parse(formula))


def is_checkable(condition: str) -> bool:
    """Return whether both `evaluate` and ExecuTorch's runtime, which has no square root, can work it out."""
    try:
        evaluate(condition, dict.fromkeys(names(condition)), apply=lambda *_: None)
    except ValueError:
        return False
    return "math.sqrt" not in condition


def solve(formula: str | int, name: str, size: Any, known: Mapping[str, Any], apply: Apply = operator.call) -> Any:
    """Return the value of `name` that gives the formula this size, rounded down.

    torch.export derives a dim from another only as `slope * other + offset`, so two points fix the formula.
    """
    offset = evaluate(formula, {**known, name: 0}, apply)
    slope = apply(operator.sub, evaluate(formula, {**known, name: 1}, apply), offset)
    return apply(operator.floordiv, apply(operator.sub, size, offset), slope)


def order_of_solving(formula: str | int) -> tuple[int, bool]:
    """Return a key that sorts bare names first, and then by the number of names, so each has one unknown at most."""
    return len(names(formula)), formula not in names(formula)


def write_choices(choices: Iterable[Mapping[str, int]]) -> str:
    """Write the condition that the dims have one of these sizes, such as "n == 4 or n == 8"."""
    return " or ".join(" and ".join(f"{name} == {size}" for name, size in sizes.items()) for sizes in choices)


@cache
def read_choices(condition: str) -> tuple[Mapping[str, int], ...]:
    """Read what `write_choices` wrote. Any other condition has no choices."""
    choices = []
    for alternative in condition.split(" or "):
        sizes = {}
        for equation in alternative.split(" and "):
            name, _, size = equation.partition(" == ")
            if not name.isidentifier() or not size.isdecimal():
                return ()
            sizes[name] = int(size)
        choices.append(sizes)
    return tuple(choices) if all(sizes.keys() == choices[0].keys() for sizes in choices) else ()


@cache
def names(formula: str | int) -> frozenset[str]:
    """Return the names of the dims in a formula."""
    identifiers = {node.id for node in ast.walk(_parse(str(formula))) if isinstance(node, ast.Name)}
    return frozenset(identifiers - {"math", *_FUNCTIONS})


@cache
def _parse(formula: str) -> ast.AST:
    return ast.parse(formula, mode="eval").body
