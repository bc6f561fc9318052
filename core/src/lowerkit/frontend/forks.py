"""Notes the forks of a trace: the places where the model's Python code branches on a size, and both sides are valid.

The model is traced once for each path through them, and `merge_paths` makes one graph of those traces.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from lowerkit.errors import LowerkitError
from lowerkit.ir.conditions import find_sizes
from lowerkit.upstream import symbols
from lowerkit.upstream.pytorch import MODULO

# A trace has a check at each fork, whose message starts with this and goes on with the fork's number.
MARKER = "the path of this trace is taken at fork"
# Each path takes a trace of its own, and room in the program.
MOST_PATHS = 16


@dataclass(frozen=True)
class Fork:
    # This holds on the side that the trace has taken.
    condition: sympy.Basic
    answer: bool
    line: str
    # This is what torch knew of the sizes just before.
    before: symbols.Knowledge

    @property
    def is_on_data(self) -> bool:
        return any(map(symbols.depends_on_data, self.condition.free_symbols))


class ForkRecorder:
    """Chooses the path of one trace, and marks it in the graph."""

    def __init__(self, answers: Sequence[bool] = ()) -> None:
        """The first forks get these answers, and any other on data gets False. The example decides one on a dim."""
        self._answers = answers
        self.forks: list[Fork] = []

    def choose(self, question: torch.SymBool, line: str) -> bool | None:
        """Answer a question that only the data could, unless it is about more than sizes."""
        expr, env = question.node.expr, question.node.shape_env
        from_data = filter(symbols.depends_on_data, expr.free_symbols)
        if not all(symbol.is_integer and symbols.is_a_size(symbol, env) for symbol in from_data):
            return None
        if (earlier := self._find_earlier_answer(expr)) is not None:
            return earlier
        answer = len(self.forks) < len(self._answers) and self._answers[len(self.forks)]
        symbols.assume(self._mark(question, answer, line))
        return answer

    def observe(self, question: torch.SymBool, line: str) -> None:
        """Take note of a question about dims, if the other answer is possible too. One on a remainder stays a guard."""
        expr, env, answer = question.node.expr, question.node.shape_env, bool(question.node.hint)
        if expr.has(*MODULO) or not expr.free_symbols:
            return
        conditions = [*self.list_conditions_on_dims(), sympy.Not(expr) if answer else expr]
        if find_sizes(conditions, _find_bounds(conditions, env), {}) is not None:
            self._mark(question, answer, line)

    def list_conditions_on_dims(self) -> list[sympy.Basic]:
        return [fork.condition for fork in self.forks if not fork.is_on_data]

    def _find_earlier_answer(self, expr: sympy.Basic) -> bool | None:
        taken = [fork.condition for fork in self.forks]
        return True if expr in taken else False if sympy.Not(expr) in taken else None

    def _mark(self, question: torch.SymBool, answer: bool, line: str) -> Any:
        if len(self.forks) == MOST_PATHS:
            raise refuse_many_paths(line)
        holds: Any = question if answer else torch.sym_not(question)
        fork = Fork(holds.node.expr, answer, line, symbols.Knowledge.of(question.node.shape_env))
        symbols.trace_assertion(holds, f"{MARKER} {len(self.forks)} ")
        self.forks.append(fork)
        return holds


def refuse_many_paths(line: str) -> LowerkitError:
    return LowerkitError(
        f"its branches on sizes, such as that at {line}, make more than {MOST_PATHS} paths through it. Write a loop "
        "with torch.while_loop, and the other branches with torch.cond or torch.where."
    )


def _find_bounds(conditions: Sequence[sympy.Basic], env: Any) -> Mapping[sympy.Symbol, tuple[int, int]]:
    return {symbol: symbols.find_bounds(symbol, env) for one in conditions for symbol in one.free_symbols}
