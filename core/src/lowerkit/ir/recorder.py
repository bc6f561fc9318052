"""Records the ops that a Python function calls on fake tensors. It records one level: a `linear` stays a `linear`."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from lowerkit import ir
from lowerkit.ir.conditions import answer_as_for_any_size
from lowerkit.upstream import pytorch
from lowerkit.upstream.pytorch import FakeTensorMode, Op, TorchDispatchMode
from lowerkit.upstream.symbols import undecided_conditions_go_to

aten = torch.ops.aten


@dataclass(frozen=True)
class RecordedOp:
    op: Any
    args: Any
    kwargs: Any
    result: Any


@dataclass(frozen=True)
class Recording:
    """What a function did with these positional arguments."""

    args: Sequence[Any]
    calls: Sequence[RecordedOp]
    result: Any


def record(function: Callable[..., Any], args: Any, kwargs: Any, fake_mode: FakeTensorMode) -> Recording:
    """Call the function, and return the ops that it called, in their functional forms."""
    try:
        with pytorch.composites_kept_whole():
            return _record(function, args, kwargs, fake_mode)
    except _Mutates:
        return _record(torch.func.functionalize(function), args, kwargs, fake_mode)


def while_loop(
    condition: Callable[..., torch.Tensor],
    step: Callable[..., Sequence[torch.Tensor]],
    carried: Sequence[torch.Tensor],
    operands: Sequence[torch.Tensor] = (),
) -> list[torch.Tensor]:
    """Record a loop, from inside a function that is being recorded.

    Both functions take the carried tensors and then the operands, and may read no other fake tensor.
    """
    recorder = _active.get()
    with pytorch.untraced():
        bodies = []
        for function in (condition, step):
            stand_ins = [ir.make_fake(x, recorder.fake_mode) for x in (*carried, *operands)]
            bodies.append(record(function, stand_ins, {}, recorder.fake_mode))
        results = [ir.make_fake(x, recorder.fake_mode) for x in carried]
    args = (*bodies, list(carried), list(operands))
    recorder.calls.append(RecordedOp(torch.ops.higher_order.while_loop, args, {}, tuple(results)))
    return results


def map_rows(
    step: Callable[..., Sequence[torch.Tensor]],
    sequences: Sequence[torch.Tensor],
    operands: Sequence[torch.Tensor] = (),
) -> list[torch.Tensor]:
    """Record a loop that stacks what the step gives for each row, from inside a function that is being recorded.

    The step takes a row of each sequence and then the operands, and may read no other fake tensor. A loop of the
    runtime takes at least one step, so if there may be no rows, the step also runs on a row of zeros.
    """
    count = sequences[0].shape[0]
    if ir.may_be_zero(count):
        padded = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in sequences]
        return [stack[:count] for stack in map_rows(step, padded, operands)]
    recorder = _active.get()
    with pytorch.untraced():
        with recorder.fake_mode:
            rows = [x.new_empty(x.shape[1:]) for x in sequences]
        body = record(step, [*rows, *(ir.make_fake(x, recorder.fake_mode) for x in operands)], {}, recorder.fake_mode)
        with recorder.fake_mode:
            stacks = [row.new_empty(count, *row.shape) for row in body.result]
    args = (body, list(sequences), list(operands))
    recorder.calls.append(RecordedOp(torch.ops.higher_order.map_impl, args, {}, tuple(stacks)))
    return stacks


class _Mutates(Exception):
    """The function wrote to a tensor, so it must be functionalized and recorded again."""


class _Recorder(TorchDispatchMode):
    """Notes each op that is called while it is active."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.calls: list[RecordedOp] = []
        self.fake_mode = fake_mode

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if pytorch.schema(func).is_mutable:
            raise _Mutates
        if func is aten.item.default:
            func = aten._local_scalar_dense.default
        if func is ir.CHECK:
            self.calls.append(RecordedOp(func, args, {}, ()))
            return None
        # A real tensor is a constant that the function made.
        fakes = pytorch.pytree.tree_map_only(
            torch.Tensor, lambda x: x if pytorch.is_fake(x) else ir.make_fake(x, self.fake_mode), args
        )
        result = func(*(args if func is aten.lift_fresh.default else fakes), **(kwargs or {}))
        reads_a_number = func is aten._local_scalar_dense.default and isinstance(result, ir.SYMBOLIC)
        if reads_a_number or (ir.tensors(result) and not any(result is argument for argument in args)):
            self.calls.append(RecordedOp(func, args, kwargs or {}, result))
        return result


_active: ContextVar[_Recorder] = ContextVar("recorder")


def _record(function: Callable[..., Any], args: Any, kwargs: Any, fake_mode: FakeTensorMode) -> Recording:
    recorder = _Recorder(fake_mode)
    token = _active.set(recorder)
    try:
        answering = undecided_conditions_go_to(answer_as_for_any_size)
        with torch.no_grad(), fake_mode, pytorch.as_when_exporting(), answering, recorder:
            result = function(*args, **kwargs)
    finally:
        _active.reset(token)
    return Recording(args, recorder.calls, result)
