"""The settings by which a detector's pipeline and its method `run` choose among the candidates of `forward`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class DetectionRules:
    """The candidates above the threshold are ranked by their scores. Of two equal ones, the earlier comes first.

    Attributes:
        max_detections: The most objects in a result.
        max_candidates: Only this number of the best candidates are looked at.
        best_label_only: A box is a candidate only with its best label, and not with each.
        threshold: The default of that option.
        iou: With this there is non-maximum suppression. A candidate is dropped if its intersection over union with a
            better one that is kept is larger.
        agnostic: That holds whatever their labels are, and not only for the same label.
        clip: The boxes that are kept are cut to the image.
    """

    max_detections: int
    max_candidates: int
    best_label_only: bool
    threshold: float = 0.5
    iou: float | None = None
    agnostic: bool = False
    clip: bool = False


def read_selection(settings: Mapping[str, Any]) -> DetectionRules:
    """DETR and its kin store only the first setting. Their labels exclude each other if the scores are a softmax."""
    implied = {"max_candidates": settings["max_detections"], "best_label_only": settings.get("scores") == "softmax"}
    stored = {one.name: settings[one.name] for one in fields(DetectionRules) if one.name in settings}
    return DetectionRules(**implied | stored)
