"""The pipeline of object detection."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit.tasks.labelling import Labeller
from lowerkit.tasks.media.images import make_pixels, read_image
from lowerkit.tasks.media.options import read_amount

_EDGES = ("xmin", "ymin", "xmax", "ymax")


class Detector(Labeller):
    def run(self, given: Any, /, *, threshold: float = 0.5) -> list[dict[str, Any]]:
        threshold = read_amount("threshold", threshold, most=1)
        scores, boxes = self.score_boxes(read_image(given))
        if self.stored.settings["scores"] == "softmax":  # The labels exclude each other, so a box has only its best.
            best, labels = scores.max(-1, keepdim=True)
            scores = torch.zeros_like(scores).scatter(-1, labels, best)
        found = []
        for place in scores.flatten().argsort(descending=True, stable=True)[: self.stored.settings["max_detections"]]:
            box, label = divmod(int(place), scores.shape[1])
            if (score := float(scores[box, label])) > threshold:
                edges = dict(zip(_EDGES, boxes[box].tolist(), strict=True))
                found.append({"label": self._labels[label], "score": score, "box": edges})
        return found

    def score_boxes(self, image: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the score of each label for each box, and the boxes in the pixels of this Pillow image."""
        pixels = make_pixels(image, self.stored.settings["max_side"])
        found = self.methods["forward"](pixels)
        shrinking = torch.tensor([image.width / pixels.shape[1], image.height / pixels.shape[0]])
        return found["scores"], found["boxes"] * shrinking.repeat(2)

    def _format_finding(self, found: Mapping[str, Any]) -> str:
        box = "x {xmin:.0f} to {xmax:.0f}, y {ymin:.0f} to {ymax:.0f}".format_map(found["box"])
        return f"{super()._format_finding(found)}  ({box})"
