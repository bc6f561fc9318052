"""Teaches ExecuTorch's emitter to write loops, checks and views of state, and to jump over a call that has no work.

The runtime has all that these need, which is a conditional jump. The emitter has no `while_loop`, and its `scan`
fails if a step's tensors have a dynamic size. It has no hook either, so `extending_the_emitter` wraps its
`call_function`. The wrapper acts only on nodes that have the keyword `EXTRAS`, which only lowerkit gives them.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from lowerkit.logs import quiet
from lowerkit.upstream.pytorch import pytree
from lowerkit.upstream.refusals import JumpWriter

with quiet():
    from executorch.exir import memory_planning, schema
    from executorch.exir.emit._emitter import _Emitter

higher_order = torch.ops.higher_order
LOOPS = (higher_order.scan, higher_order.while_loop)
# By the time of emission a check calls this, since ExecuTorch looks for no kernel of a Python operator.
CHECK = operator.truth
# In the same way, a tensor that lies within another calls this, with that other one and its own sizes.
VIEW = operator.contains
# For a call that may be skipped, this holds whether to make it, and the shapes of its results. For a view it holds its
# offset in bytes, and its largest shape. Any other node has ().
EXTRAS = "lowerkit_extras"
# A call that chooses among delegates has all but the first under this keyword. Its `EXTRAS` hold the condition for each
# delegate, and the shapes of its results.
FURTHER_DELEGATES = "lowerkit_further_delegates"
# As an argument of a body, this asks for the body's own planned tensor, which then takes its place in the list.
_OWN_TENSOR = -1


@contextmanager
def extending_the_emitter() -> Iterator[None]:
    """Have ExecuTorch plan and emit loops, checks and calls with `EXTRAS` in this block."""
    with (
        patch.object(memory_planning, "get_while_nodes", _list_while_loops),
        patch.object(_Emitter, "call_function", _call_function_with_extras),
        patch.object(_Emitter, "_emit_argument", _emit_own_argument),
    ):
        yield


class _Assembler(JumpWriter):
    """Appends instructions for the node that an emitter is at. Values are the emitter's, which have an `id`."""

    def __init__(self, emitter: Any) -> None:
        self._emitter = emitter
        self._instructions, self._start = emitter.chain.instructions, emitter.instruction_start_offset

    def write_unless_empty(self, target: Any, args: Any, kwargs: Any, has_work: Any, shapes: Sequence[Any]) -> Any:
        """Make the call if it has work, and else only give its results their empty shapes."""
        with self._only_if(has_work):
            results = _call_function(self._emitter, target, args, kwargs)
            past_the_resizing = self._jump_unless(False)
        for result, shape in zip(pytree.tree_leaves(results), shapes, strict=True):
            self._resize(result, shape)
        past_the_resizing.destination_instruction = self._next_place
        return results

    def write_choice(
        self, target: Any, args: Any, further: Sequence[Any], conditions: Sequence[Any], shapes: Sequence[Any]
    ) -> Any:
        """Call the delegate whose condition holds. The results of all lie in the same planned memory."""
        first, *operands = args
        for delegate, condition in zip([first, *further], conditions, strict=True):
            with self._only_if(condition):
                results = _call_function(self._emitter, target, (delegate, *operands), {})
        for result, shape in zip(pytree.tree_leaves(results), shapes, strict=True):
            self._resize(result, shape)
        return results

    def write_view(self, base: Any, shape: Sequence[Any], offset: int, largest: Sequence[int]) -> Any:
        """Return a tensor that is planned within `base`. `empty.out` gives it its sizes, and writes nothing."""
        tensor = self._emitter.emitter_state.values[base.id].val
        high, low = divmod(tensor.allocation_info.memory_offset + offset, 1 << 32)
        view = replace(
            tensor,
            sizes=list(largest),
            data_buffer_idx=0,
            allocation_info=schema.AllocationDetails(tensor.allocation_info.memory_id, low, high),
            shape_dynamism=schema.TensorShapeDynamism.DYNAMIC_BOUND,
            extra_tensor_info=None,
        )
        result = self._emitter._emit_evalue(schema.EValue(view))
        self._resize(result, shape)
        return result

    def write_while_loop(self, condition: Any, step: Any, start: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        carried = self._make_results()
        self._copy(start, carried)
        top = self._next_place
        [goes_on] = self._write_body(condition, [*carried, *operands])
        with self._only_if(goes_on):
            self._copy(self._write_body(step, [*carried, *operands]), carried)
            self._jump_unless(False).destination_instruction = top
        return carried

    def write_scan(self, step: Any, start: Sequence[Any], sequences: Sequence[Any], operands: Any) -> list[Any]:
        for spec in self._emitter.node.meta["spec"][len(start) :]:  # These grow by a row in each step.
            spec.shape_dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND
        results = self._make_results()
        carried, stacks = results[: len(start)], results[len(start) :]
        zero, index, length = (self._constant(0) for _ in range(3))
        is_first, is_done = self._constant(False), self._constant(False)
        self._copy(start, carried)
        self._call("aten::sym_size", "int", sequences[0], zero, length)
        self._call("executorch_prim::add", "Scalar", zero, zero, index)

        top = self._next_place
        selects = [self._call("aten::select_copy", "int_out", sequence, zero, index) for sequence in sequences]
        arguments: list[Any] = [*carried, *(_OWN_TENSOR for _ in sequences), *operands]
        outputs = self._write_body(step, arguments)
        for select, row in zip(selects, arguments[len(carried) :], strict=False):
            select.args += [row.id, row.id]
        rows = outputs[len(carried) :]
        self._call("executorch_prim::eq", "Scalar", index, zero, is_first)
        with self._only_if(is_first):  # The kernel that appends a row needs the other dims of the stack to be right.
            for row, stack in zip(rows, stacks, strict=True):
                self._call("aten::unsqueeze_copy", "out", row, zero, stack, stack)
        for row, stack in zip(rows, stacks, strict=True):
            self._call("executorch_prim::et_copy_index", "tensor", stack, row, index)
        self._copy(outputs[: len(carried)], carried)
        self._call("executorch_prim::add", "Scalar", index, self._constant(1), index)
        self._call("executorch_prim::ge", "Scalar", index, length, is_done)
        self._jump_unless(is_done).destination_instruction = top
        return results

    def _make_results(self) -> list[Any]:
        return [self._emitter._emit_spec(spec) for spec in self._emitter.node.meta["spec"]]

    def _write_body(self, body: Any, arguments: list[Any]) -> list[Any]:
        outer = self._emitter
        inner = _Emitter(body, outer.emitter_state, outer.program_state, self._next_place, arguments)
        inner.run()
        outer._merge_chain(inner.chain)
        return list(inner.concrete_output_ids)

    def _copy(self, sources: Sequence[Any], targets: Sequence[Any]) -> None:
        """Copy tensors together with their shapes."""
        for source, target in zip(sources, targets, strict=True):
            self._call("aten::alias_copy", "out", source, target, target)

    def _resize(self, tensor: Any, shape: Sequence[Any]) -> None:
        sizes = self._emitter._emit_argument(list(shape), torch.ListType.ofInts())
        self._call("aten::empty", "out", sizes, self._constant(None), tensor, tensor)

    def _constant(self, value: int | bool | str | None) -> Any:
        return self._emitter._emit_argument(value, None)

    def _call(self, name: str, overload: str, *values: Any) -> Any:
        """Append a call to a kernel. One with an `out` takes it twice, as an argument and as its result."""
        op_index, _ = self._emitter._get_operator(name=name, overload=overload)
        call = schema.KernelCall(op_index=op_index, args=[value.id for value in values])
        self._instructions.append(schema.Instruction(call))
        return call

    def _look_up(self, operand: Any) -> int:
        return int((self._constant(operand) if isinstance(operand, bool | str) else operand).id)


def _call_function_with_extras(emitter: Any, target: Any, args: Any, kwargs: Any) -> Any:
    if EXTRAS not in kwargs:
        return _call_function(emitter, target, args, kwargs)
    assembler = _Assembler(emitter)
    if target is CHECK:
        return assembler.require(*args)
    if target is VIEW:
        return assembler.write_view(*args, *kwargs[EXTRAS])
    if target is higher_order.while_loop:
        return assembler.write_while_loop(*args)
    if target is higher_order.scan:
        return assembler.write_scan(*args)
    if FURTHER_DELEGATES in kwargs:
        return assembler.write_choice(target, args, kwargs[FURTHER_DELEGATES], *kwargs[EXTRAS])
    own_kwargs = {name: argument for name, argument in kwargs.items() if name != EXTRAS}
    return assembler.write_unless_empty(target, args, own_kwargs, *kwargs[EXTRAS])


def _emit_own_argument(emitter: Any, argument: Any, kind: Any, **_sharing: Any) -> Any:
    """Give each argument a value of its own. From 1.6 on equal ones share one, so a file would depend on the wheel."""
    return _emit_argument(emitter, argument, kind)


def _list_while_loops(module: Any) -> list[Any]:
    """The memory planner looks for an older op of this name, and so would plan nothing for the bodies."""
    loops = [node for node in module.graph.nodes if node.target is higher_order.while_loop]
    return [*_list_older_while_loops(module), *loops]


_list_older_while_loops = memory_planning.get_while_nodes
_call_function = _Emitter.call_function
_emit_argument = _Emitter._emit_argument
