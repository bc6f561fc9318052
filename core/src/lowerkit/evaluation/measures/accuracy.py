"""Top-1 and top-5 accuracy."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.measures.measure import Scorer, TaskMeasure, score_ratios

TOP = 5
# A prediction has the scores of the best classes by their numbers, from the best.
Best: TypeAlias = Mapping[int, float]


class TopAccuracy(TaskMeasure):
    counts_samples = True

    def __init__(self, classes: Classes) -> None:
        if len(classes) < 2:
            raise LowerkitError(
                "top-1 accuracy needs a score for each of at least two classes, and the program has one"
            )
        self._classes = classes
        # With no more than five classes, every answer is among the best five.
        self._ranks = (1, TOP) if len(classes) > TOP else (1,)
        self.names = [f"top-{rank}" for rank in self._ranks]

    def read_truth(self, label: Any) -> int:
        return self._classes.find(label)

    def take_as_truth(self, prediction: Best) -> int:
        return next(iter(prediction), -1)

    def tally(self, prediction: Best, truth: int) -> list[float]:
        return [*(truth in list(prediction)[:rank] for rank in self._ranks), 1]

    def make_scorer(self, tallies: Sequence[Any]) -> Scorer:
        return score_ratios(tallies, 100)

    def measure_distance(self, prediction: Best, other: Best) -> float:
        """Another best class counts for more than any change of a score."""
        change = max((abs(prediction.get(one, 0) - other.get(one, 0)) for one in {*prediction, *other}), default=0)
        return min(change, 1) + (self.take_as_truth(prediction) != self.take_as_truth(other))

    def describe(self, prediction: Best) -> str:
        best = list(prediction.items())[:2]
        return ", ".join(f"{self._classes.names[number]} {score:.2f}" for number, score in best) or "no class"

    def describe_truth(self, truth: int) -> str:
        return self._classes.names[truth]
