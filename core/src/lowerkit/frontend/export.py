"""Turns the user's model into a functional ExportedProgram, and leaves the model as it was."""

import functools
import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from lowerkit import ir
from lowerkit.errors import ExportError, LowerkitError, summary
from lowerkit.frontend import dynamic_dims
from lowerkit.frontend.data_guards import DataGuards, Route
from lowerkit.frontend.dynamic_dims import Axes
from lowerkit.frontend.forks import MOST_PATHS, Fork, ForkRecorder, refuse_many_paths
from lowerkit.frontend.functionalize import Functional, functionalize
from lowerkit.frontend.gradients import TakesGradients, export_with_gradients, require_no_derivatives
from lowerkit.frontend.lazy_weights import hide_lazy_weights, reveal_lazy_weights
from lowerkit.frontend.library_functions import library_functions_substituted
from lowerkit.frontend.packed_weights import unpack_weights
from lowerkit.frontend.python_numbers import sizes_kept_symbolic, values_kept_symbolic
from lowerkit.frontend.sparse import hide_sparse_tensors, require_no_sparse_tensors
from lowerkit.frontend.torchscript import ADVICE_FOR_TORCHSCRIPT, is_from_torchscript, replace_scripted_modules
from lowerkit.frontend.tracing_mode import TracingMode
from lowerkit.ir import provenance
from lowerkit.ir.conditions import answer_as_for_any_size, has_a_partial_guard
from lowerkit.model_state.restore import restored_after_tracing
from lowerkit.settings import FP16, Request
from lowerkit.upstream import exporting, symbols
from lowerkit.upstream.pytorch import fake_mode_of, pytree


@dataclass(frozen=True)
class Exported:
    request: Request
    functional: Functional
    # These are the dynamic axes of each flat input.
    dims: Sequence[Axes] = ()
    # The trace holds only while these tensors of the model keep their values. They are named as by `memory`.
    relied_on: Collection[Any] = ()
    # These sentences tell the user what was assumed.
    notes: Sequence[str] = ()
    # At these lines the model asks whether a tensor is empty, and the trace has taken the branch for one that is not.
    shortcuts: Sequence[str] = ()
    # The trace has taken one side of each of these.
    forks: Sequence[Fork] = ()
    # These are the traces of all the other paths.
    other_paths: Sequence["Exported"] = ()

    @property
    def program(self) -> ExportedProgram:
        return self.functional.program

    @property
    def paths(self) -> list["Exported"]:
        return [self, *self.other_paths]


def export(request: Request, state: Collection[Any] = (), *, forks_on_emptiness: bool = False) -> Exported:
    """Export one method, or raise a LowerkitError that says what in the model stands in the way.

    Args:
        state: The model's tensors that are known to change between calls, named as by `memory`.
        forks_on_emptiness: Whether to trace both sides where the model asks if a tensor is empty.
    """
    model = request.model
    try:
        if isinstance(model, ExportedProgram):
            require_no_sparse_tensors(model)
            with symbols.undecided_conditions_go_to(answer_as_for_any_size):
                return Exported(request, functionalize(model, is_own=False))
        with exporting.sizes_from_data_may_be_empty():
            exporter = _Exporter(model, request, state, Route(forks_on_emptiness=forks_on_emptiness))
            return _join(exporter.export_each_path())
    except Exception as error:
        raise ExportError(_explain(error, request)) from error


def _join(paths: Sequence[Exported]) -> Exported:
    """Return one of the traces, with the others beside it. It is one that has fixed no dim."""
    first, *others = sorted(paths, key=lambda path: symbols.count_fixed_dims(_find_env(path.program)))
    for other in others:
        if other.program.call_spec.out_spec != first.program.call_spec.out_spec:
            line = next(a.line for a, b in zip(first.forks, other.forks, strict=False) if a.answer != b.answer)
            raise LowerkitError(f"the two sides of its branch on a size at {line} must return the same structure.")
    return replace(
        first,
        relied_on={tensor for path in paths for tensor in path.relied_on},
        notes=list(dict.fromkeys(note for path in paths for note in path.notes)),
        shortcuts=list(dict.fromkeys(line for path in paths for line in path.shortcuts)),
        other_paths=others,
    )


def _find_env(program: ExportedProgram) -> Any:
    return fake_mode_of([ir.value(node) for node in program.graph.nodes]).shape_env


