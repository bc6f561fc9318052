"""What the configuration of a checkpoint says of its labels."""

from typing import Any


def list_labels(config: Any) -> list[str]:
    return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def choose_score_function(config: Any) -> str:
    """Return what turns the logits into scores, as the pipelines of transformers choose it."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def name_logits(config: Any) -> list[str]:
    """Return the `logits` of a classifier's `QuantizationHints`. Only those of a softmax are judged as such."""
    return ["output"] if choose_score_function(config) == "softmax" else []
