"""What the pipelines share that give labels with scores."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from lowerkit.tasks.handler import Handler, Methods
from lowerkit.tasks.media.options import read_count
from lowerkit.tasks.stored import StoredTask


def make_scores(logits: torch.Tensor, function: str) -> torch.Tensor:
    """Apply the function that the task's setting `scores` names. A regression has none."""
    if function == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if function == "sigmoid" else logits


def list_best(labels: list[str], scores: torch.Tensor, count: int | None) -> list[dict[str, Any]]:
    best = scores.argsort(descending=True, stable=True)[:count].tolist()
    return [{"label": labels[index], "score": float(scores[index])} for index in best]


class Labeller(Handler):
    """A handler whose result is a list of findings, each with a label and a score."""

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._labels = stored.read_labels()

    def format_result(self, result: Any, /) -> str:
        return "\n".join(map(self._format_finding, result)) or "Nothing was found."

    def _format_finding(self, found: Mapping[str, Any]) -> str:
        return f"{found['score']:.4f}  {found['label']}"


class Classifier(Labeller):
    def run(self, given: Any, /, *, top_k: int | None = 5) -> list[dict[str, Any]]:
        count = None if top_k is None else read_count("top_k", top_k)
        scores = make_scores(self._compute_logits(given)[0], self.stored.settings["scores"])
        return list_best(self._labels, scores, count)

    @abstractmethod
    def _compute_logits(self, given: Any) -> torch.Tensor: ...
