"""Groups the ops that fell back, judges whether each group matters, and says what can be done about it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from lowerkit.report.reading import PORTABLE, Facts, count_flops, find_profile, name_users_op, read_unit, shorten_op
from lowerkit.wording import counted, why_not

# Portable kernels are tens of times slower than a delegate's, so this little of the arithmetic is felt.
_SHARE_ON_PORTABLE = 0.001
_SHARE_ON_A_LATER_BACKEND = 0.05
_SHARE_OF_TIME = 0.02
_FAULTS = ("demoted by verification", "a bug in the backend")
# For the first of these patterns that a reason has, this is the next step. docs/fallbacks.md says more.
_NEXT_STEPS = {
    "demoted by verification": 'Send the backend\'s authors the file that Verify(reproducers="folder") saves.',
    "a bug in the backend": "Report it to the backend's authors, with the traceback that the logger lowerkit has.",
    "no backend was given": 'Give lower a backend, such as backends=["xnnpack"].',
    "kept off by skip": "You asked for this. Narrow the skip pattern if it takes in too much.",
    "control flow runs in the runtime|would only move data": "Nothing can be gained here.",
    "only run together with an op": "Act on the reason for which its neighbour fell back.",
    "depends on the values in a tensor": (
        'Use a mask of fixed size with torch.where, or list "xnnpack" among the backends if it is not.'
    ),
    "dynamic": "Make that dim fixed, or lower one method for each size.",
    "not quantized|only int8|in float": 'Let int8 cover this op, or list "xnnpack" after this backend.',
    r"torch\.(u?int|bool|float64|complex)": "Compute this step in float32.",
    "no rule for|does not take it": "Write {op} with ops that the backend has, or list another backend that has it.",
    "": "Change what the reason names, if the model allows, or list another backend that takes it.",
}


@dataclass(frozen=True)
class Fallback:
    """The ops of one method that fell back from one line, for one op of the user's.

    Attributes:
        name: The op that the user wrote, though only its pieces may be in the program.
        count: How often the user's op occurs.
        indices: The places of the pieces among the report's ops.
        share: Of the method's time if that was measured, or else of its arithmetic.
        cuts: Whether delegate calls come both before and after it, so that it parts them.
    """

    method: str
    name: str
    backend: str
    source: str
    reason: str
    modules: Sequence[str]
    count: int
    indices: Sequence[int]
    share: float
    is_timed: bool
    cuts: bool
    matters: bool

    @property
    def next_step(self) -> str:
        advice = next(advice for pattern, advice in _NEXT_STEPS.items() if re.search(pattern, self.reason))
        return advice.format(op=self.name)

    @property
    def line(self) -> str:
        return PurePath(self.source).name


def list_fallbacks(facts: Facts) -> list[Fallback]:
    """Return the groups, with the costliest first."""
    ops = facts["ops"]
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    delegated = {(op.get("first_piece"), shorten_op(op["op"])) for op in ops if not _has_fallen_back(op)}
    for index, op in enumerate(ops):
        if _has_fallen_back(op):
            # If the user's op itself is delegated, this one only helps it, as one that prepares a mask does.
            is_helper = (op.get("first_piece", index), name_users_op(op)) in delegated
            name = shorten_op(op["op"]) if is_helper else name_users_op(op)
            groups[op["method"], name, op["backend"], op["source"]].append(index)
    between, flops = _find_ops_between_delegates(ops), count_flops(facts)
    times = {method: _read_shares_of_time(facts, method) for method in flops}
    fallbacks = []
    for (method, name, backend, source), indices in groups.items():
        members = sorted((ops[index] for index in indices), key=lambda op: -op["flops"])
        reason = max(map(why_not, members), key=_tells_of_a_fault)
        # An op that only moves data or counts is cheap wherever it stands.
        cuts = any(index in between and ops[index]["flops"] and _gives_floats(ops[index]) for index in indices)
        if is_timed := bool(times[method]) and backend == PORTABLE:
            share = sum(times[method].get(op["instruction"], 0) for op in members)
            matters = share >= _SHARE_OF_TIME
        else:
            share = sum(op["flops"] for op in members) / (flops[method] or 1)
            matters = cuts or share >= (_SHARE_ON_PORTABLE if backend == PORTABLE else _SHARE_ON_A_LATER_BACKEND)
        fallback = Fallback(
            method,
            name,
            backend,
            source,
            reason,
            modules=list(dict.fromkeys(ops[index]["module"] for index in indices)),
            count=len({ops[index].get("first_piece", index) for index in indices}),
            indices=indices,
            share=share,
            is_timed=is_timed,
            cuts=cuts,
            matters=matters or _tells_of_a_fault(reason),
        )
        fallbacks.append(fallback)
    return sorted(fallbacks, key=lambda one: (not one.matters, -one.share))


def sum_up_harmless(fallbacks: Sequence[Fallback]) -> str:
    """Return the one line into which the fallbacks that do not matter are folded."""
    names = list(dict.fromkeys(fallback.name for fallback in fallbacks))
    return f"{counted(sum(fallback.count for fallback in fallbacks), 'harmless fallback')}: {', '.join(names)}"


def _has_fallen_back(op: Mapping[str, Any]) -> bool:
    return op["backend"] == PORTABLE or bool(op["reasons"])


def _tells_of_a_fault(reason: str) -> bool:
    return any(fault in reason for fault in _FAULTS)


def _gives_floats(op: Mapping[str, Any]) -> bool:
    return any("float" in result["dtype"] for result in op["results"]) if "results" in op else True


def _find_ops_between_delegates(ops: Sequence[Mapping[str, Any]]) -> set[int]:
    """Return the ops that fell back, and that lie on a path from one op on its first backend to another."""
    stays = [not _has_fallen_back(op) for op in ops]
    after: set[int] = set()
    before: set[int] = set()
    for index, op in enumerate(ops):
        if not stays[index] and any(stays[source] or source in after for source in op["reads"]):
            after.add(index)
    for index in reversed(range(len(ops))):
        if stays[index] or index in before:
            before.update(source for source in ops[index]["reads"] if not stays[source])
    return after & before


def _read_shares_of_time(facts: Facts, method: str) -> dict[int, float]:
    """Return each instruction's share, unless there is no profile or a simulator's time would swamp it."""
    profile = find_profile(facts, method)
    if not profile or profile["simulated"]:
        return {}
    unit = read_unit(profile)
    total = sum(step[unit] for step in profile["steps"]) or 1
    return {step["instruction"]: step[unit] / total for step in profile["steps"]}