class _Exporter:
    """Tries the ways of exporting a module, from the quickest on."""

    def __init__(self, model: nn.Module, request: Request, state: Collection[Any], route: Route) -> None:
        _require_initialized(model)
        self._model, self._request, self._state, self._route = model, request, state, route
        with _keywords_named(model, request):
            self._dims, self._shapes = dynamic_dims.read_dynamic_shapes(model, request)
        leaves, layout = pytree.tree_flatten((request.args, request.kwargs))
        self._example = pytree.tree_unflatten(list(map(dynamic_dims.copy_for_tracing, leaves, self._dims)), layout)
        self._axes_by_tensor = [axes for x, axes in zip(leaves, self._dims, strict=True) if isinstance(x, torch.Tensor)]
        self._export: Callable[..., ExportedProgram] = torch.export.export
        # This is the mode of the last trace.
        self._mode = self._make_mode()
        # If a trace took a dynamic size to be as in the example, this has the index and the text of that guard.
        self._narrowest_guard: tuple[int, str] | None = None
        # The Python code in these files of the model has made guards.
        self._asking_files: set[str] = set()

    def export_each_path(self) -> list[Exported]:
        """Return the traces. If one holds for only a part of the Dims, because of a branch, both sides are tried."""
        paths = self._explore()
        if not self._route.forks_on_dims and any(has_a_partial_guard(_find_env(path.program)) for path in paths):
            self._route = replace(self._route, answers=(), forks_on_dims=True)
            with suppress(Exception):  # The program then checks the guard, and the user is warned.
                return self._explore()
        return paths

    def _explore(self) -> list[Exported]:
        """Trace the example's path, and then the other side of each fork that any trace meets."""
        paths, waiting = [], [(self._route.answers, self._example)]
        while waiting:
            answers, self._example = waiting.pop()
            self._route = replace(self._route, answers=answers)
            paths.append(path := self.export())
            if tuple(fork.answer for fork in path.forks[: len(answers)]) != answers:
                raise LowerkitError(f"its branch at {paths[0].forks[0].line} differs between traces. Use torch.cond.")
            for depth in range(len(answers), len(path.forks)):
                if len(paths) + len(waiting) == MOST_PATHS:
                    raise refuse_many_paths(path.forks[depth].line)
                *taken, last = path.forks[: depth + 1]
                waiting.append(((*(fork.answer for fork in taken), not last.answer), self._resize(path, taken, last)))
        return paths

    def _resize(self, path: Exported, taken: Sequence[Fork], last: Fork) -> Any:
        """Return an example that takes the same sides of the first forks, and the other side of the last."""
        if last.is_on_data:
            return self._example
        conditions = [*(fork.condition for fork in taken if not fork.is_on_data), sympy.Not(last.condition)]
        leaves, layout = pytree.tree_flatten(self._example)
        fakes = [ir.value(node) for node in ir.placeholders(path.program.graph)[-len(leaves) :]]
        resized = dynamic_dims.resize_to_meet(
            conditions, dynamic_dims.name_symbols(self._dims, fakes), leaves, self._dims
        )
        if resized is None:
            raise LowerkitError(
                f"no sizes within the Dims take the other side of its branch at {last.line}. Remove it."
            )
        return pytree.tree_unflatten(resized, layout)

    def export(self) -> Exported:
        self._narrowest_guard = None
        try:
            return self._attempt(strict=False)
        except TakesGradients:
            self._export = export_with_gradients
            return self.export()
        except Exception as error:
            guard = self._narrowest_guard
            if guard or isinstance(error, GuardOnDataDependentSymNode):
                with (
                    suppress(Exception),
                    exporting.without_guessing_from_the_example(),
                    sizes_kept_symbolic(self._asking_files),
                ):
                    return self._attempt(strict=False)
            # A retrace fails on a write through a plain attribute, unless strict export has seen that it is a buffer.
            # Strict export would make an assignment to `.data` to the real tensor.
            if not (self._mode.data_tracer.has_seen_assignment or isinstance(error, LowerkitError)):
                with suppress(Exception):
                    return self._attempt_with_dynamo(error)
            if isinstance(error, GuardOnDataDependentSymNode):
                with suppress(Exception), values_kept_symbolic(error):
                    return self._attempt(strict=False)
            if guard and not self._route.forks_on_dims:
                self._route = replace(self._route, forks_on_dims=True)
                with suppress(Exception):
                    return self.export()
                self._route = replace(self._route, forks_on_dims=False)
            if guard:
                self._fail_at_guard(*guard)
            raise

    def _make_mode(self) -> TracingMode:
        quantize = self._request.quantize
        return TracingMode(self._state, takes_layers_apart=quantize is not None and quantize.modes != {FP16})

    def _fail_at_guard(self, index: int, condition: str) -> None:
        """Trace once more, so that the error comes from the line that has made the guard."""
        error = LowerkitError(
            f"it takes a dynamic size to be as in the example, and holds only if {condition}. Narrow that Dim to the "
            "sizes that the model treats alike, or write the step without a Python branch or loop on the size."
        )
        with suppress(Exception), symbols.raising_at_guard(index, error):
            self._attempt(strict=False)
        raise error

    def _attempt_with_dynamo(self, error: Exception) -> Exported:
        """Export strictly. That loses an `assert` such as `int(x[0]) < 5`, so a model with one is traced once more."""
        exported = self._attempt(strict=True)
        if not symbols.has_assert_from_dynamo(_find_env(exported.program)):
            return exported
        with suppress(Exception), values_kept_symbolic(error):
            return self._attempt(strict=False)
        note = "The program may lack the model's `assert` on a number from a tensor. Assert on the tensor itself."
        return replace(exported, notes=[*exported.notes, note])

    def _attempt(self, *, strict: bool) -> Exported:
        (program, mode), guards = DataGuards.resolve_during(functools.partial(self._trace, strict=strict), self._route)
        require_no_derivatives(program)
        with symbols.undecided_conditions_go_to(answer_as_for_any_size):
            functional = functionalize(program, is_own=True)
        notes, shortcuts = guards.list_notes(), list(guards.shortcuts)
        return Exported(
            self._request, functional, self._dims, mode.known.relied_on, notes, shortcuts, guards.recorder.forks
        )

    def _trace(self, recorder: ForkRecorder, *, strict: bool) -> tuple[ExportedProgram, TracingMode]:
        model = self._model
        mode = self._mode = self._make_mode()
        with ExitStack() as stack:
            restore_point = stack.enter_context(restored_after_tracing(model))
            stack.enter_context(exporting.validation_of_distributions_kept())
            stack.enter_context(exporting.partial_graph_not_printed())
            stack.enter_context(library_functions_substituted())
            unpack_weights(model)
            replace_scripted_modules(model)
            hide_sparse_tensors(model)
            stack.enter_context(_keywords_named(model, self._request))
            if strict:  # Dynamo reads the model's code and does not run it, so no frame tells where an answer leads.
                stack.enter_context(symbols.undecided_conditions_go_to(None))
            else:
                stack.enter_context(exporting.lenient_export(functools.partial(self._accepts, recorder)))
                stack.enter_context(mode.attached_to(model, restore_point.snapshot.tensors))
            hidden = hide_lazy_weights(model) if strict else {}
            program = self._export(model, *self._example, dynamic_shapes=self._shapes, strict=strict)
            reveal_lazy_weights(program, hidden)
            return program, mode

    def _accepts(self, recorder: ForkRecorder, fakes: Sequence[torch.Tensor], env: Any) -> bool:
        if conditions := recorder.list_conditions_on_dims():
            is_valid = dynamic_dims.holds_along_path(conditions, recorder.forks[0].before, env)
        else:
            is_valid = dynamic_dims.are_still_dynamic(self._axes_by_tensor, fakes, env)
        if is_valid:
            return True
        self._narrowest_guard = dynamic_dims.find_narrowest_guard(self._axes_by_tensor, fakes, env)
        self._asking_files = set(filter(provenance.is_users_file, map(symbols.find_asking_file, env.guards)))
        return False


