"""The places where lowerkit makes torch.export take more than it would.

torch has no hooks for these, so `lenient_export` wraps some of its functions while it lasts. In other threads they
behave as before.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock
from unittest.mock import patch

import torch
import torch.export._trace as trace
import torch.fx.experimental._config as shape_config
from torch._library.fake_impl import FakeImplCtx
from torch.distributions import Distribution, constraints
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError
from torch.nn.modules import transformer

# This is given the fake input tensors and their shape environment, once the model has been traced.
Acceptance = Callable[[Sequence[torch.Tensor], Any], bool]
_acceptance: ContextVar[Acceptance | None] = ContextVar("acceptance", default=None)
_check_constraints_strictly = trace.produce_guards_and_solve_constraints  # type: ignore[attr-defined]
_detect_causal_mask_by_values = transformer._detect_is_causal_mask
# For each constraint of a distribution that rounding could fail, this has the check that is made in its place.
_LOOSE_CHECKS: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    constraints._Simplex: lambda shares: (shares >= 0).all(-1),
    constraints._CorrCholesky: constraints.lower_cholesky.check,
    # A distribution goes on to factor such a matrix, which fails unless that is positive definite.
    constraints._Symmetric: constraints.square.check,
    constraints._PositiveSemidefinite: constraints.square.check,
    constraints._PositiveDefinite: constraints.square.check,
}


@contextmanager
def lenient_export(accepts: Acceptance) -> Iterator[None]:
    """In this block and thread, let export go on past guards that it cannot prove, if `accepts` agrees.

    It also takes a mask that `nn.Transformer` is given as any mask, and does not look whether it is the causal one.
    And `torch.distributions` leaves out the checks that a program's rounding could fail, such as a sum of exactly 1.
    """
    with ExitStack() as undo:
        undo.callback(_acceptance.reset, _acceptance.set(accepts))
        undo.enter_context(patch.object(trace, "produce_guards_and_solve_constraints", _check_constraints))
        undo.enter_context(patch.object(transformer, "_detect_is_causal_mask", _detect_causal_mask))
        for constraint, check_loosely in _LOOSE_CHECKS.items():
            undo.enter_context(patch.object(constraint, "check", _loosen(constraint.check, check_loosely)))
        yield


@contextmanager
def validation_of_distributions_kept() -> Iterator[None]:
    """Undo what Dynamo does at its first trace, which is to switch that off for the whole process."""
    validates = Distribution._validate_args
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


def sizes_from_data_may_be_empty() -> AbstractContextManager[Any]:
    """Have a custom op's size from data start at 0. An older function, which torchvision's `nms` calls, says 2."""
    return patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size, create=True)


def without_guessing_from_the_example() -> AbstractContextManager[Any]:
    """Have ops such as a slice give `min(size, 64)`, where they would assume the side that the example takes."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def partial_graph_not_printed() -> AbstractContextManager[Any]:
    """Keep export from printing all that it has traced when a branch on data stops it. It has no setting for that."""
    return mock.patch.object(trace, "print", create=True)


def export_below_autograd(
    model: torch.nn.Module, args: Any, kwargs: Any, *, dynamic_shapes: Any, strict: bool
) -> torch.export.ExportedProgram:
    """Export the ops that autograd sees, such as `addmm` for `linear`. Those of a backward pass are then among them."""
    program: torch.export.ExportedProgram = trace._export(
        model, args, kwargs, dynamic_shapes, strict=strict, pre_dispatch=False
    )
    return program


def is_tracing_above_autograd() -> bool:
    return bool(torch._ops._len_torch_dispatch_stack_pre_dispatch())


def scan(
    step: Callable[..., Sequence[torch.Tensor]], carried: Any, sequences: Any, operands: Any
) -> list[torch.Tensor]:
    """Trace a scan without Dynamo, which takes seconds. `step` may read no traced tensor but its arguments."""
    return list(torch.ops.higher_order.scan(step, list(carried), list(sequences), tuple(operands)))


def map_rows(step: Callable[..., Sequence[torch.Tensor]], sequences: Any, operands: Any) -> list[torch.Tensor]:
    """Stack what `step` gives for a row of each sequence and the operands. Export keeps it a loop, as for `scan`."""
    if torch.compiler.is_exporting():
        return list(torch.ops.higher_order.map_impl(step, list(sequences), list(operands)))
    results = [step(*rows, *operands) for rows in zip(*sequences, strict=True)]
    return [torch.stack(rows) for rows in zip(*results, strict=True)]


def count_writes(tensor: torch.Tensor) -> int:
    """Return how often the tensor or a view of it has been written to."""
    return tensor._version


def outside_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextmanager
def function_modes_restored() -> Iterator[None]:
    """Leave the stack of function modes as it is now, whatever the block has pushed or popped."""
    before = torch.overrides._get_current_function_mode_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_function_stack():
            torch.overrides._pop_mode()
        for mode in before:
            torch.overrides._push_mode(mode)


def _check_constraints(*, fake_mode: Any, equalities_inputs: Any, **others: Any) -> None:
    env, accepts = fake_mode.shape_env, _acceptance.get()
    if accepts:
        tracked = env.tracked_fakes
        fakes, sources = [one.fake for one in tracked], [one.source for one in tracked]
        contexts = [one.symbolic_context for one in tracked]
        try:
            # This also gives one symbol to all the dims that have one name.
            env.produce_guards(
                fakes, sources, input_contexts=contexts, equalities_inputs=equalities_inputs, ignore_static=False
            )
            is_accepted = True
        except ConstraintViolationError:
            is_accepted = accepts([fake for fake in fakes if isinstance(fake, torch.Tensor)], env)
        if is_accepted:
            env.frozen = True
            return
    _check_constraints_strictly(fake_mode=fake_mode, equalities_inputs=equalities_inputs, **others)


def _detect_causal_mask(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return bool(is_causal) if _acceptance.get() else _detect_causal_mask_by_values(mask, is_causal, size)


def _loosen(check: Callable[..., Any], check_loosely: Callable[..., Any]) -> Callable[..., Any]:
    return lambda constraint, value: check_loosely(value) if _acceptance.get() else check(constraint, value)
