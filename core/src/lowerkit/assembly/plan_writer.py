"""Turns the steps of a routine into an execution plan, which is a method in ExecuTorch's schema.

The runtime cannot call one method from another. So a compiled method's instructions are copied to each place that calls
it. Its values and delegates are copied once, and refer to the same weights and payloads as the original's.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lowerkit.assembly import memory
from lowerkit.assembly.arrays import SIZE_KERNEL, Array, OptionalArrays
from lowerkit.assembly.listing import Check, CompiledCall, Instruction, Jump, KernelCall, Label, Move, Value
from lowerkit.assembly.numbers import Number
from lowerkit.ir.weights import raw
from lowerkit.upstream.file_format import schema
from lowerkit.upstream.file_outline import STATE_MEMORY
from lowerkit.upstream.refusals import JumpWriter, finish_refusals, make_call, make_scalar, make_tensor

_SCRATCH_MEMORY = 1
# An input of fewer elements is copied in about the time of the instructions that would hand it over.
_LEAST_TO_HAND_OVER = 4096


class ConstantPool:
    """The constants of a program, to which a table is added once however many routines read it."""

    def __init__(self, buffers: list[Any]) -> None:
        self._buffers = buffers
        self._numbers: dict[bytes, int] = {}

    def add(self, table: Array) -> int:
        assert table.data is not None
        if (data := bytes(raw(table.data))) not in self._numbers:
            self._numbers[data] = len(self._buffers)
            self._buffers.append(schema.Buffer(data))
        return self._numbers[data]


class PlanWriter(JumpWriter):
    """Writes one routine.

    Attributes:
        checks: By the number of the instruction that refuses a call, why it does.
        is_stateful: The routine keeps something between calls, or calls a method that does.
    """

    def __init__(
        self,
        name: str,
        compiled: Mapping[str, Any],
        checks_of_compiled: Mapping[str, Mapping[int, str]],
        constants: ConstantPool,
        state_memory: int,
        shared: Collection[str],
    ) -> None:
        """`state_memory` is the number of the planned memory in which the routine alone keeps its state.

        That includes the state of the methods that it calls, except for those in `shared`.
        """
        self.checks: dict[int, str] = {}
        self.is_stateful = False
        self._compiled, self._checks_of_compiled = compiled, checks_of_compiled
        self._constants, self._state_memory, self._shared = constants, state_memory, shared
        self._instructions = []
        chain, sizes = schema.Chain([], [], self._instructions, None), [0] * (state_memory + 1)
        self._plan = schema.ExecutionPlan(name, schema.ContainerMetadata("", ""), [], [], [], [chain], [], [], sizes)
        # By the id of a value, or by a constant with its type, this has its number in the plan.
        self._numbers: dict[object, int] = {}
        # By the id of an array, or by a compiled method's name with the number of its memory, this has where it lies.
        self._places: dict[Hashable, tuple[int, int]] = {}
        # By a compiled method's name, this has the numbers of its first value and its first delegate in the plan.
        self._firsts: dict[str, tuple[int, int]] = {}
        # By the id of an input that lies where a compiled method wants it, this has that method's name and that place.
        self._handed_over: dict[int, tuple[str, Any]] = {}

    def write(self, steps: Sequence[Instruction], inputs: Sequence[Array], outputs: Sequence[Array]) -> Any:
        self._handed_over = dict(self._find_inputs_to_hand_over(steps, inputs))
        self._plan_memory([Instruction(results=inputs), *steps, Instruction(outputs)])
        labels, jumps = {}, []
        for step in steps:
            match step:
                case Label():
                    labels[step] = self._next_place
                case Jump():
                    jumps.append((self._jump_unless(step.operands[0]), step.label))
                case Move():
                    self._append(schema.MoveCall(self._look_up(step.operands[0]), self._look_up(step.results[0])))
                case KernelCall():
                    self._call_kernel(step.kernel, *map(self._look_up, step.operands))
                case Check():
                    self.require(step.operands[0], step.message)
                case CompiledCall():
                    self._call_method(step)
        for jump, label in jumps:
            jump.destination_instruction = labels[label]
        plan = self._plan
        plan.inputs = plan.chains[0].inputs = list(map(self._look_up, inputs))
        plan.outputs = plan.chains[0].outputs = list(map(self._look_up, outputs))
        self.checks |= finish_refusals(plan)
        while not plan.non_const_buffer_sizes[-1]:
            plan.non_const_buffer_sizes.pop()
        return plan

    def _find_inputs_to_hand_over(
        self, steps: Sequence[Instruction], inputs: Sequence[Array]
    ) -> Iterator[tuple[int, tuple[str, Any]]]:
        """An input, such as a large photo, needs no copy if only one call reads its content.

        The method overwrites its inputs once it has read them, so it may run only once.
        """
        calls = [step for step in steps if isinstance(step, CompiledCall)]
        for call in calls:
            if sum(other.method == call.method for other in calls) > 1 or memory.is_in_a_loop(steps, call):
                continue
            callee = self._compiled[call.method]
            for given, number in zip(call.operands, callee.inputs, strict=True):
                tensor = callee.values[number].val
                if not any(given is one for one in inputs) or _count_readings(steps, given) > 1:
                    continue
                if _LEAST_TO_HAND_OVER <= given.room <= math.prod(tensor.sizes):
                    yield id(given), (call.method, tensor.allocation_info)

    def _plan_memory(self, steps: Sequence[Instruction]) -> None:
        uses = [(place, need) for place, step in enumerate(steps) for need in self._list_needs(step)]
        lifetimes = memory.find_lifetimes(steps, ((place, thing) for place, (thing, _, _) in uses))
        scratch = {thing: size for _, (thing, size, is_kept) in uses if not is_kept}
        state = {thing: size for _, (thing, size, is_kept) in uses if is_kept}
        self.is_stateful = bool(state or self._shared)
        lifetimes |= dict.fromkeys(state, (0, len(steps)))
        for number, sizes in ((_SCRATCH_MEMORY, scratch), (self._state_memory, state)):
            offsets, self._plan.non_const_buffer_sizes[number] = memory.assign_offsets(sizes, lifetimes)
            self._places |= {thing: (number, offset) for thing, offset in offsets.items()}
        shared_sizes = [self._compiled[method].non_const_buffer_sizes[STATE_MEMORY] for method in self._shared]
        self._plan.non_const_buffer_sizes[STATE_MEMORY] = max(shared_sizes, default=0)
        self._places |= {(method, STATE_MEMORY): (STATE_MEMORY, 0) for method in self._shared}
        for given, (method, place) in self._handed_over.items():
            number, offset = self._places[method, place.memory_id]
            self._places[given] = number, offset + place.memory_offset

    def _list_needs(self, step: Instruction) -> Iterator[tuple[Hashable, int, bool]]:
        """Yield each thing for which the step needs memory, with its bytes and whether it is kept between calls."""
        for value in (*step.list_read(), *step.results):
            if id(value) in self._handed_over:
                method, place = self._handed_over[id(value)]
                yield (method, place.memory_id), self._compiled[method].non_const_buffer_sizes[place.memory_id], False
            elif isinstance(value, Array) and value.data is None and not value.place:
                yield id(value), value.room * value.dtype.itemsize, value.is_kept
            elif value.is_kept:
                yield id(value), 0, True
        if isinstance(step, CompiledCall):
            for number, size in enumerate(self._compiled[step.method].non_const_buffer_sizes):
                if size and not (number == STATE_MEMORY and step.method in self._shared):
                    yield (step.method, number), size, number == STATE_MEMORY

    def _look_up(self, operand: Any) -> int:
        if isinstance(operand, list):
            return self._add_value(self._make_list(operand))
        if isinstance(operand, str):  # A check's message needs a value of its own.
            return self._add_value(make_scalar(operand))
        key = id(operand) if isinstance(operand, Value) else (type(operand), operand)
        if key not in self._numbers:
            if isinstance(operand, Array):
                value = self._make_tensor(operand)
            else:
                value = make_scalar(operand.start if isinstance(operand, Number) else operand)
            self._numbers[key] = self._add_value(value)
        return self._numbers[key]

    def _make_list(self, items: list[Any]) -> Any:
        numbers = list(map(self._look_up, items))
        if isinstance(items, OptionalArrays):
            return schema.OptionalTensorList(numbers)
        return schema.TensorList(numbers) if isinstance(items[0], Array) else schema.IntList(numbers)

    def _make_tensor(self, array: Array) -> Any:
        if array.data is not None:
            return make_tensor(array.dtype, array.bound, start=self._constants.add(array))
        tensor = make_tensor(array.dtype, array.bound, array.place or _make_place(*self._places[id(array)]))
        if not array.is_static:
            tensor.shape_dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND
        return tensor

    def _add_value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1

    def _append(self, call: Any) -> None:
        self._instructions.append(schema.Instruction(call))

    def _call_kernel(self, kernel: str, *numbers: int) -> None:
        name, _, overload = kernel.partition(".")
        self._append(make_call(self._plan, name, overload, list(numbers)))

    def _call_method(self, step: CompiledCall) -> None:
        callee = self._compiled[step.method]
        if step.method not in self._firsts:
            self._firsts[step.method] = first, _ = len(self._plan.values), len(self._plan.delegates)
            self._plan.values += [schema.EValue(self._move_value(one.val, callee.name, first)) for one in callee.values]
            self._plan.delegates += map(replace, callee.delegates)
        first_value, first_delegate = self._firsts[step.method]
        for given, number in zip(step.operands, callee.inputs, strict=True):
            if id(given) in self._handed_over:
                self._copy_shape(given, first_value + number)
            else:
                self._copy(self._look_up(given), first_value + number)
        start = self._next_place
        for instruction in callee.chains[0].instructions:
            self._append(self._move_instruction(instruction.instr_args, callee, first_value, first_delegate, start))
        self.checks |= {start + place: why for place, why in self._checks_of_compiled.get(callee.name, {}).items()}
        for result, number in zip(step.results, callee.outputs, strict=True):
            self._copy(first_value + number, self._look_up(result))

    def _copy(self, source: int, target: int) -> None:
        self._call_kernel("aten::alias_copy.out", source, target, target)

    def _copy_shape(self, source: Array, target: int) -> None:
        """`empty.out` gives a tensor its sizes, and writes nothing."""
        sizes = [self._add_value(make_scalar(0)) for _ in source.bound]
        for dim, size in enumerate(sizes):
            self._call_kernel(SIZE_KERNEL, self._look_up(source), self._look_up(dim), size)
        shape = self._add_value(schema.IntList(sizes))
        self._call_kernel("aten::empty.out", shape, self._look_up(None), target, target)

    def _move_value(self, value: Any, method: str, first: int) -> Any:
        """Return a compiled method's value as it is in this plan, where that method's values start at `first`."""
        if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            return replace(value, items=[item if item < 0 else first + item for item in value.items])
        if isinstance(value, schema.Tensor) and (place := value.allocation_info):
            number, offset = self._places[method, place.memory_id]
            return replace(value, allocation_info=_make_place(number, offset + place.memory_offset))
        return value

    def _move_instruction(self, call: Any, callee: Any, first_value: int, first_delegate: int, start: int) -> Any:
        match call:
            case schema.KernelCall():
                op = callee.operators[call.op_index]
                return make_call(self._plan, op.name, op.overload, [first_value + number for number in call.args])
            case schema.DelegateCall():
                arguments = [first_value + number for number in call.args]
                return replace(call, delegate_index=first_delegate + call.delegate_index, args=arguments)
            case schema.MoveCall():
                return schema.MoveCall(first_value + call.move_from, first_value + call.move_to)
            case schema.JumpFalseCall():
                return schema.JumpFalseCall(first_value + call.cond_value_index, start + call.destination_instruction)
        return schema.FreeCall(first_value + call.value_index)


def _count_readings(steps: Sequence[Instruction], array: Array) -> int:
    """Return how often the array is an operand of a step that needs more than its shape."""
    readers = [step for step in steps if not (isinstance(step, KernelCall) and step.kernel == SIZE_KERNEL)]
    return sum(value is array for step in readers for value in step.list_read())


def _make_place(memory_number: int, offset: int) -> Any:
    high, low = divmod(offset, 1 << 32)
    return schema.AllocationDetails(memory_number, low, high)
