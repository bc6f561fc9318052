"""Reads from the bytecode of a running function where an `if` or an `assert` leads, and what catches an error."""

import dis
from collections.abc import Sequence
from types import FrameType
from typing import Any

# An instruction whose name starts so has had an effect, such as an assignment or a call.
_ENDS_A_STATEMENT = ("STORE_", "DELETE_", "POP_TOP")
# An instruction with one of these in its name may not go on to the next.
_LEAVES_THE_BLOCK = ("JUMP", "RETURN", "YIELD", "FOR_ITER", "RERAISE")
_RAISE = "RAISE_VARARGS"
_LONGEST_MESSAGE = 200


class Branch:
    """A conditional jump. It has a side for each answer to its condition."""

    def __init__(self, instructions: Sequence[dis.Instruction], jump: int) -> None:
        self._instructions, self._jump = instructions, jump
        self._places = {instruction.offset: place for place, instruction in enumerate(instructions)}
        jumps_if = "_TRUE" in instructions[jump].opname
        self._sides = {jumps_if: self._places[instructions[jump].argval], not jumps_if: jump + 1}

    @classmethod
    def at(cls, frame: FrameType) -> "Branch | None":
        """Return the branch whose condition the frame is working out, if it is at one."""
        instructions = list(dis.get_instructions(frame.f_code))
        place = max(place for place, instruction in enumerate(instructions) if instruction.offset <= frame.f_lasti)
        # From Python 3.13, the condition becomes a bool in an instruction before the jump.
        while instructions[place].opname in ("TO_BOOL", "EXTENDED_ARG") or "bool(" in instructions[place].argrepr:
            place += 1
        name = instructions[place].opname
        return cls(instructions, place) if "JUMP" in name and ("_TRUE" in name or "_FALSE" in name) else None

    def always_raises(self, answer: bool) -> bool:
        """Return whether the side for this answer can lead only to an error."""
        return self._only_raises(self._sides[answer], unless_it_reaches=None)

    def raises_or_rejoins(self, answer: bool) -> bool:
        """Return whether the side for this answer leads to an error, or else joins the other side with nothing done."""
        return self._only_raises(self._sides[answer], unless_it_reaches=self._sides[not answer])

    def offsets_before_rejoining(self, answer: bool) -> range:
        """Return the offsets at which the function is on the side for this answer, and has not yet joined the other."""
        return range(self._instructions[self._jump].offset + 1, self._instructions[self._sides[not answer]].offset)

    def read_message(self, answer: bool) -> str:
        """Return the fixed words of the error on the side for this answer, with dots for those that it computes."""
        words = []
        for instruction in self._instructions[self._sides[answer] :]:
            if instruction.opname == _RAISE:
                break
            if instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str):
                words.append(instruction.argval)
            elif instruction.opname.startswith("FORMAT_"):
                words.append("...")
        return "".join(words)[:_LONGEST_MESSAGE]

    def _only_raises(self, start: int, unless_it_reaches: int | None) -> bool:
        for place in range(start, len(self._instructions)):
            name = self._instructions[place].opname
            if place == unless_it_reaches or name == _RAISE:
                return True
            if name.startswith(_ENDS_A_STATEMENT):  # This has had an effect, so from here only an error will do.
                unless_it_reaches = None
            elif any(word in name for word in _LEAVES_THE_BLOCK):
                target = self._places.get(self._instructions[place].argval, 0) if "JUMP" in name else 0
                if target <= place or not self._only_raises(target, unless_it_reaches):
                    return False
                if "_IF_" not in name:
                    return True
        return False


def has_raised(frame: FrameType) -> bool:
    """Return whether the frame has ended at a `raise` or an `assert` of its own."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == _RAISE


def may_catch(frame: FrameType) -> bool:
    """Return whether the frame is in a `try` with an `except`, or may be in a `contextlib.suppress`."""
    code: Any = dis.Bytecode(frame.f_code)
    instructions, offset, seen = list(code), frame.f_lasti, set()
    while offset not in seen:
        seen.add(offset)
        # The handler of an inner block lies in the block around it.
        for entry in code.exception_entries:
            if entry.start <= offset < entry.end:
                offset = entry.target
                handler = [one.opname for one in instructions if one.offset >= offset]
                if "suppress" in frame.f_code.co_names or _is_an_except_clause(handler):
                    return True
                break
    return False


def _is_an_except_clause(handler: Sequence[str]) -> bool:
    """Return whether a handler starts by matching the error, or by dropping it, as no `finally` or `with` does."""
    if handler[0] != "PUSH_EXC_INFO":
        return False
    first_action = next(name for name in handler[1:] if not name.startswith(("LOAD_", "BUILD_", "EXTENDED_ARG")))
    return first_action == "CHECK_EXC_MATCH" or handler[1] == "POP_TOP"
