"""Runs a program on the data, beside the float model if there is one, and returns the report's `evaluation`."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lowerkit.errors import LowerkitError
from lowerkit.evaluation import pictures
from lowerkit.evaluation.intervals import estimate_intervals
from lowerkit.evaluation.job import Case, EvaluationJob, Predict, errors_about
from lowerkit.evaluation.measures.measure import Array, TaskMeasure
from lowerkit.logs import show_progress
from lowerkit.wording import counted

# This is a case with the float model's predictions, if there is a float model.
Answered: TypeAlias = tuple[Case, Sequence[Any] | None]

# The report names at least this number of the inputs on which the two differ most.
_DIFFERENCES_NAMED = 5
# Figures are rounded to this number of decimals, so that one sample in a hundred is one point and no more.
_DECIMALS = 6


@dataclass(order=True, frozen=True)
class _Disagreement:
    distance: float
    # This is the negative of the sample's place in the data, so that the earlier of two equal ones is kept.
    rank: int
    case: Case = field(compare=False)
    row: int = field(compare=False)
    got: Any = field(compare=False)
    wanted: Any = field(compare=False)


class Scorecard:
    """Tallies each sample as it goes by, so that neither the inputs nor the predictions need fit into memory."""

    def __init__(self, job: EvaluationJob, shown: int = 0) -> None:
        """`shown` is the number of inputs whose content the user has asked to see."""
        self._job, self._measure, self._shown = job, job.measure, shown
        self._tallies: list[Any] = []
        self._float_tallies: list[Any] = []
        self._has_labels: bool | None = None
        self._worst: list[_Disagreement] = []

    def run(self, predict: Predict, answered: Iterable[Answered]) -> None:
        with show_progress(answered, "Evaluating", "call") as progress:
            for case, wanted in progress:
                with errors_about(case.name):
                    self.add(case, predict(case.given)[: case.count], wanted)

    def score(self) -> float:
        """Return the program's first figure."""
        return float(self._score(self._tallies)[0])

    def describe(self) -> dict[str, Any]:
        """Return the JSON of the evaluation. docs/evaluation.md describes the fields."""
        measure, sides = self._measure, [self._tallies, *filter(None, [self._float_tallies])]
        values = list(map(self._score, sides))
        own, changes = estimate_intervals(measure, sides, is_agreement=not self._has_labels)
        figures = [
            {
                "name": name,
                "value": round_figure(values[0][place]),
                "interval": _describe_interval(own, place),
                "reference": round_figure(values[1][place]) if self._float_tallies else None,
                "change": round_figure(values[0][place] - values[1][place]) if self._float_tallies else None,
                "change_interval": _describe_interval(changes, place),
            }
            for place, name in enumerate(measure.names)
        ]
        worst = sorted(self._worst, reverse=True)
        return {
            "samples": len(self._tallies),
            "noun": self._job.noun,
            "is_agreement": not self._has_labels,
            "higher_is_better": measure.higher_is_better,
            "is_percent": measure.is_percent,
            "measures": figures,
            "max_drop": None,
            "differences": [self._describe_one(one, is_shown=place < self._shown) for place, one in enumerate(worst)],
            "notes": list(dict.fromkeys(self._job.notes)),
        }

    def add(self, case: Case, got: Sequence[Any], wanted: Sequence[Any] | None) -> None:
        """Take note of the predictions of the program for a case, and of those of the float model."""
        measure, has_labels = self._measure, case.truths is not None or not self._measure.needs_labels
        if self._has_labels not in (None, has_labels):
            raise LowerkitError(f"it has {'a' if has_labels else 'no'} label, unlike those before it. Give all or none")
        if not has_labels and wanted is None:
            raise LowerkitError(
                "it has no label. Give labels, or the float model as the reference to measure the agreement with that"
            )
        for others, noun in ((case.truths, "label"), (wanted, "result of the float model")):
            if others is not None and len(others) != len(got):
                raise LowerkitError(f"the program gives {counted(len(got), 'result')} for {counted(len(others), noun)}")
        self._has_labels = has_labels
        for row, prediction in enumerate(got):
            truth = case.truths[row] if case.truths else measure.take_as_truth(wanted[row]) if wanted else None
            if wanted:
                self._float_tallies.append(measure.tally(wanted[row], truth))
                if (distance := measure.measure_distance(prediction, wanted[row])) > 0:
                    self._keep_if_worse(
                        _Disagreement(distance, -len(self._tallies), case, row, prediction, wanted[row])
                    )
            self._tallies.append(measure.tally(prediction, truth))

    def _keep_if_worse(self, one: _Disagreement) -> None:
        is_full = len(self._worst) >= max(self._shown, _DIFFERENCES_NAMED)
        (heapq.heappushpop if is_full else heapq.heappush)(self._worst, one)

    def _score(self, tallies: Sequence[Any]) -> Array:
        if not tallies:
            raise LowerkitError(f"the data has no {self._job.noun}: it is empty, or a generator that has been read")
        if not np.isfinite(figures := self._measure.score(tallies)).all():
            source = "the labels" if self._has_labels else "the float model's results"
            cause = f"there is nothing to find in {source}" if self._measure.needs_labels else "it is not finite"
            raise LowerkitError(f"{self._measure.names[0]} cannot be measured, since {cause}")
        return figures

    def _describe_one(self, one: _Disagreement, *, is_shown: bool) -> dict[str, Any]:
        """What an input holds, and what was made of it, are the user's data. So they are told only on request."""
        name = f"{self._job.noun} {-one.rank}" + (f" ({one.case.file})" if one.case.file else "")
        described: dict[str, Any] = {"input": name, "distance": round_figure(one.distance), "quote": "", "views": []}
        if is_shown:
            shown = self._job.show(one.case, one.row)
            described["quote"] = shown if isinstance(shown, str) else ""
            described["views"] = list(_list_views(self._measure, one, None if isinstance(shown, str) else shown))
        return described


def answer(cases: Iterable[Case], predict_in_float: Predict | None) -> Iterator[Answered]:
    """Yield each case with the float model's predictions."""
    for case in cases:
        with errors_about(case.name):
            wanted = predict_in_float(case.given)[: case.count] if predict_in_float else None
        yield case, wanted


def round_figure(figure: float) -> float:
    return round(float(figure), _DECIMALS) + 0.0  # The sum has no negative zero.


def _describe_interval(intervals: Array | None, place: int) -> list[float] | None:
    return None if intervals is None else list(map(round_figure, intervals[:, place]))


def _list_views(measure: TaskMeasure, one: _Disagreement, image: Any) -> Iterator[dict[str, Any]]:
    """Yield what the labels, the float model and the program say. A picture with nothing drawn on it comes once."""
    views = [("Float model", one.wanted, measure.describe(one.wanted)), ("Program", one.got, measure.describe(one.got))]
    if one.case.truths and measure.needs_labels:
        views.insert(0, ("Label", truth := one.case.truths[one.row], measure.describe_truth(truth)))
    small, scale = pictures.resize_for_report(image) if image else (None, 1)
    for place, (title, found, text) in enumerate(views):
        drawn = measure.draw(small.copy(), scale, found) if small else None
        is_wanted = drawn is not None and (place == 0 or type(measure).draw is not TaskMeasure.draw)
        yield {"title": title, "text": text, "jpeg": pictures.encode(drawn) if is_wanted else ""}
