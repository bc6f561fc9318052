"""What a task's measure is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# This takes how often each sample counts, and returns the measure's figures.
Scorer: TypeAlias = Callable[[Array], Array]


class TaskMeasure(ABC):
    """Scores predictions against the truth, in two steps.

    Each sample is tallied once, as it goes by. The figures follow from the tallies and a weight for each sample, so the
    bootstrap can draw the samples anew without running or matching anything again.

    Attributes:
        names: The names of its figures. The first is the one that a bound applies to.
        is_percent: Its figures are in percent, so that a change is in points.
        counts_samples: Each figure is the share of the samples that are right.
        needs_labels: Otherwise an input holds its own truth, as a text holds each next token.
    """

    names: Sequence[str]
    higher_is_better: ClassVar[bool] = True
    is_percent: ClassVar[bool] = True
    counts_samples: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = True

    @abstractmethod
    def read_truth(self, label: Any) -> Any:
        """Return the user's label of a sample in the form that `tally` takes, or refuse it."""

    @abstractmethod
    def take_as_truth(self, prediction: Any) -> Any:
        """Return the truth that the float model's prediction stands for, where the data has no labels."""

    @abstractmethod
    def tally(self, prediction: Any, truth: Any) -> Any:
        """Return the little that the figures need to know of one sample."""

    @abstractmethod
    def make_scorer(self, tallies: Sequence[Any]) -> Scorer:
        """Return the scorer of these samples. It gives NaN for weights that leave nothing to measure."""

    def score(self, tallies: Sequence[Any]) -> Array:
        """Return the figures, with each sample counted once."""
        return self.make_scorer(tallies)(np.ones(len(tallies)))

    @abstractmethod
    def measure_distance(self, prediction: Any, other: Any) -> float:
        """Return how much two predictions for one input differ, which is 0 if they are equal."""

    @abstractmethod
    def describe(self, prediction: Any) -> str:
        """Return a prediction in a few words."""

    @abstractmethod
    def describe_truth(self, truth: Any) -> str:
        """Return the truth in a few words."""

    def draw(self, picture: Any, scale: float, found: Any) -> Any:  # noqa: ARG002
        """Return the Pillow image, which is the input times `scale`, with a prediction or the truth drawn on it."""
        return picture


def score_ratios(tallies: Sequence[Sequence[float]], factor: float) -> Scorer:
    """Return a scorer that divides the sum of each column but the last by the sum of the last."""
    table = np.array(tallies, np.float64)

    def score(weights: Array) -> Array:
        *sums, total = weights @ table
        return factor * np.array(sums) / total if total else np.full(len(sums), np.nan)

    return score
