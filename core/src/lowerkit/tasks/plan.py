"""Plans the lowering of a task: its texts, images or clips become calls to its methods, and its result is checked."""

import os
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from lowerkit import files
from lowerkit.errors import LowerkitError, LowerkitWarning, blamed_on
from lowerkit.evaluation.job import EvaluationJob
from lowerkit.evaluation.loaders import is_data
from lowerkit.logs import progress
from lowerkit.protocols import Findings, Finished, Plan, read_hints
from lowerkit.settings import Method, Quantize, Verify, read_quantize
from lowerkit.tasks.app.methods import AppMethods
from lowerkit.tasks.evaluation.calibration_files import list_inputs
from lowerkit.tasks.evaluation.evaluators import make_evaluator, read_classes
from lowerkit.tasks.evaluation.samples import SampleReader
from lowerkit.tasks.handler import Handler, make_handler
from lowerkit.tasks.registry import find_task

if TYPE_CHECKING:
    from lowerkit.tasks.recipe import Difference, Recipe

# These are the arguments of one call to a method.
Call: TypeAlias = tuple[Any, ...]

# The number of calibration inputs on which the result is verified. The methods' loss is measured on all of them.
_CALIBRATION_INPUTS_VERIFIED = 8
# The number of characters of a file's name that the report shows.
_LONGEST_LABEL = 48
_PLURALS = {"text": "texts", "image": "images", "audio": "clips"}


