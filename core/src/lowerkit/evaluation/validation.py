"""The evaluation within a lowering: `Quantize(validation=...)`, on which the search scores each choice of layers."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from lowerkit.errors import LowerkitError, summary
from lowerkit.evaluation.bare_models import call_flat, make_bare_job
from lowerkit.evaluation.job import CallableMethods, EvaluationJob, errors_about, make_torch_predictor
from lowerkit.evaluation.scorecard import Answered, Scorecard, answer, round_figure
from lowerkit.logs import show_progress
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import Quantize

# The data beyond this number of bytes is kept in a temporary file.
_MOST_BYTES_IN_MEMORY = 256 << 20
# More calls or bytes than these are refused, since the data may never end.
_MOST_CALLS, _MOST_BYTES = 100_000, 16 * 10**9


class Validation:
    """Reads the data and runs the float model once, and then scores any number of programs on the same inputs.

    The methods of a task are quantized one after another. Each is scored together with those that came before it, as
    they were chosen, and may use up an equal further share of `max_drop`. So the last score is that of the whole.
    """

    def __init__(
        self,
        settings: Quantize,
        modules: Mapping[str, nn.Module],
        quantized: Iterable[str],
        make_job: Callable[[Any], EvaluationJob] | None,
    ) -> None:
        """`quantized` names the methods that `settings` is for. `make_job` is the task's, and None for a bare model."""
        self._settings, self._modules, self._quantized = settings, modules, list(quantized)
        self._make_job = make_job
        self._chosen: dict[str, Callable[..., Any]] = {}
        self._answered = _Spool()
        self._job: EvaluationJob | None = None
        self._float_score = 0.0

    def start(self, method: str, signature: Signature) -> None:
        """Read the data unless that is done, so that a fault in it shows before any method is calibrated."""
        if self._job:
            return
        data = self._settings.validation
        if self._make_job:
            job = self._make_job(data)
        else:
            call = make_torch_predictor(partial(call_flat, self._modules[method], signature), self._modules)
            job = make_bare_job(data, method, signature, call, "validation")
        predict = make_torch_predictor(job.make_predictor(self._modules), self._modules)
        scorecard = Scorecard(job)
        with show_progress(answer(job.cases, predict), "Running the float model", "call") as progress:
            for case, wanted in progress:
                self._answered.add((case, wanted))
                with errors_about(case.name):
                    scorecard.add(case, wanted, wanted)
        self._job, self._float_score = job, scorecard.score()

    def find_allowed_drop(self, method: str) -> float:
        assert self._settings.max_drop
        return self._settings.max_drop * (self._quantized.index(method) + 1) / len(self._quantized)

    def score(self, method: str, candidate: Callable[..., Any]) -> float:
        """Return the negative of the drop with this function as the method, so that higher is better."""
        assert self._job
        methods: dict[str, Any] = {**self._modules, **self._chosen, method: candidate}
        predict = self._job.make_predictor(methods)
        if in_float := {name: one for name, one in self._modules.items() if methods[name] is one}:
            predict = make_torch_predictor(predict, in_float)
        scorecard = Scorecard(self._job)
        scorecard.run(predict, self._answered)
        change = round_figure(scorecard.score() - self._float_score)
        return change if self._job.measure.higher_is_better else -change

    def describe_score(self, score: float) -> str:
        assert self._job
        measure = self._job.measure
        amount = f"{abs(score):.2f}{' points' if measure.is_percent else ''}"
        return f"{measure.names[0]} {amount} {'worse' if score < 0 else 'better'}" if score else "no drop"

    def keep(self, method: str, load: Callable[[], Callable[..., Any]]) -> None:
        """Take note of how a method came out, for the scores of those after it. `load` returns it as a function."""
        if self._settings.max_drop and method != self._quantized[-1]:
            self._chosen[method] = load()

    def describe(self, program: CallableMethods) -> dict[str, Any]:
        """Return the report's `evaluation` of the finished program."""
        assert self._job
        scorecard = Scorecard(self._job, self._settings.pictures)
        scorecard.run(self._job.make_predictor(program), self._answered)
        return scorecard.describe() | {"max_drop": self._settings.max_drop}


class _Spool:
    """Keeps the data as it was first read, since a loader may shuffle or augment it, and a generator ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115  (It lives as long as this.)
        self._starts: list[int] = []
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Answered]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)

    def add(self, answered: Answered) -> None:
        self._starts.append(start := self._file.seek(0, os.SEEK_END))
        if len(self) > _MOST_CALLS or start > _MOST_BYTES:
            raise LowerkitError(
                f"validation has more than {_MOST_CALLS:,} calls or {_MOST_BYTES / 1e9:g} GB, and may never end. A few "
                "thousand samples from across the data are enough, and itertools.islice ends a generator"
            )
        try:
            pickle.dump(answered, self._file)
        except (OSError, pickle.PicklingError, TypeError, AttributeError) as error:
            raise LowerkitError(
                f"{answered[0].name} cannot be kept in {tempfile.gettempdir()}: {summary(error)}"
            ) from error