def _require_initialized(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise LowerkitError(
                f"{name} belongs to a lazy module, and has no values yet. Call the model once, or load its weights."
            )


@contextmanager
def _keywords_named(model: nn.Module, request: Request) -> Iterator[None]:
    """Have `forward` name the keywords that it takes as **kwargs, since torch.export gives those no dynamic dim."""
    signature = inspect.signature(forward := model.forward)
    extra = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in request.kwargs
        if name not in signature.parameters
    ]
    if not extra or not request.dynamic_shapes:
        yield
        return
    named: Any = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    named.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *extra])
    with restored_after_tracing(model):
        model.forward = named
        yield


def _find_module(error: BaseException, request: Request) -> str:
    """Return the name of the innermost submodule that the error passed through."""
    if not isinstance(request.model, nn.Module):
        return ""
    names = {id(module): name for name, module in request.model.named_modules()}
    callers = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((names[caller] for caller in reversed(callers) if caller in names), "")


def _explain(error: Exception, request: Request) -> str:
    line = provenance.users_line(error)
    what = "the model" if request.name == "forward" else f"method {request.name!r}"
    where = f"{what} cannot be exported"
    if module := _find_module(error, request):
        where += f" in {module}"
    if line:
        where += f" at {line}"
    if isinstance(error, LowerkitError):
        return f"{where}: {error}"
    if is_from_torchscript(error):
        return f"{where}: lowerkit cannot follow its TorchScript. {ADVICE_FOR_TORCHSCRIPT} ({summary(error)})"
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"{where}: Python code there depends on the values in a tensor, which are not known until the "
            "program runs. Use torch.cond or torch.where for a branch, and torch._check to bound a size."
        )
    # torch.export has no exception class for these two, so only its words tell which advice fits.
    if "not a known type" in str(error) or "Unsupported input type" in str(error):
        return (
            f"{where}: {summary(error)} Inputs and outputs must be tensors and numbers in tuples, lists, dicts "
            "or registered dataclasses. For a transformers model, set use_cache=False."
        )
    return f"{where}: {summary(error, lines=4)}"
