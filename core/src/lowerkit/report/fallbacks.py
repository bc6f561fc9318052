"""Groups the ops that fell back, judges whether each group matters, and gives each its next step."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from lowerkit.report import reading
from lowerkit.report.advice import advise, is_backends_fault
from lowerkit.report.reading import PORTABLE, Facts
from lowerkit.wording import cost, counted, in_percent, list_places, why_not

# Portable kernels are tens of times slower than a delegate's, so this little of the arithmetic is felt.
_SHARE_ON_PORTABLE = 0.001
# An op that only went to a later backend in the list matters from this share of the arithmetic.
_SHARE_ON_A_LATER_BACKEND = 0.05
# With a profile, an op on the portable kernels matters from this share of the time.
_SHARE_OF_TIME = 0.02
_CHECK = "aten._assert_async.msg"


@dataclass(frozen=True)
class Fallback:
    """The ops of one method that fell back from one line, for one op of the user's.

    Attributes:
        name: The op that the user wrote, though only its pieces may be in the program.
        count: How often the user's op occurs.
        indices: The places of the pieces among the report's ops.
        share: Of the method's time if that was measured, or else of its arithmetic.
        cost: What was measured of it in one call, such as "2.1 ms", or else nothing.
        cuts: Whether delegate calls come both before and after it, so that it parts them.
    """

    method: str
    name: str
    backend: str
    source: str
    reason: str
    next_step: str
    modules: Sequence[str]
    count: int
    indices: Sequence[int]
    share: float
    cost: str
    cuts: bool
    matters: bool

    @property
    def is_timed(self) -> bool:
        return bool(self.cost)

    @property
    def line(self) -> str:
        return PurePath(self.source).name


def list_fallbacks(facts: Facts) -> list[Fallback]:
    """Return the groups, with the costliest first."""
    ops = facts["ops"]
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    delegated = {
        (op["first_piece"], reading.shorten_op(op["op"]))
        for op in ops
        if not _has_fallen_back(op) and not reading.is_conversion(op)
    }
    for index, op in enumerate(ops):
        if _has_fallen_back(op):
            # If the user's op itself is delegated, this one only helps it, as one that prepares a mask does.
            is_helper = (op["first_piece"], reading.name_users_op(op)) in delegated
            name = reading.shorten_op(op["op"]) if is_helper else reading.name_users_op(op)
            groups[op["method"], name, op["backend"], op["source"]].append(index)
    between, flops = _find_ops_between_delegates(ops), reading.count_flops(facts)
    costs = {method: _read_costs(facts, method) for method in flops}
    # A trace cannot tell which op a kernel in a branch or a loop belongs to, unless only one op has any.
    untraced = Counter(key[0] for key, indices in groups.items() if _has_untraced_ops(ops, indices))
    fallbacks = []
    for (method, name, backend, source), indices in groups.items():
        members = sorted((ops[index] for index in indices), key=lambda op: -op["flops"])
        main = max(members, key=is_backends_fault)
        # An op that only moves data or counts is cheap wherever it stands.
        cuts = any(index in between and ops[index]["flops"] and _gives_floats(ops[index]) for index in indices)
        (by_instruction, unit), measured = costs[method], ""
        has_loop = _has_untraced_ops(ops, indices)
        if by_instruction and backend == PORTABLE and (not has_loop or untraced[method] == 1):
            instructions = {op["instruction"] for op in members} - (set() if has_loop else {None})
            amount = sum(by_instruction.get(instruction, 0) for instruction in instructions)
            measured, share = cost(amount, unit), amount / (sum(by_instruction.values()) or 1)
            matters = share >= _SHARE_OF_TIME
        else:
            share = sum(op["flops"] for op in members) / (flops[method] or 1)
            matters = cuts or share >= (_SHARE_ON_PORTABLE if backend == PORTABLE else _SHARE_ON_A_LATER_BACKEND)
        fallback = Fallback(
            method,
            name,
            backend,
            source,
            why_not(main),
            advise(main, name),
            modules=list(dict.fromkeys(ops[index]["module"] for index in indices)),
            count=len({ops[index]["first_piece"] for index in indices}),
            indices=indices,
            share=share,
            cost=measured,
            cuts=cuts,
            matters=matters or is_backends_fault(main),
        )
        fallbacks.append(fallback)
    return sorted(fallbacks, key=lambda one: (not one.matters, -one.share))


def sum_up_harmless(fallbacks: Sequence[Fallback]) -> str:
    """Return the one line into which the fallbacks that do not matter are folded."""
    names = list(dict.fromkeys(fallback.name for fallback in fallbacks))
    return f"{counted(sum(fallback.count for fallback in fallbacks), 'harmless fallback')}: {', '.join(names)}"


def describe_checks(facts: Facts, method: str | None = None) -> str:
    """Return a line on the checks of a call that one method, or the program, makes. Their ops are no fallbacks."""
    ops = [op for op in facts["ops"] if method in (None, op["method"])]
    if not (checking := [op for op in ops if op["serves_check"]]):
        return ""
    count = sum(op["op"] == _CHECK for op in checking)
    share = sum(op["flops"] for op in checking) / (sum(op["flops"] for op in ops) or 1)
    return (
        f"Checks of each call: {count}, as {counted(len(checking), 'op')} on the portable kernels with "
        f"{in_percent(share)} of the arithmetic, {list_places(checking)}"
    )


def _has_fallen_back(op: Mapping[str, Any]) -> bool:
    return (op["backend"] == PORTABLE or bool(op["reasons"])) and not op["serves_check"]


def _gives_floats(op: Mapping[str, Any]) -> bool:
    """An op whose results are not recorded is taken to give floats."""
    return not op["results"] or any("float" in result["dtype"] for result in op["results"])


def _find_ops_between_delegates(ops: Sequence[Mapping[str, Any]]) -> set[int]:
    """Return the ops that fell back, and that lie on a path from one op on its first backend to another."""
    stays = [not _has_fallen_back(op) and not op["serves_check"] for op in ops]
    after: set[int] = set()
    before: set[int] = set()
    for index, op in enumerate(ops):
        if not stays[index] and any(stays[source] or source in after for source in op["reads"]):
            after.add(index)
    for index in reversed(range(len(ops))):
        if stays[index] or index in before:
            before.update(source for source in ops[index]["reads"] if not stays[source])
    return after & before


def _has_untraced_ops(ops: Sequence[Mapping[str, Any]], indices: Sequence[int]) -> bool:
    return any(
        ops[index]["instruction"] is None and ops[index]["flops"]
        for index in indices
        if ops[index]["partition"] is None
    )


def _read_costs(facts: Facts, method: str) -> tuple[dict[int | None, float], str]:
    """Return the cost of each instruction, and its unit. Those that belong to no op are together under None.

    A profile comes before the timing that `lower` has made, unless a simulator's time would swamp it.
    """
    profile = reading.read_profiles(facts).get(method)
    measured = profile if profile and not profile["simulated"] else facts["timings"].get(method, {"steps": []})
    known = {one["instruction"] for one in (*facts["ops"], *facts["partitions"]) if one["method"] == method}
    unit = reading.read_unit(measured)
    costs: dict[int | None, float] = defaultdict(float)
    for step in measured["steps"]:
        costs[step["instruction"] if step["instruction"] in known else None] += step[unit]
    return costs, unit
