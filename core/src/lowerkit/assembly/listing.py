"""The instructions of the routine that is being written, before they have numbers and their values have memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


class Block:
    """The body of a branch or a loop. A value that is computed in it means nothing once it has ended."""

    has_ended = False


class Value:
    """A place in the runtime's table of values.

    Attributes:
        block: Where it is computed. A constant has none, and nor has what is kept between calls.
        is_kept: It keeps its content from one call of the routine to the next.
    """

    block: Block | None = None
    is_kept = False

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the routine runs, so branch on it with `when`")


@dataclass(eq=False)
class Instruction:
    """One instruction.

    Attributes:
        operands: Values, Python constants, and lists of those.
        results: What it writes. A step is dropped if it has results and nothing reads them.
    """

    operands: Sequence[Any] = ()
    results: Sequence[Value] = ()

    def list_read(self) -> list[Value]:
        flat = [item for one in self.operands for item in (one if isinstance(one, list) else [one])]
        return [item for item in flat if isinstance(item, Value)]


@dataclass(eq=False)
class KernelCall(Instruction):
    # This is the name with its overload, such as "aten::add.out".
    kernel: str = ""


class Move(Instruction):
    """Gives a number the value of its operand."""


class Label(Instruction):
    """Marks the place to which a jump goes."""


@dataclass(eq=False)
class Jump(Instruction):
    """Goes to its label unless its operand is true."""

    label: Label = field(default_factory=Label)


@dataclass(eq=False)
class Check(Instruction):
    """Refuses the call unless its operand is true."""

    message: str = ""


@dataclass(eq=False)
class CompiledCall(Instruction):
    """Runs a compiled method of the same program."""

    method: str = ""


@dataclass
class Listing:
    # By the name of each compiled method, this has its plan in ExecuTorch's schema.
    plans: Mapping[str, Any]
    # This counts the routines of a program, from 1.
    number: int
    # The routine runs these compiled methods on the state that they have when an app calls them.
    shared: set[str] = field(default_factory=set)
    steps: list[Instruction] = field(default_factory=list)
    block: Block = field(default_factory=Block)

    def append(self, step: Instruction) -> None:
        for value in (*step.list_read(), *step.results):
            if value.block and value.block.has_ended:
                raise ValueError("a value is used after the block that computes it. Carry it out in a variable")
        self.steps.append(step)

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer, self.block = self.block, Block()
        yield
        self.block.has_ended, self.block = True, outer

    def list_needed_steps(self, outputs: Sequence[Value]) -> list[Instruction]:
        """Return the steps without those whose results nothing uses, such as offsets that no caller asks for."""
        writers: dict[int, list[Instruction]] = {}
        for step in self.steps:
            for value in step.results:
                writers.setdefault(id(value), []).append(step)
        waiting = [step for step in self.steps if not step.results or isinstance(step, CompiledCall)]
        waiting.append(Instruction(outputs))
        needed = set(waiting)
        while waiting:
            for value in waiting.pop().list_read():
                found = [step for step in writers.pop(id(value), ()) if step not in needed]
                needed.update(found)
                waiting += found
        return [step for step in self.steps if step in needed]


# Operators have no room for a further argument, so they find the listing here.
_CURRENT: ContextVar[Listing] = ContextVar("listing")


def current() -> Listing:
    return _CURRENT.get()


@contextmanager
def writing(listing: Listing) -> Iterator[None]:
    before = _CURRENT.set(listing)
    try:
        yield
    finally:
        _CURRENT.reset(before)
