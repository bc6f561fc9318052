"""Makes a method fail a call, with the instructions that every ExecuTorch runtime has.

The runtime has no assertion. So a check jumps over a call to its built-in `et_view`, which asks for a negative
size. That needs no kernel to be linked, touches no memory, and ends the call with `InvalidArgument`. The runtime
logs the number of the instruction, which tells the check.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from lowerkit.upstream.file_format import scalar_type_enum, schema
from lowerkit.upstream.file_outline import Pte, read_pte_layout

# The runtime has these functions of numbers, under these names.
_BUILT_IN: Mapping[Callable[..., Any], str] = {
    **{function: function.__name__ for function in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{function: function.__name__ for function in (operator.floordiv, operator.truediv, math.ceil, math.trunc, round)},
    **{function: function.__name__ for function in (operator.eq, operator.lt, operator.le, operator.gt, operator.ge)},
    float: "sym_float",
    max: "sym_max",
    min: "sym_min",
}
# No program has this number by chance, so it can be found in a file.
_IMPOSSIBLE_SIZE = -0x5265_6675_7365_6421
_SCALARS = {bool: schema.Bool, int: schema.Int, float: schema.Double, str: schema.String}


class JumpWriter(ABC):
    """Appends instructions that branch. An operand is a value of the plan, or a Python number or text."""

    # The instructions are appended to this list, whose first has the place `_start` in the method.
    _instructions: list[Any]
    _start = 0

    def require(self, condition: Any, message: str) -> None:
        """Fail the call unless the condition holds."""
        with self._only_if(condition):
            past_the_refusal = self._jump_unless(False)
        # This move does nothing. It holds the refusal's place and its message until `finish_refusals`.
        text = self._look_up(message)
        self._instructions.append(schema.Instruction(schema.MoveCall(text, text)))
        past_the_refusal.destination_instruction = self._next_place

    @abstractmethod
    def _look_up(self, operand: Any) -> int:
        """Return the operand's number among the plan's values, to which a Python value is added."""

    @property
    def _next_place(self) -> int:
        return self._start + len(self._instructions)

    @contextmanager
    def _only_if(self, condition: Any) -> Iterator[None]:
        jump = self._jump_unless(condition)
        yield
        jump.destination_instruction = self._next_place

    def _jump_unless(self, condition: Any) -> Any:
        """Append a jump, whose destination the caller sets."""
        jump = schema.JumpFalseCall(self._look_up(condition), 0)
        self._instructions.append(schema.Instruction(jump))
        return jump


def finish_refusals(plan: Any) -> dict[int, str]:
    """Put the failing call in the place of each stand-in, and return the messages by the number of that instruction."""
    messages, failing_call = {}, None
    for place, instruction in enumerate(plan.chains[0].instructions):
        call = instruction.instr_args
        if isinstance(call, schema.MoveCall) and isinstance(text := plan.values[call.move_from].val, schema.String):
            messages[place], plan.values[call.move_from] = text.string_val, schema.EValue(schema.Null())
            instruction.instr_args = failing_call = failing_call or _make_failing_call(plan)
    return messages


def without_refusals(pte: Pte) -> bytes:
    """Return a copy of a file whose checks run as before, but let every call go on."""
    end, size = read_pte_layout(pte).flatbuffer_end, _IMPOSSIBLE_SIZE.to_bytes(8, "little", signed=True)
    return b"".join([pte[:end].replace(size, bytes(8)), memoryview(pte)[end:]])


def _make_failing_call(plan: Any) -> Any:
    size = _add_value(plan, schema.Int(_IMPOSSIBLE_SIZE))
    arguments = [make_tensor(torch.uint8, [0]), schema.IntList([size]), make_tensor(torch.uint8, [0])]
    return make_call(plan, "executorch_prim::et_view", "default", [_add_value(plan, x) for x in arguments])


@dataclass(frozen=True)
class Variable:
    """A value of a plan, which is known only while the method runs."""

    number: int


class Prologue(JumpWriter):
    """Writes checks that a method makes before its first instruction. Its values are `Variable`s."""

    def __init__(self, plan: Any) -> None:
        self._plan = plan
        self._instructions = []

    def add_tensor(self, tensor: Any) -> Variable:
        return Variable(_add_value(self._plan, tensor))

    def read_size(self, tensor: Variable, dim: int) -> Variable:
        return self._call("aten::sym_size", "int", tensor, dim)

    def read_number(self, tensor: Variable) -> Variable:
        return self._call("aten::_local_scalar_dense", "", tensor)

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Compute a function of numbers or truth values."""
        if not any(isinstance(operand, Variable) for operand in operands):
            return function(*operands)
        if function in (max, min) and len(operands) > 2:
            return self.apply(function, operands[0], self.apply(function, *operands[1:]))
        if function in _BUILT_IN:
            return self._call(f"executorch_prim::{_BUILT_IN[function]}", "Scalar", *operands)
        return self._compose(function, *operands)

    def insert(self) -> int:
        """Put the instructions at the start of the method, and return by how many places its own have moved."""
        own, count = self._plan.chains[0].instructions, len(self._instructions)
        for call in (instruction.instr_args for instruction in own):
            if isinstance(call, schema.JumpFalseCall):
                call.destination_instruction += count
        own[:0] = self._instructions
        return count

    def _compose(self, function: Callable[..., Any], a: Any, b: Any = None) -> Any:
        """Compute a function that the runtime lacks from those that it has."""
        apply = self.apply
        ways: Mapping[Callable[..., Any], Callable[[], Any]] = {
            operator.not_: lambda: self._choose(a, False, True),
            operator.and_: lambda: self._choose(a, b, False),
            operator.or_: lambda: self._choose(a, True, b),
            operator.ne: lambda: apply(operator.not_, apply(operator.eq, a, b)),
            # The runtime's own remainder has the sign of the dividend.
            operator.mod: lambda: apply(operator.sub, a, apply(operator.mul, apply(operator.floordiv, a, b), b)),
            math.floor: lambda: apply(operator.neg, apply(math.ceil, apply(operator.neg, a))),
            abs: lambda: apply(max, a, apply(operator.neg, a)),
        }
        return ways[function]()

    def _choose(self, condition: Any, if_true: Any, if_false: Any) -> Variable:
        result = self._look_up(False)
        self._instructions.append(schema.Instruction(schema.MoveCall(self._look_up(if_false), result)))
        with self._only_if(condition):
            self._instructions.append(schema.Instruction(schema.MoveCall(self._look_up(if_true), result)))
        return Variable(result)

    def _call(self, name: str, overload: str, *operands: Any) -> Variable:
        """Append a call to a built-in function, which overwrites its last argument with a result of any type."""
        arguments = [*map(self._look_up, operands), self._look_up(0)]
        self._instructions.append(schema.Instruction(make_call(self._plan, name, overload, arguments)))
        return Variable(arguments[-1])

    def _look_up(self, operand: Any) -> int:
        if isinstance(operand, Variable):
            return operand.number
        return _add_value(self._plan, make_scalar(operand))


def make_scalar(value: float | str | None) -> Any:
    return schema.Null() if value is None else _SCALARS[type(value)](value)


def make_tensor(dtype: torch.dtype, sizes: Sequence[int], place: Any = None, start: int = 0) -> Any:
    """Return a tensor of the schema at this place in planned memory. `start` numbers its starting value, if any."""
    return schema.Tensor(
        scalar_type=scalar_type_enum(dtype),
        storage_offset=0,
        sizes=list(sizes),
        dim_order=list(range(len(sizes))),
        requires_grad=False,
        layout=0,
        data_buffer_idx=start,
        allocation_info=place,
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
    )


def _add_value(plan: Any, value: Any) -> int:
    plan.values.append(schema.EValue(value))
    return len(plan.values) - 1


def make_call(plan: Any, name: str, overload: str, arguments: list[int]) -> Any:
    if (wanted := schema.Operator(name, overload)) not in plan.operators:
        plan.operators.append(wanted)
    return schema.KernelCall(plan.operators.index(wanted), arguments)
