"""Resolves data-dependent guards: the conditions on tensors' values that Python asks for while a model is traced.

If one side of the branch only raises, the trace takes the other and gets a check. The program then fails the calls that
the model would fail. If both sides of a branch on a size are valid, that is one of the `forks`.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from types import FrameType
from typing import Any, TypeVar

import torch

from lowerkit.errors import LowerkitError
from lowerkit.frontend.bytecode import Branch, has_raised, may_catch
from lowerkit.frontend.forks import ForkRecorder
from lowerkit.ir import provenance
from lowerkit.ir.checks import write_message
from lowerkit.ir.conditions import answer_as_for_any_size, answer_for_sizes_from
from lowerkit.upstream import symbols

_Result = TypeVar("_Result")
_DISTRIBUTIONS = "torch.distributions"


@dataclass(frozen=True)
class _Premise:
    """The first part of a condition such as `a and b`. It was answered so as to see the second part."""

    number: int
    frame: FrameType
    # While the frame is at one of these offsets, it is there only because of that answer.
    offsets: range
    # If this holds in a call, the model does not take that branch.
    avoided_if: Any


@dataclass(frozen=True)
class Route:
    """Says which path a trace takes."""

    # These are for the first forks.
    answers: tuple[bool, ...] = ()
    # Whether a branch on a dynamic dim of the inputs is a fork. If not, the trace holds only for the example's side.
    forks_on_dims: bool = False
    # Whether the question if a tensor is empty is a fork. If not, it is one of the `shortcuts`.
    forks_on_emptiness: bool = False


class DataGuards:
    """Answers the guards that export cannot decide, in one trace. They are numbered from 0.

    Attributes:
        shortcuts: The lines that ask whether a tensor is empty, which were answered with no.
    """

    def __init__(self, route: Route, raising: frozenset[int] = frozenset(), to_fail: int | None = None) -> None:
        """The guards in `raising` are known to lead to an error. The one `to_fail` gets the answer that does."""
        self._raising, self._to_fail = raising, to_fail
        self._route, self.recorder = route, ForkRecorder(route.answers)
        self._count = 0
        self._premises: list[_Premise] = []
        # By the calls that have led to it, this has the number and the line of a check whose error may be caught.
        self._catchable: dict[tuple[Any, ...], tuple[int, str]] = {}
        self.shortcuts: dict[str, None] = {}

    @classmethod
    def resolve_during(cls, trace: Callable[[ForkRecorder], _Result], route: Route) -> tuple[_Result, "DataGuards"]:
        """Run the trace, and again wherever it takes another run to learn where an answer leads."""
        guards = cls(route)
        while True:
            try:
                result = guards._run_trace(trace)
                break
            except Exception:
                # The second part of a condition may need no data, as in `if x.any() and self.strict: raise`.
                if not (fatal := [one.number for one in guards._premises if has_raised(one.frame)]):
                    raise
                guards = cls(route, guards._raising | {fatal[-1]})
        for number, line in guards._catchable.values():
            if cls(route, guards._raising, to_fail=number)._succeeds(trace):
                raise LowerkitError(
                    f"it catches the error that it raises at {line}, so that is a branch which depends on the values "
                    "in a tensor. Write it with torch.cond or torch.where."
                )
        return result, guards

    def list_notes(self) -> list[str]:
        """Tell the user of the answers."""
        return [f"The program takes the branch for a tensor that is not empty at {line}." for line in self.shortcuts]

    def _run_trace(self, trace: Callable[[ForkRecorder], _Result]) -> _Result:
        observer = self._observe if self._route.forks_on_dims else None
        with symbols.undecided_conditions_go_to(self._answer), symbols.guards_shown_to(observer):
            return trace(self.recorder)

    def _succeeds(self, trace: Callable[[ForkRecorder], object]) -> bool:
        with suppress(Exception):
            self._run_trace(trace)
            return True
        return False

    def _answer(self, condition: torch.SymBool) -> bool | None:
        frame = next(_list_models_frames(), None)
        branch = Branch.at(frame) if frame else None
        if not (frame and branch):
            if frame and _is_asked_directly(frame):
                return self.recorder.choose(condition, _name_line(frame))
            return answer_as_for_any_size(condition)  # The guard comes from inside an op.
        number, self._count = self._count, self._count + 1
        line = _name_line(frame)
        for failing in (False, True):
            if branch.always_raises(failing) or (number in self._raising and branch.raises_or_rejoins(failing)):
                if any(map(may_catch, callers := list(_list_models_frames()))):
                    self._catchable.setdefault(tuple((one.f_code, one.f_lasti) for one in callers), (number, line))
                self._trace_check(_negate_if(failing, condition), write_message(branch.read_message(failing), line))
                return failing if number == self._to_fail else not failing
        for failing in (False, True):
            # If the model caught the error on that side, the trace would go on as if every call had raised it.
            if branch.raises_or_rejoins(failing) and not any(map(may_catch, _list_models_frames())):
                offsets = branch.offsets_before_rejoining(failing)
                self._premises = [one for one in self._premises if (one.frame, one.offsets) != (frame, offsets)]
                self._premises.append(_Premise(number, frame, offsets, _negate_if(failing, condition)))
                return failing
        for_any_other_size = answer_for_sizes_from(1, condition)
        if for_any_other_size is None or self._route.forks_on_emptiness:
            return self.recorder.choose(condition, line)
        self.shortcuts[line] = None
        return for_any_other_size

    def _observe(self, condition: torch.SymBool) -> None:
        if (frame := next(_list_models_frames(), None)) and _is_asked_directly(frame):
            branch = Branch.at(frame)
            if not (branch and (branch.always_raises(True) or branch.always_raises(False))):
                self.recorder.observe(condition, _name_line(frame))

    def _trace_check(self, passes_if: Any, message: str) -> None:
        exemptions = [one.avoided_if for one in self._premises if one.frame.f_lasti in one.offsets]
        symbols.trace_assertion(reduce(operator.or_, exemptions, passes_if), message)
        if not exemptions:
            symbols.assume(passes_if)


def _name_line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _negate_if(negates: bool, condition: torch.SymBool) -> Any:
    return torch.sym_not(condition) if negates else condition


def _list_models_frames() -> Iterator[FrameType]:
    """Yield the frames of the model's own code, innermost first.

    `torch._assert` is an `assert` of its caller's, and `torch.distributions` checks its arguments as a model would.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not DataGuards._run_trace.__code__:
        checks_for_model = (
            frame.f_code is torch._assert.__code__ or frame.f_globals.get("__package__") == _DISTRIBUTIONS
        )
        if checks_for_model or provenance.is_users_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _is_asked_directly(models_frame: FrameType | None) -> bool:
    """Return whether the model itself has turned the condition into a Python bool, as `not` and `any` do."""
    frame = inspect.currentframe()
    while frame and frame.f_back is not models_frame:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "__bool__"
