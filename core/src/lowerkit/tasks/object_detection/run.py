"""The method `run` of a detector."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Parameter
from lowerkit.tasks.app.run_method import App, Option, RunMethod
from lowerkit.tasks.app.scores import make_image_parameter


class DetectionRun(RunMethod):
    result = "objects"
    options = (Option("threshold", 0.5, "Only objects with a higher score are kept."),)

    @property
    def parameter(self) -> Parameter:
        return make_image_parameter(self.settings)

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        threshold = options["threshold"]
        asm.require((threshold >= 0) & (threshold <= 1), "threshold must be from 0 to 1")
        scores, boxes = asm.call("forward", given)
        rows, count = asm.arange(boxes.size, boxes.bound[0]), scores.bound[1]
        if self.settings["scores"] == "softmax":  # The labels exclude each other, so a box has only its best.
            labels, scores = scores.argmax(), scores.max()
        else:
            rows = asm.repeat_indices(rows * 0 + count, scores.room)
            labels, scores = asm.arange(rows.size, rows.room) % count, scores.reshape(-1)
        best, places = scores.topk(min(self.settings["max_detections"], scores.room))
        kept = places[best > threshold]
        return [labels[kept].to(torch.int64), scores[kept], boxes[rows[kept]]]

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        """Objects of equal scores come in any order, so only the scores are compared."""
        wanted = [found["score"] for found in handler.run(given, threshold=0)]
        return app(given, threshold=0)[1], torch.tensor(wanted)