class TaskPlanner:
    """Stands between `lower`'s arguments, which speak of the task's inputs, and the stages, which know only tensors."""

    def __init__(self, recipe: "Recipe", given: Method, verify: Any) -> None:
        """`given` holds `lower`'s own arguments."""
        self._recipe, self._verify, self._backends = recipe, verify, given.backends
        self._inputs_name = _PLURALS[find_task(recipe.stored.name).medium]
        self._quantize = _choose_precisions(recipe, read_quantize(given.quantize))
        self._calibration = self._read_inputs(given.calibration, "calibration")
        self._chosen = self._read_inputs(verify.inputs, "Verify.inputs") if isinstance(verify, Verify) else []
        if given.inputs is not None or given.dynamic_shapes is not None:
            raise LowerkitError(
                "a task has its own inputs and dynamic shapes, and pretrained() or as_task() sets their bounds. "
                f"Give {self._inputs_name} to try as verify=Verify(inputs=[...])"
            )
        if any(settings.int8_inputs or settings.int8_outputs for settings in self._quantize.values()):
            raise LowerkitError("a task's methods take and return what its pipeline expects, and never int8")
        if given.calibration is not None and not self._calibration:
            raise LowerkitError(f"calibration is empty: give some typical {self._inputs_name}")
        for name, settings in self._quantize.items():
            has_data = self._calibration or read_hints(recipe.methods[name].module).write_calibration
            if settings.static_mode and not has_data:
                raise LowerkitError(f"{settings.static_mode} needs calibration: give some typical {self._inputs_name}")

    def make_plan(self) -> Plan:
        arguments = Method(self._make_methods(), backends=self._backends)
        app = AppMethods(self._recipe.run_method, self._recipe.stored)
        attachments, check = app.stored.to_named_data(), partial(self._check, app)
        return Plan(arguments, self._make_verify(), attachments, check, app.link, self._make_evaluation, app.callers)

    def _make_evaluation(self, data: Any) -> EvaluationJob:
        return make_evaluator(self._recipe.stored).make_job(data, "validation")

    def _make_methods(self) -> Any:
        """Return the task's methods, each with its example, its way to be quantized and its calibration data."""
        # What a quantized method loses is measured on its example too, so that should be as typical as can be.
        typical, chosen = (self._calibration, self._chosen) if self._quantize else ([], [])
        with _cuts_ignored():
            examples = self._record(next(iter(self._recipe.samples.values())))
        if typical or chosen:
            examples |= self._record((typical or chosen)[0], "calibration input 0" if typical else "Verify.inputs[0]")
        methods = dict(self._recipe.methods)
        for name, method in methods.items():
            if isinstance(method, Method):
                # The task's inputs may never reach a method.
                is_calibrated = typical and name in examples and name in self._quantize
                methods[name] = replace(
                    method,
                    inputs=examples[name][0] if method.inputs is None else method.inputs,
                    backends=self._recipe.method_settings.get(name, {}).get("backends", method.backends),
                    quantize=self._quantize.get(name, False),
                    calibration=self._list_calls(name, typical, "calibration input") if is_calibrated else None,
                )
        return methods

    def _make_verify(self) -> Any:
        """Return `verify` with the calls that the user's inputs lead to, in the place of those."""
        if not isinstance(self._verify, Verify):
            return self._verify
        calls: dict[str, list[Call]] = defaultdict(list)
        for number, given in enumerate(self._chosen):
            for name, made in self._record(given, f"Verify.inputs[{number}]").items():
                calls[name] += made
        return replace(self._verify, inputs=dict(calls))

    def _check(self, app: AppMethods, program: Finished) -> Findings:
        """Run the pipeline on a program whose methods have passed, and return the report's `task`."""
        recipe, stored = self._recipe, self._recipe.stored
        runner = program.load() if program.load else None
        checks, warning = self._compare(make_handler(stored, runner), program) if runner else ([], "")
        task = {
            "name": stored.name,
            "model": stored.model,
            "reference": recipe.reference,
            "measure": self._name_measure(program),
            "checks": checks,
            "warning": warning,
            "file_bytes": {name: len(data) for name, data in stored.files.items()},
            "app": app.check(runner, recipe.samples, program.run_on_device),
        }
        return Findings({"model": stored.model, "task": task}, [warning] if warning else [])

    def _compare(self, handler: Handler, program: Finished) -> tuple[list[dict[str, Any]], str]:
        """Return the difference on each input, and a warning if a program with fewer bits is beyond its bound."""
        progress.debug("Verifying the task")
        recipe, is_lossy = self._recipe, program.has_fewer_bits
        checks, warning = [], ""
        for label, given in self._choose_inputs(is_lossy=is_lossy):
            with torch.no_grad(), blamed_on(f"{recipe.reference}, on {label},"), _cuts_ignored():
                difference = recipe.compare_lossy(handler, given) if is_lossy else recipe.compare(handler, given)
            # What rounding was seen to do to a method, or what the user allows it, is not held against the result.
            bound = recipe.lossy_bound if is_lossy else max(difference.bound, program.error_bound)
            if bound is None and difference.size <= difference.bound:  # A program in float32 may differ as much.
                bound = difference.bound
            if bound is not None and not difference.size <= bound:
                if is_lossy:
                    warning = warning or self._explain(program, label, difference, bound)
                elif program.has_ties:  # Another result then shows no fault.
                    bound = None
                else:
                    raise LowerkitError(self._explain(program, label, difference, bound))
            elif is_lossy and recipe.is_any_loss_noticed and difference.size:
                bound = None  # The report makes a caveat of a difference that no bound vouches for.
            checks.append({"input": label, "difference": difference.size, "bound": bound})
        return checks, warning

    def _name_measure(self, program: Finished) -> str:
        return (program.has_fewer_bits and self._recipe.lossy_measure) or self._recipe.measure

    def _explain(self, program: Finished, label: str, difference: "Difference", bound: float) -> str:
        message = (
            f"on {label}, the program's result differs from that of {self._recipe.reference}: the "
            f"{self._name_measure(program)} is {difference.size:.2g}, where {bound:.2g} is allowed"
        )
        return f"{message}. It gives {difference.got}, and not {difference.wanted}" if difference.got else message

    def _choose_inputs(self, *, is_lossy: bool) -> Iterator[tuple[str, Any]]:
        """Yield inputs with their labels. The samples are made up, so they say little of what fewer bits lose."""
        users = [(_make_label(given, f"Verify.inputs[{number}]"), given) for number, given in enumerate(self._chosen)]
        # Data often comes sorted, or its kinds take turns. So one input is drawn from each of several equal parts.
        parts, generator = np.array_split(range(len(self._calibration)), _CALIBRATION_INPUTS_VERIFIED), random.Random(0)
        for number in (generator.choice(part.tolist()) for part in parts if len(part)):
            given = self._calibration[number]
            users.append((_make_label(given, f"calibration input {number}"), given))
        if not (is_lossy and users):
            yield from self._recipe.samples.items()
        yield from users

    def _read_inputs(self, given: Any, what: str) -> list[Any]:
        if given is None:
            return []
        stored, task = self._recipe.stored, find_task(self._recipe.stored.name)
        if isinstance(given, os.PathLike) or (isinstance(given, str) and task.medium != "text"):
            return list_inputs(files.make_absolute(given), task, what)
        if not (is_data(given) or isinstance(given, torch.Tensor)):
            raise LowerkitError(
                f"for this task, {what} must be a list of {self._inputs_name}, not {type(given).__name__}"
            )
        return [sample.given for sample in SampleReader(task, read_classes(stored), []).read(given, what)]

    def _list_calls(self, method: str, inputs: Sequence[Any], what: str) -> Iterator[Call]:
        """Yield the calls only when they are asked for, since the pixels of many photographs would fill the memory."""
        for number, given in enumerate(inputs):
            yield from self._record(given, f"{what} {number}").get(method, ())

    def _record(self, given: Any, label: str = "a sample") -> dict[str, list[Call]]:
        """Run the pipeline in PyTorch, and return the calls that each method gets."""
        recorder = _CallRecorder(self._recipe.methods)
        try:
            with torch.no_grad(), blamed_on("the model"):
                self._recipe.exercise(make_handler(self._recipe.stored, recorder), given)
        except LowerkitError as error:
            raise LowerkitError(f"on {label}: {error}") from error
        finally:
            recorder.restore_state()
        return {name: self._recipe.join_calls(name, calls) for name, calls in recorder.calls.items()}


