"""Every private name of torch's symbolic sizes.

torch calls a size *backed* if it is an input's, and so has an example, and *unbacked* if the data decides it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, uninteresting_files
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

# This is given a condition that torch cannot decide, and returns its truth, or None to let torch fail.
Answerer = Callable[[torch.SymBool], bool | None]
_answerer: ContextVar[Answerer | None] = ContextVar("answerer", default=None)

# This is shown each condition that the example decides, before that becomes a guard.
_observer: ContextVar[Callable[[torch.SymBool], None] | None] = ContextVar("observer", default=None)
# This has a number of guards, and the error to raise where the trace goes past it.
_trap: ContextVar[tuple[int, Exception] | None] = ContextVar("trap", default=None)
# This is the message of a condition from `assume`.
_ASSUMED = "assumed by lowerkit"


@dataclass(frozen=True)
class Knowledge:
    """What torch knows of the sizes at one point of a trace."""

    _ranges: dict[sympy.Symbol, Any]
    _guard_count: int

    @classmethod
    def of(cls, env: ShapeEnv) -> "Knowledge":
        return cls(dict(env.var_to_range), len(env.guards))

    def find_bounds(self, symbol: sympy.Symbol) -> tuple[Any, Any]:
        return _as_numbers(self._ranges[symbol]) if symbol in self._ranges else (0, math.inf)

    def restore(self, env: Any) -> None:
        """Have torch forget what it has assumed of the inputs' dims since."""
        env.var_to_range.update({key: known for key, known in self._ranges.items() if not depends_on_data(key)})
        del env.guards[self._guard_count :]
        env.axioms.clear()
        env._update_version_counter()


def depends_on_data(symbol: sympy.Basic) -> bool:
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def is_a_size(symbol: sympy.Basic, env: ShapeEnv) -> bool:
    """Return whether torch has been told that this symbol from data is the size of a tensor."""
    if hasattr(env, "size_like"):
        return symbol in env.size_like
    # From 2.16 on, torch does not keep that. A symbol that was not read from a tensor's element is some op's size.
    return not any("local_scalar_dense" in frame.name for frame in env.var_to_stack[symbol].summary())


def has_min_or_max(expr: sympy.Basic) -> bool:
    return bool(expr.has(Max, Min))


def smaller_of(a: Any, b: Any) -> sympy.Basic:
    """Return the minimum as torch writes it."""
    return Min(a, b)


def find_bounds(expr: sympy.Basic, env: ShapeEnv) -> tuple[Any, Any]:
    """Return the smallest and the largest value of an integer. Each is an int, or infinite."""
    return _as_numbers(env.bound_sympy(expr))


def find_fullest_shape(shape: Sequence[Any]) -> list[int] | None:
    """Return the bounds with the most elements, if a check keeps two of the sizes from being large at once.

    That check is `torch._check(torch.sym_min(a, b) <= most)` on two sizes from data, such as a photo's scaled sides.
    """
    dynamic = [size.node for size in shape if isinstance(size, torch.SymInt)]
    used = {symbol for size in dynamic for symbol in size.expr.free_symbols}
    if len(used) < 2:
        return None
    env = dynamic[0].shape_env
    for check in (one.expr for symbol in sorted(used, key=str) for one in env.deferred_runtime_asserts.get(symbol, ())):
        if check.func is sympy.Le and check.lhs.func is Min and set(check.lhs.args) <= used and check.rhs.is_Integer:
            shapes = [_bound_shape(shape, env, smaller, check.rhs) for smaller in check.lhs.args]
            return max(shapes, key=math.prod)
    return None


def _bound_shape(shape: Sequence[Any], env: ShapeEnv, symbol: sympy.Symbol, most: sympy.Integer) -> list[Any]:
    known = env.var_to_range[symbol]
    ranges = {**env.var_to_range, symbol: ValueRanges(min(known.lower, most), min(known.upper, most))}
    return [size if isinstance(size, int) else _as_numbers(bound_sympy(size.node.expr, ranges))[1] for size in shape]


def _as_numbers(bounds: Any) -> tuple[Any, Any]:
    low, high = bounds.lower, bounds.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def narrow_bounds(symbol: sympy.Symbol, env: ShapeEnv, low: Any, high: Any) -> None:
    """Tell torch that a symbol lies within these bounds too. An infinite one says nothing."""
    known = env.var_to_range[symbol]
    low, high = known.lower if math.isinf(low) else int(low), known.upper if math.isinf(high) else int(high)
    env.constrain_symbol_range(symbol, low, high)
    env._update_version_counter()  # What torch has cached about the symbol was found with the wider bounds.


def identify(fresh: sympy.Symbol, known: sympy.Basic, env: ShapeEnv) -> None:
    """Make a new symbol stand for a size that is known under another name."""
    if isinstance(known, sympy.Symbol) and known.is_integer:
        narrow_bounds(known, env, *find_bounds(fresh, env))
    env.replacements[fresh] = known
    env._replacements_version_counter += 1
    env._update_version_counter()


def as_sym_bool(condition: sympy.Basic, env: ShapeEnv) -> torch.SymBool:
    return torch.SymBool(SymNode(condition, env, bool, None))


def as_number(expr: Any, kind: type, env: ShapeEnv) -> Any:
    """Return an expression as a symbolic number of this Python type, or as a plain one if it has no symbol."""
    if not expr.free_symbols:
        return kind(expr)
    examples = read_examples(env)
    hint = kind(expr.xreplace(examples)) if expr.free_symbols <= set(examples) else None
    return {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind](SymNode(expr, env, kind, hint))


def new_size_from_data(env: ShapeEnv, low: Any, high: Any) -> torch.SymInt:
    """Return a new symbol that has no example, within these bounds. It stays a symbol even if they are equal."""
    size = env.create_unbacked_symint()
    narrow_bounds(size.node.expr, env, low, high + (low == high))
    return size


