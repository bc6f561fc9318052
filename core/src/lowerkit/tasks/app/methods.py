"""Gathers the methods of a task's file that are for an app, and checks them in the finished program."""

import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Parameter, Routine
from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.logs import progress
from lowerkit.runtime.runner import Runner
from lowerkit.tasks.app import run_method
from lowerkit.tasks.app.run_method import Option, RunMethod
from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.awkward_texts import AWKWARD_TEXTS
from lowerkit.tasks.tokenization.methods import make_detokenize, make_text_parameter, make_tokenize
from lowerkit.tasks.tokenization.text import NotCompilable

_TYPES = {float: "float", int: "int", str: "text", torch.Tensor: "image"}
_Call = tuple[str, list[Any]]


class AppMethods:
    """The routines of one task. Those that can be exact are kept even if `run` cannot.

    Attributes:
        stored: The task, whose setting "run" describes that method if the file has it.
        routines: By its name, each method.
        link: What adds them to a program, if there are any.
        callers: The names of those that call the model's own methods.
    """

    def __init__(self, kind: type[RunMethod] | None, stored: StoredTask) -> None:
        self.stored = stored
        self.routines = dict(kind.list_independent_routines(stored) if kind else {})
        self.callers = tuple(self.routines)
        self._run: RunMethod | None = None
        self._why_no_run: str | None = None
        if kind:
            progress.debug("Writing the methods for an app")
            try:
                self._add_all(kind)
            except NotCompilable as reason:
                self._why_no_run = str(reason)
        self.link = partial(asm.link, self.routines) if self.routines else None
        self.callers += ("run", *self._run.further_routines) if self._run else ()

    def _add_all(self, kind: type[RunMethod]) -> None:
        stored, routines, most_bytes = self.stored, self.routines, run_method.find_most_bytes(self.stored)
        if kind.reads_text:
            routines["tokenize"] = make_tokenize(run_method.compile_tokenizer(stored), most_bytes)
        if kind.writes_tokens:
            routines["detokenize"] = make_detokenize(run_method.compile_detokenizer(stored), most_bytes)
        self._run = run = kind(stored)
        routines["run"] = Routine(partial(_write_run, run), [run.parameter, *map(_make_parameter, run.options)])
        routines |= run.further_routines
        if run.options:
            routines["defaults"] = _return_constants([_as_tensor(option, option.default) for option in run.options])
        if run.labels:
            routines["labels"] = _return_constants([utf8.as_tensor("\n".join(run.labels))])
        description = {"input": run.parameter.name, "result": run.result, "options": list(map(_describe, run.options))}
        self.stored = replace(stored, settings={**stored.settings, "run": description})

    def check(
        self, runner: Runner | None, samples: Mapping[str, Any], run_on_device: Callable[[Sequence[_Call]], Any] | None
    ) -> dict[str, Any]:
        """Return the report's `task.app`. The pipeline has been compared with the library, and `run` must equal it."""
        compared, first_calls = [], list[_Call]()
        if runner and self._run:
            app = _App(runner, self._run.options)
            for label, given in samples.items():
                handler = make_handler(self.stored, runner)  # The last one would not know that `run` has used a cache.
                with warnings.catch_warnings(action="ignore", category=LowerkitWarning):
                    results = self._run.compare(app, handler, given)
                if results is not None:
                    _require_alike(*results, f"on {label}, the method run differs from the pipeline")
                    compared.append(label)
                    first_calls = first_calls or list(app.calls)
        if runner and run_on_device and self.routines:
            self._check_device(runner, run_on_device, first_calls)
        notes = list(self._run.notes) if self._run else []
        return {"methods": sorted(self.routines), "compared": compared, "notes": notes, "why_no_run": self._why_no_run}

    def _check_device(self, runner: Runner, run: Callable[[Sequence[_Call]], Any], calls: Sequence[_Call]) -> None:
        """The ids must be the same there. The model's results have been verified, and may be rounded otherwise."""
        texts = AWKWARD_TEXTS if "tokenize" in self.routines else ()
        tokenizing = [("tokenize", [utf8.as_tensor(text)]) for text in texts]
        for call, got in zip(tokenizing, run([*tokenizing, *calls]), strict=False):
            _require_alike(got, runner.call_flat(*call), "the method tokenize differs between the device and this host")


class _App:
    """Calls `run` as an app does, and remembers the calls."""

    def __init__(self, runner: Runner, options: Sequence[Option]) -> None:
        self.calls: list[_Call] = []
        self._runner, self._options = runner, options
        self._defaults = runner.call_flat("defaults", []) if options else []

    def __call__(self, given: torch.Tensor | str, /, **options: Any) -> list[torch.Tensor]:
        inputs = [utf8.as_tensor(given) if isinstance(given, str) else given]
        for option, default in zip(self._options, self._defaults, strict=True):
            inputs.append(_as_tensor(option, options[option.name]) if option.name in options else default)
        self.calls.append(("run", inputs))
        return self._runner.call_flat("run", inputs)


def _require_alike(got: Any, wanted: Any, what: str) -> None:
    if not run_method.are_alike(got, wanted):
        raise LowerkitError(
            f"{what}, which is a bug in lowerkit. It gives {reprlib.repr(got)}, and not {reprlib.repr(wanted)}"
        )


def _write_run(run: RunMethod, given: Array, *further: Array) -> Array | Sequence[Array]:
    return run.write(given, {one.name: _read_option(one, x) for one, x in zip(run.options, further, strict=True)})


def _describe(option: Option) -> dict[str, Any]:
    default = None if isinstance(option.default, torch.Tensor) else option.default
    return {"name": option.name, "type": _TYPES[type(option.default)], "default": default, "meaning": option.meaning}


def _read_option(option: Option, given: Array) -> Any:
    if isinstance(option.default, int | float):
        return given.item()
    return utf8.read(given) if isinstance(option.default, str) and not option.is_raw else given


def _make_parameter(option: Option) -> Parameter:
    if isinstance(option.default, str):
        return make_text_parameter(option.name, option.most)
    if isinstance(option.default, torch.Tensor):
        return Parameter(option.name, torch.uint8, ["height", "width", 3], [option.most, option.most, 3])
    return Parameter(option.name, _as_tensor(option, 0).dtype, [1])


def _as_tensor(option: Option, value: Any) -> torch.Tensor:
    if isinstance(option.default, str):
        return utf8.as_tensor(value)
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor([value], dtype=torch.float32 if isinstance(option.default, float) else torch.int64)


def _return_constants(tensors: Sequence[torch.Tensor]) -> Routine:
    return Routine(lambda: [asm.constant(tensor, tensor.dtype) for tensor in tensors])