class _CallRecorder:
    """Takes the place of a runner. It calls the PyTorch modules, and keeps their arguments."""

    def __init__(self, methods: Mapping[str, Any]) -> None:
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self._modules = list_modules(methods)
        self._buffers = [(buffer, buffer.clone()) for module in self._modules.values() for buffer in module.buffers()]

    def __getitem__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def restore_state(self) -> None:
        for buffer, value in self._buffers:
            if not torch.equal(buffer, value):
                buffer.copy_(value)

    def _call(self, method: str, *args: Any) -> Any:
        self.calls[method].append(args)
        return self._modules[method](*args)


def _choose_precisions(recipe: "Recipe", given: Quantize | None) -> dict[str, Quantize]:
    """Return the settings of each quantized method. Whatever prepares an input or finishes a result stays in float."""
    modules, chosen = list_modules(recipe.methods), dict[str, Quantize]()
    for name in modules:
        own = recipe.method_settings.get(name, {}).get("quantize", recipe.methods[name].quantize)
        if settings := (given and recipe.choose_quantize(name, given)) if own is None else read_quantize(own):
            chosen[name] = settings
    # Methods that have the same settings must still have one object, since they share a pattern or a budget.
    extended: dict[int, Quantize] = {}
    for settings in chosen.values():
        parts = {part for name in chosen if chosen[name] is settings for part in modules[name].modules()}
        skipped = settings.skip if isinstance(settings.skip, list | tuple | set | frozenset) else [settings.skip]
        extended[id(settings)] = replace(settings, skip=[*skipped, *(one for one in recipe.in_float if one in parts)])
    return {name: extended[id(settings)] for name, settings in chosen.items()}


def list_modules(methods: Mapping[str, Any]) -> dict[str, Any]:
    """Return the module of each of a recipe's methods that has one."""
    return {name: one.module for name, one in methods.items() if isinstance(one, Method)}


def _cuts_ignored() -> AbstractContextManager[object]:
    """A sample may be too long, and the user has been told of their own inputs when those were recorded."""
    return warnings.catch_warnings(action="ignore", category=LowerkitWarning)


def _make_label(given: Any, place: str) -> str:
    """Return what the report calls an input. A report is passed around, so it has no text or folder of the user's."""
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(given))  # noqa: PTH113
    return f"{place} ({PurePath(given).name[:_LONGEST_LABEL]})" if is_file else place
