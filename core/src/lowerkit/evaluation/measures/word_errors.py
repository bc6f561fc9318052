"""The word and character error rates of a transcript. jiwer aligns the texts."""

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.libraries import import_library
from lowerkit.evaluation.measures.measure import Scorer, TaskMeasure, score_ratios

_LONGEST_QUOTE = 300


class WordErrorRate(TaskMeasure):
    """Letter case and punctuation do not count. Characters are for the languages that put no space between words."""

    names, higher_is_better = ("WER", "CER"), False

    def __init__(self) -> None:
        self._jiwer = import_library("jiwer")

    def read_truth(self, label: Any) -> str:
        if not isinstance(label, str):
            raise LowerkitError(f"the label of a recording must be its transcript, not {type(label).__name__}")
        return label

    def take_as_truth(self, prediction: str) -> str:
        return prediction

    def tally(self, prediction: str, truth: str) -> list[tuple[int, int]]:
        """Return the number of edits and the length of the truth, in words and in characters."""
        texts = _normalize(truth), _normalize(prediction)
        alignments = self._jiwer.process_words(*texts), self._jiwer.process_characters(*texts)
        return [
            (one.substitutions + one.deletions + one.insertions, one.substitutions + one.deletions + one.hits)
            for one in alignments
        ]

    def make_scorer(self, tallies: Sequence[Any]) -> Scorer:
        scorers = [score_ratios(column, 100) for column in zip(*tallies, strict=True)]
        return lambda weights: np.concatenate([score(weights) for score in scorers])

    def measure_distance(self, prediction: str, other: str) -> float:
        [(edits, _), _] = self.tally(prediction, other)
        return edits

    def describe(self, prediction: str) -> str:
        return textwrap.shorten(prediction, _LONGEST_QUOTE, placeholder=" ...") or "nothing"

    describe_truth = describe  # type: ignore[assignment]


def _normalize(text: str) -> str:
    """An apostrophe is part of its word. Any other mark parts two words, as the hyphen of "well-known" does."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")
    return " ".join("".join(" " if unicodedata.category(one).startswith("P") else one for one in text).split())