def list_checked_relations(env: Any) -> set[sympy.Basic]:
    """Return the comparisons on data that `torch._check` was given during a trace, in sympy's canonical form."""
    assertions = [one for listed in env.deferred_runtime_asserts.values() for one in listed if one.msg != _ASSUMED]
    return {expr.canonical for one in assertions if (expr := env.replace(one.expr)).is_Relational}


def has_assert_from_dynamo(env: Any) -> bool:
    """Return whether strict export has met a Python `assert` on a number from data. It adds no op for one."""
    return any("symbolic_convert" in one.msg for listed in env.deferred_runtime_asserts.values() for one in listed)


def trace_assertion(holds: torch.SymBool, message: str) -> None:
    """Add an assertion to the trace. It is on a tensor, since export rewrites or drops those on numbers."""
    torch._assert_async(torch.scalar_tensor(holds, dtype=torch.bool), message)  # type: ignore[arg-type]


def assume(holds: torch.SymBool) -> None:
    """Let the rest of the trace rely on a condition that is checked already, such as a bound on a size."""
    expr, env = holds.node.expr, holds.node.shape_env
    # Nothing is gained from a truth value or a float.
    if all(symbol.is_integer and find_bounds(symbol, env) != (0, 1) for symbol in expr.free_symbols):
        env.guard_or_defer_runtime_assert(expr, _ASSUMED)


def forget_new_symbols(env: ShapeEnv) -> None:
    """Keep the next trace from looking in its first result for the symbols that fake ops have made since the last."""
    env.pending_fresh_unbacked_symbols.clear()


def find_asking_file(guard: Any) -> str:
    """Return the file of the innermost Python code that made a guard, outside the machinery of symbolic sizes."""
    return str(getattr(guard.sloc.framework_loc, "filename", ""))


def count_fixed_dims(env: ShapeEnv) -> int:
    """Return how many of the inputs' symbols have turned out to be a number or another symbol."""
    return sum(not depends_on_data(symbol) for symbol in env.replacements)


def read_examples(env: ShapeEnv) -> dict[sympy.Symbol, Any]:
    """Return the size that each backed symbol has in the example."""
    return dict(env.backed_var_to_val)


def as_function(expr: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> Callable[..., Any]:
    """Return the expression as a Python function, which is a thousand times faster than substituting in it."""
    names = [sympy.Symbol(f"size{index}", integer=True) for index in range(len(symbols))]
    text = PythonPrinter().doprint(expr.xreplace(dict(zip(symbols, names, strict=True))))
    text = text.replace("torch.sym_max", "max").replace("torch.sym_min", "min")
    function: Callable[..., Any] = eval(f"lambda {', '.join(map(str, names))}: {text}", {"math": math, "torch": torch})
    return function


def undecided_conditions_go_to(answerer: Answerer | None) -> AbstractContextManager[None]:
    """In this block and thread, ask `answerer` before failing on a condition that depends on data."""
    return _wrapping_evaluation(_answerer, answerer)


def guards_shown_to(observer: Callable[[torch.SymBool], None] | None) -> AbstractContextManager[None]:
    """In this block and thread, show `observer` each condition that the example decides."""
    return _wrapping_evaluation(_observer, observer)


def raising_at_guard(index: int, error: Exception) -> AbstractContextManager[None]:
    """Raise the error where a trace in this block makes the guard with this index. The traceback then shows where."""
    return _wrapping_evaluation(_trap, (index, error))


def read_first_symbol(size: Any) -> Any:
    """Return the symbol that an input's size had at first, before any guard fixed it."""
    return size.node._expr if isinstance(size, torch.SymInt) else None


def _evaluate_or_ask(env: ShapeEnv, size: Any, *args: Any, **kwargs: Any) -> Any:
    answerer, traces_asserts = _answerer.get(), env.trace_asserts
    if (observer := _observer.get()) and size.pytype is bool and size.hint is not None:
        with guards_shown_to(None):
            observer(torch.SymBool(size))
    # torch would take an `assert` to pass by itself, even one whose error the model catches.
    env.trace_asserts = traces_asserts and not answerer
    try:
        result = _evaluate(env, size, *args, **kwargs)
    except GuardOnDataDependentSymNode:
        answer = answerer(torch.SymBool(size)) if answerer and size.pytype is bool else None
        if answer is None:
            raise
        return sympy.true if answer else sympy.false
    finally:
        env.trace_asserts = traces_asserts
    if (trap := _trap.get()) and len(env.guards) > trap[0]:
        raise trap[1]
    return result


def _expect_and_trace(condition: SymNode, file: str, line: int) -> bool:
    """Serve `torch._check`. Export keeps a condition on integers as an assertion, and loses one on a float."""
    is_on_a_float = any(symbol_is_type(symbol, SymT.UNBACKED_FLOAT) for symbol in condition.expr.free_symbols)
    if is_on_a_float and _answerer.get() and get_proxy_mode():
        trace_assertion(torch.SymBool(condition), "")
    return _expect(condition, file, line)


_evaluate, _expect = ShapeEnv.evaluate_sym_node, SymNode.expect_true


@contextmanager
def _wrapping_evaluation(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Set the variable, and wrap the methods that read it, since torch has no hook. Other threads see no change."""
    uninteresting_files().add(__file__)  # Otherwise every guard would seem to come from the wrapper.
    token = variable.set(value)
    try:
        with (
            patch.object(ShapeEnv, "evaluate_sym_node", _evaluate_or_ask),
            patch.object(SymNode, "expect_true", _expect_and_trace),
        ):
            yield
    finally:
        variable.reset(token)
