"""The pipeline of object detection."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowerkit.tasks.handler import Methods
from lowerkit.tasks.labelling import Labeller
from lowerkit.tasks.media.drawing import draw_boxes
from lowerkit.tasks.media.frames import shoot
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.media.options import read_amount
from lowerkit.tasks.object_detection.selection import DetectionRules, read_selection
from lowerkit.tasks.stored import StoredTask

_EDGES = ("xmin", "ymin", "xmax", "ymax")


class Detector(Labeller):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._selection = read_selection(stored.settings)

    def run(self, given: Any, /, *, threshold: float | None = None) -> list[dict[str, Any]]:
        rows = zip(*(part.tolist() for part in self.find_objects(given, threshold)), strict=True)
        return [
            {"label": self._labels[label], "score": score, "box": dict(zip(_EDGES, box, strict=True))}
            for label, score, box in rows
        ]

    def find_objects(self, given: Any, threshold: float | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return what the method `run` does: the numbers of the labels, the scores and the boxes, best first."""
        selection = self._selection
        threshold = selection.threshold if threshold is None else read_amount("threshold", threshold, most=1)
        scores, boxes = self.score_boxes(image := read_image(given))
        if selection.best_label_only:
            best, labels = scores.max(-1, keepdim=True)
            scores = torch.zeros_like(scores).scatter(-1, labels, best)
        rows, labels = (scores > threshold).nonzero(as_tuple=True)
        order = scores[rows, labels].argsort(descending=True, stable=True)[: selection.max_candidates]
        rows, labels = rows[order], labels[order]
        scores, boxes = scores[rows, labels], boxes[rows, labels] if boxes.dim() == 3 else boxes[rows]
        kept = slice(selection.max_detections) if selection.iou is None else _suppress(boxes, labels, selection)
        return labels[kept], scores[kept], self.clip_boxes(boxes[kept], image)

    def score_boxes(self, image: Any) -> tuple[Tensor, Tensor]:
        """Return the score of each label for each box, and the boxes in the pixels of this Pillow image."""
        shot = shoot(image, self.stored.settings)
        found = self.methods["forward"](*shot.arguments)
        shrinking = torch.tensor([image.width / shot.size[0], image.height / shot.size[1]])
        return found["scores"], found["boxes"] * shrinking.repeat(2)

    def clip_boxes(self, boxes: Tensor, image: Any) -> Tensor:
        """Cut boxes to a Pillow image, if the model's library does."""
        return boxes.clamp(min=0).minimum(torch.tensor(image.size).repeat(2)) if self._selection.clip else boxes

    def draw(self, given: Any, result: Any, /) -> Any:
        boxes = [
            (self._labels.index(one["label"]), f"{one['label']} {one['score']:.2f}", list(one["box"].values()))
            for one in reversed(result)  # The best is drawn last, over the others.
        ]
        return draw_boxes(read_image(given), boxes)

    def _format_finding(self, found: Mapping[str, Any]) -> str:
        box = "x {xmin:.0f} to {xmax:.0f}, y {ymin:.0f} to {ymax:.0f}".format_map(found["box"])
        return f"{super()._format_finding(found)}  ({box})"


def _suppress(boxes: Tensor, labels: Tensor, selection: DetectionRules) -> Tensor:
    """Return the places of the boxes that non-maximum suppression keeps. The boxes come best first."""
    assert selection.iou is not None
    areas, kept, left = (boxes[:, 2:] - boxes[:, :2]).prod(1), list[int](), torch.arange(len(boxes))
    while len(left) and len(kept) < selection.max_detections:
        kept.append(best := int(left[0]))
        left = left[1:]
        others, box = boxes[left], boxes[best]
        shared = (others[:, 2:].minimum(box[2:]) - others[:, :2].maximum(box[:2])).clamp(min=0).prod(1)
        overlaps = shared / (areas[left] + areas[best] - shared) > selection.iou
        left = left[~(overlaps if selection.agnostic else overlaps & (labels[left] == labels[best]))]
    return torch.tensor(kept, dtype=torch.int64)
