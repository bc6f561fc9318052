"""What the methods share whose result is a score for each label."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit.assembly import Array


def make_scores(logits: Array, settings: Mapping[str, Any]) -> Array:
    """Apply the function that the task's setting `scores` names. A regression has none."""
    if settings["scores"] == "softmax":
        return logits.softmax()
    return logits.sigmoid() if settings["scores"] == "sigmoid" else logits


def compare_ranked(scores: torch.Tensor, findings: list[dict[str, Any]]) -> tuple[Any, Any]:
    """Return the scores of `run` and those of a pipeline's findings, both from the best down."""
    return scores.sort(descending=True).values, torch.tensor([found["score"] for found in findings])
