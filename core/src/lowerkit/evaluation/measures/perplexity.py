"""The perplexity of a language model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowerkit.evaluation.measures.measure import Array, Scorer, TaskMeasure, score_ratios


class Perplexity(TaskMeasure):
    """A prediction has the negative log-likelihood of each token of a text but the first, in nats."""

    names, higher_is_better, is_percent, needs_labels = ("perplexity",), False, False, False

    def read_truth(self, label: Any) -> None:  # noqa: ARG002
        return None

    def take_as_truth(self, prediction: Array) -> None:  # noqa: ARG002
        return None

    def tally(self, prediction: Array, truth: None) -> tuple[float, int]:  # noqa: ARG002
        return float(prediction.sum()), len(prediction)

    def make_scorer(self, tallies: Sequence[Any]) -> Scorer:
        mean_loss = score_ratios(tallies, 1)
        return lambda weights: np.exp(mean_loss(weights))

    def measure_distance(self, prediction: Array, other: Array) -> float:
        return float(np.abs(prediction - other).mean())

    def describe(self, prediction: Array) -> str:
        return f"a perplexity of {math.exp(prediction.mean()):.4g}"

    def describe_truth(self, truth: None) -> str:  # noqa: ARG002
        return ""
