"""What the recipes share whose tasks give labels with scores, or vectors."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowerkit.tasks.recipe import Difference
from lowerkit.tasks.stored import LABELS

SCORE_MEASURE = "largest difference of a score"
DISTANCE_MEASURE = "relative distance"
# With fewer bits, a score may differ by this much in a program that is ready to ship.
LOSSY_SCORE_BOUND = 0.25


def store_labels(labels: Iterable[str]) -> dict[str, bytes]:
    """Return the file with one label on each line."""
    return {LABELS: "".join(_make_one_line(label) + "\n" for label in labels).encode()}


def _make_one_line(label: str) -> str:
    return label.replace("\n", " ")


def compare_scores(got: Tensor, wanted: Tensor, labels: Sequence[str], bound: float) -> Difference:
    """Compare scores whose last dim is for the labels. Those of a regression may be of any size."""
    if got.shape != wanted.shape:
        return Difference(1, bound, f"scores of {list(got.shape)}", f"of {list(wanted.shape)}")
    if not got.numel():
        return Difference(0, bound)
    differences = (got - wanted).abs().flatten() / wanted.abs().max().clamp(min=1)
    worst = int(differences.argmax())
    described = f"{labels[worst % len(labels)]!r} a score of {got.flatten()[worst]:.3g}"
    return Difference(float(differences[worst]), bound, described, f"{wanted.flatten()[worst]:.3g}")


def compare_vectors(got: Tensor, wanted: Tensor, bound: float) -> Difference:
    """Compare embeddings or maps by their distance, as a share of the wanted one's length."""
    if got.shape != wanted.shape:
        return Difference(1, bound, f"values of {list(got.shape)}", f"of {list(wanted.shape)}")
    return Difference(float((got - wanted).norm() / wanted.norm().clamp(min=1e-12)), bound)


def compare_findings(got: Iterable[Mapping[str, Any]], wanted: Iterable[Mapping[str, Any]], bound: float) -> Difference:
    """Compare two lists of {"label", "score"} that have every label, in any order."""
    ours, theirs = (
        sorted((_make_one_line(str(one["label"])), float(one["score"])) for one in found) for found in (got, wanted)
    )
    labels, their_labels = [label for label, _ in ours], [label for label, _ in theirs]
    if labels != their_labels:
        return Difference(1, bound, f"the labels {reprlib.repr(labels)}", reprlib.repr(their_labels))
    scores, their_scores = (torch.tensor([score for _, score in found]) for found in (ours, theirs))
    return compare_scores(scores, their_scores, labels, bound)
