"""What the tasks that give labels with scores have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from lowerkit.pipelines.classification import make_scores
from lowerkit.pte.stored_task import LABELS, StoredTask
from lowerkit.task import Difference

SCORE_MEASURE = "largest difference of a score"
# With fewer bits, a score may move so far before the user is warned.
LOSSY_SCORE_BOUND = 0.25


def list_labels(config: Any) -> list[str]:
    return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def store_labels(labels: Iterable[str]) -> dict[str, bytes]:
    """Return the file with one label on each line."""
    return {LABELS: "".join(label.replace("\n", " ") + "\n" for label in labels).encode()}


def choose_score_function(config: Any) -> str:
    """Return what turns the logits into scores, as the pipelines of transformers choose it."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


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


def compare_with_logits(got: Tensor, logits: Tensor, stored: StoredTask, bound: float) -> Difference:
    """Compare a classifier's scores with those that follow from the logits of transformers."""
    return compare_scores(got, make_scores(logits, stored.settings["scores"]), stored.read_labels(), bound)
