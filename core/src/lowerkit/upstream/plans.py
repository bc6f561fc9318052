"""Corrects the execution plans that ExecuTorch emits. A plan is one method, in the dataclasses of the .pte's schema."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lowerkit.upstream.file_format import OVERREAD, schema
from lowerkit.upstream.file_outline import size_in_bytes

_NHWC = [0, 2, 3, 1]


def correct_plan(plan: Any, nhwc_inputs: Sequence[int], nhwc_outputs: Sequence[int]) -> None:
    """Correct the plan in place. The inputs and outputs at the given places are NHWC, and become channels-last NCHW."""
    _make_contiguous(plan)
    # ExecuTorch bounds each dim of a view by itself, so on paper a view can outgrow its base, and then fails to load.
    _make_room(plan, range(len(plan.values)), spare_bytes=0)
    # It also leaves no spare bytes behind shared state, nor for a delegate that is only in a branch.
    delegate_calls = [call for call in _list_calls(plan) if isinstance(call, schema.DelegateCall)]
    _make_room(plan, [number for call in delegate_calls for number in call.args], spare_bytes=OVERREAD)
    _alias_as_channels_last(plan, plan.inputs, nhwc_inputs)
    _alias_as_channels_last(plan, plan.outputs, nhwc_outputs)


def _list_calls(plan: Any) -> list[Any]:
    return [instruction.instr_args for instruction in plan.chains[0].instructions]


def _make_contiguous(plan: Any) -> None:
    """Undo the layouts that ExecuTorch takes from PyTorch's strides, and that its kernels then refuse or misread."""
    keeps_its_layout = set(plan.inputs)
    for call in _list_calls(plan):
        if isinstance(call, schema.KernelCall) and plan.operators[call.op_index].name.startswith("dim_order_ops::"):
            keeps_its_layout.update(call.args[-2:])  # These are the kernel's `out` and its result.
    for number, value in enumerate(plan.values):
        if isinstance(value.val, schema.Tensor) and number not in keeps_its_layout:
            value.val.dim_order = list(range(len(value.val.sizes)))


def _make_room(plan: Any, numbers: Iterable[int], spare_bytes: int) -> None:
    """Grow the planned memory until it holds these values at their largest, with spare bytes behind each."""
    sizes = plan.non_const_buffer_sizes
    for tensor in (plan.values[number].val for number in numbers):
        if isinstance(tensor, schema.Tensor) and (place := tensor.allocation_info):
            end = place.memory_offset + size_in_bytes(tensor) + spare_bytes
            sizes[place.memory_id] = max(sizes[place.memory_id], end)


def _alias_as_channels_last(plan: Any, numbers: list[int], places: Sequence[int]) -> None:
    """In `numbers`, put an NCHW tensor on the same planned memory in the place of each NHWC one."""
    for place in places:
        stored = plan.values[numbers[place]].val
        batch, height, width, channels = stored.sizes
        numbers[place] = len(plan.values)
        plan.values.append(schema.EValue(replace(stored, sizes=[batch, channels, height, width], dim_order=_NHWC)))
