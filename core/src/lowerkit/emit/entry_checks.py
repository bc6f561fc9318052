"""The checks with which a method starts: that its inputs have sizes it was lowered for, and that its state is shared.

The runtime itself holds a dynamic input only to its rank, and to the number of elements for which it has room.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from lowerkit.runtime.signature import formulas
from lowerkit.runtime.signature.signature import Signature
from lowerkit.upstream.file_format import schema
from lowerkit.upstream.file_outline import STATE_MEMORY
from lowerkit.upstream.refusals import Prologue, Variable, make_tensor

# Memory that nothing has written is most unlikely to hold this number.
_MARK = 0x4C6F7765724B6974
_MARK_BYTES = torch.int64.itemsize


def check_sizes(prologue: Prologue, plan: Any, signature: Signature) -> None:
    """Have the method make the checks of `Signature.sizes`."""
    slots = [slot for slot in signature.inputs if slot.reaches_runtime]
    # Each has the formula of a size, the size in a call, and the words for it.
    axes: list[tuple[str | int, Variable, str]] = []
    for slot, given in zip(slots, map(Variable, plan.inputs), strict=True):
        if slot.number:
            axes.append((slot.number, prologue.read_number(given), f"argument {slot.name!r}"))
        elif any(isinstance(size, str) for size in slot.shape):
            for axis, size in enumerate(slot.shape):
                axes.append((size, prologue.read_size(given, axis), f"dimension {axis} of {slot.name!r}"))

    sizes: dict[str, Any] = {}
    for formula, given, what in sorted(axes, key=lambda axis: formulas.order_of_solving(axis[0])):
        unknown = formulas.names(formula) - set(sizes)
        for name in unknown:
            sizes[name] = given if formula == name else formulas.solve(formula, name, given, sizes, prologue.apply)
            low, high = signature.bounds[name]
            is_within = formulas.evaluate(f"{low} <= {name} and {name} <= {high}", sizes, prologue.apply)
            prologue.require(is_within, f"{what} is {formula}, and {name} must be from {low} to {high}")
        if formula not in unknown:
            is_equal = prologue.apply(operator.eq, given, formulas.evaluate(formula, sizes, prologue.apply))
            prologue.require(is_equal, f"{what} must be {formula}")
    for condition in signature.conditions:
        prologue.require(formulas.evaluate(condition, sizes, prologue.apply), f"the sizes must have {condition}")


def check_state_is_shared(
    prologues: Mapping[str, Prologue],
    plans: Sequence[Any],
    partners: Mapping[str, Collection[str]],
    starts: list[bytes],
) -> None:
    """Have each method refuse to run until its partners, with which it shares state, are loaded into its memory.

    A `Module` gives each method memory of its own unless it is told otherwise. And it loads a method at its first call,
    which sets the state back. So each method has a mark behind the state, which loading it writes as it does the
    state's starting values. `starts` has those values, and gets the mark's.
    """
    sharers = [plan for plan in plans if partners.get(plan.name)]
    if not sharers:
        return
    end_of_state = max(size for plan in plans for size in plan.non_const_buffer_sizes[STATE_MEMORY : STATE_MEMORY + 1])
    first = end_of_state + -end_of_state % _MARK_BYTES
    offsets = {plan.name: first + index * _MARK_BYTES for index, plan in enumerate(sharers)}
    starts.append(_MARK.to_bytes(_MARK_BYTES, "little"))

    def make_mark(method: str, start: int = 0) -> Any:
        high, low = divmod(offsets[method], 1 << 32)
        return make_tensor(torch.int64, [1], schema.AllocationDetails(STATE_MEMORY, low, high), start)

    for plan in sharers:
        plan.non_const_buffer_sizes[STATE_MEMORY] = first + len(sharers) * _MARK_BYTES
        prologue = prologues[plan.name]
        prologue.add_tensor(make_mark(plan.name, start=len(starts) - 1))
        for partner in partners[plan.name]:
            mark = prologue.read_number(prologue.add_tensor(make_mark(partner)))
            prologue.require(
                prologue.apply(operator.eq, mark, _MARK),
                f"it shares state with {partner!r}, so both must be loaded first, in a Module with share_memory_arenas",
            )
