"""A routine's branches, loops, variables, checks, and calls to the program's compiled methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import overload

import torch

from lowerkit.assembly.arrays import INT, Array, empty
from lowerkit.assembly.listing import Check, CompiledCall, Jump, Label, current
from lowerkit.assembly.numbers import Int, Number, as_number
from lowerkit.upstream.file_outline import DTYPES, is_a


@contextmanager
def when(condition: Number) -> Iterator[None]:
    """Run the block only if the condition holds."""
    listing, end = current(), Label()
    listing.append(Jump([condition], label=end))
    with listing.nested():
        yield
    listing.append(end)


class Loop:
    def __init__(self) -> None:
        self.start, self.end = Label(), Label()

    def leave_unless(self, condition: Number | bool) -> None:
        current().append(Jump([condition], label=self.end))

    def leave(self) -> None:
        self.leave_unless(False)


@contextmanager
def loop() -> Iterator[Loop]:
    """Run the block again and again, until it leaves."""
    listing, rounds = current(), Loop()
    listing.append(rounds.start)
    with listing.nested():
        yield rounds
    listing.append(Jump([False], label=rounds.start))
    listing.append(rounds.end)


def each(stop: Int, start: Int = 0, step: Int = 1) -> Iterator[Number]:
    """Yield a counter once, for the body of a `for` that the routine runs for each number from `start` up to `stop`."""
    counter = as_number(start)
    with loop() as rounds:
        rounds.leave_unless(counter < stop)
        yield counter
        counter.set(counter + step)


@overload
def variable(start: Array, room: int | None = None) -> Array: ...
@overload
def variable(start: Number | float) -> Number: ...
def variable(start: Array | Number | float, room: int | None = None) -> Array | Number:
    """Return a copy that can be changed, also inside a block. `room` bounds an array that is to grow."""
    if not isinstance(start, Array):
        return as_number(start)
    copy = Array(start.dtype, start.bound if room is None else (room, *start.bound[1:]))
    copy.set(start)
    return copy


def kept(start: float) -> Number:
    """Return a variable that keeps its value from one call to the next."""
    return Number(start, is_kept=True)


def kept_array(*bound: int, dtype: torch.dtype = INT) -> Array:
    """Return an array that keeps its content from one call to the next. If it has one dim, it starts empty."""
    result, is_fresh = Array(dtype, bound), kept(True)
    result.is_kept = True
    if len(bound) == 1:
        with when(is_fresh):
            result.set(empty(dtype))
            is_fresh.set(False)
    return result


def require(condition: Number, message: str) -> None:
    """Refuse the call unless the condition holds. What the routine has changed until then stays changed."""
    current().append(Check([condition], message=message))


def call(method: str, *inputs: Array) -> list[Array]:
    """Run one of the program's compiled methods, and return its outputs.

    The routine has its own copy of the method's state, unless it has called `share_state`.
    """
    plan = current().plans[method]
    wanted, outputs = ([plan.values[number].val for number in numbers] for numbers in (plan.inputs, plan.outputs))
    operands = [given.to(DTYPES[tensor.scalar_type]) for given, tensor in zip(inputs, wanted, strict=True)]
    results = [Array(DTYPES[tensor.scalar_type], tensor.sizes) for tensor in outputs]
    current().append(CompiledCall(operands, results, method))
    return results


def share_state(method: str, buffer: str) -> Array | None:
    """Have the routine run a method on the state that the method has itself, which saves the memory of a copy.

    Python's bindings allocate the state of all methods at once, whichever are called. Where methods share their memory,
    a call of the method, of another routine, or just loading either, then changes the routine's state too. The routine
    must notice that by one of the method's buffers, so nothing is shared if it cannot read that one.

    Args:
        method: One of the program's compiled methods.
        buffer: The path of a buffer in its module.

    Returns:
        The buffer, or None if a delegate holds it.
    """
    listing, ending = current(), f"_{buffer.replace('.', '_')}"
    for tensor in (value.val for value in listing.plans[method].values if is_a(value.val, "Tensor")):
        named = tensor.extra_tensor_info
        if tensor.allocation_info and named and named.fully_qualified_name.endswith(ending):
            result = Array(DTYPES[tensor.scalar_type], tensor.sizes)
            result.place, result.block, result.is_kept, result.is_static = tensor.allocation_info, None, True, True
            listing.shared.add(method)
            return result
    return None


def get_routine_number() -> int:
    """Return a number above 0 that no other routine of the program has."""
    return current().number


def find_output_bound(method: str) -> tuple[int, ...]:
    """Return the largest shape of a compiled method's first output."""
    plan = current().plans[method]
    return tuple(plan.values[plan.outputs[0]].val.sizes)
