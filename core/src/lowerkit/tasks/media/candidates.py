"""Reads the labels that a call gives to a zero-shot classifier, and makes a sentence of each."""

from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.text import read_text, split_texts

PLACE = "{}"
# The model reads each label by itself, and the method `run` has memory for this number of them.
MOST_LABELS = 1024


def read_candidates(given: Any) -> list[str]:
    """Return the labels. As in transformers, one text may list them with commas."""
    if isinstance(given, str):
        given = [label.strip() for label in given.split(",") if label.strip()]
    if not (labels := split_texts(given)):
        raise LowerkitError('give candidate_labels, the labels to choose from, as in ["travel", "cooking"]')
    if len(labels) > MOST_LABELS:
        raise LowerkitError(f"candidate_labels has {len(labels):,} labels, and may have {MOST_LABELS:,}")
    return [read_text(label, "labels") for label in labels]


def make_hypotheses(template: Any, labels: list[str]) -> list[str]:
    """Put each label in the template's place for it. No other brace has a meaning."""
    if not isinstance(template, str) or template.count(PLACE) != 1:
        raise LowerkitError(f"hypothesis_template must have one {PLACE} for the label, and is {template!r}")
    return [template.replace(PLACE, label) for label in labels]
