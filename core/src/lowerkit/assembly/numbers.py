"""A routine's integers, floats and truth values. The runtime computes with these without any kernel."""

from typing import Any, TypeAlias

from lowerkit.assembly.listing import Jump, KernelCall, Label, Move, Value, current


class Number(Value):
    """An int64, a float64 or a truth value. An integer that overflows is undefined.

    Attributes:
        start: What it holds when the method has been loaded. Its type is that of the number.
    """

    def __init__(self, start: int | float | bool, *, is_kept: bool = False) -> None:
        self.start, self.is_kept = start, is_kept
        self.block = None if is_kept else current().block

    def set(self, value: "Number | float") -> None:
        current().append(Move([value], [self]))

    def long(self) -> "Number":
        """An integer has 64 bits already. With this, a formula can serve both numbers and arrays."""
        return self

    def __add__(self, other: Any) -> Any:
        return _compute("add", self, other)

    def __radd__(self, other: float) -> "Number":
        return _compute("add", other, self)

    def __sub__(self, other: Any) -> Any:
        return _compute("sub", self, other)

    def __rsub__(self, other: float) -> "Number":
        return _compute("sub", other, self)

    def __mul__(self, other: Any) -> Any:
        return _compute("mul", self, other)

    def __rmul__(self, other: float) -> "Number":
        return _compute("mul", other, self)

    def __floordiv__(self, other: "Int") -> "Number":
        return _compute("floordiv", self, other)

    def __mod__(self, other: "Int") -> "Number":
        """The remainder has the sign of the dividend."""
        return _compute("mod", self, other)

    def __truediv__(self, other: "Number | float") -> "Number":
        return _compute("truediv", self, other, float)

    def __eq__(self, other: Any) -> "Number":  # type: ignore[override]
        return _compute("eq", self, other, bool)

    def __ne__(self, other: Any) -> "Number":  # type: ignore[override]
        return ~(self == other)

    def __lt__(self, other: "Number | float") -> "Number":
        return _compute("lt", self, other, bool)

    def __le__(self, other: "Number | float") -> "Number":
        return _compute("le", self, other, bool)

    def __gt__(self, other: "Number | float") -> "Number":
        return _compute("gt", self, other, bool)

    def __ge__(self, other: "Number | float") -> "Number":
        return _compute("ge", self, other, bool)

    def __invert__(self) -> "Number":
        return _compute("eq", self, False, bool)

    def __and__(self, other: "Number | bool") -> "Number":
        return choose(self, other, False)

    def __or__(self, other: "Number | bool") -> "Number":
        return choose(self, True, other)


# This is an integer that is known either now or when the routine runs.
Int: TypeAlias = Number | int


def as_number(value: Number | float) -> Number:
    """Return a number of its own that has this value now."""
    number = Number(value.start if isinstance(value, Number) else value)
    number.set(value)
    return number


def choose(condition: Number, if_true: Number | float, if_false: Number | float) -> Number:
    result, end = as_number(if_false), Label()
    current().append(Jump([condition], label=end))
    result.set(if_true)
    current().append(end)
    return result


def smaller(a: Int, b: Int) -> Number:
    return _compute("sym_min", a, b)


def larger(a: Int, b: Int) -> Number:
    return _compute("sym_max", a, b)


def is_float(value: Any) -> bool:
    return isinstance(value.start if isinstance(value, Number) else value, float)


def _compute(name: str, a: Any, b: Any, kind: type | None = None) -> Any:
    if isinstance(b, Value) and not isinstance(b, Number):
        return NotImplemented  # The array computes it.
    result = Number((kind or (float if is_float(a) or is_float(b) else int))())
    current().append(KernelCall([a, b, result], [result], f"executorch_prim::{name}.Scalar"))
    return result
