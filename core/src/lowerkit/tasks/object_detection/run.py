"""The method `run` of a detector."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.images import ImageRun
from lowerkit.tasks.app.run_method import App, Option
from lowerkit.tasks.object_detection.selection import DetectionRules, read_selection
from lowerkit.tasks.stored import StoredTask

# A score loses this share for each place before it. In float64 that breaks ties, and changes no other order of float32.
_TIE_BREAK = 2.0**-52


class DetectionRun(ImageRun):
    result = "objects"

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        self._selection = read_selection(self.settings)
        threshold = Option("threshold", self._selection.threshold, "Only objects with a higher score are kept.")
        self.options = [threshold, *self.options]

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        threshold, selection = options["threshold"], self._selection
        asm.require((threshold >= 0) & (threshold <= 1), "threshold must be from 0 to 1")
        table, boxes = self.call_model(given, options)
        nothing = [
            asm.empty(torch.int64),
            asm.empty(torch.float32),
            asm.empty(torch.float32).reshape(0, 4, bound=[1, 4]),
        ]
        results = [asm.variable(empty, room=selection.max_detections) for empty in nothing]
        # Some kernels end the process if they get an empty tensor.
        with asm.when(table.size > 0):
            largest = table.max()
            with asm.when((largest > threshold).any()):
                for result, found in zip(results, _choose(table, largest, boxes, threshold, selection), strict=True):
                    result.set(found)
                if selection.clip:
                    height, width = self.read_sides(given, options)
                    corner = asm.array([width, height] * 2, torch.float32).reshape(1, 4)
                    results[2].set(results[2].clamp(0.0).minimum(corner))
        return results

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        return self.ask(app, given, threshold=0), handler.find_objects(given, threshold=0)


def _choose(table: Array, largest: Array, boxes: Array, threshold: Number, selection: DetectionRules) -> list[Array]:
    """Return the labels, the scores and the boxes that are kept. `largest` has the best score of each row."""
    rows, labels, scores = _list_candidates(table, largest, threshold, selection)
    if len(boxes.bound) == 3:  # Each label has a box of its own.
        count = table.bound[1]
        boxes, rows = boxes.reshape(table.size * count, 4), rows * count + labels
    boxes, most = boxes[rows], selection.max_detections
    kept = asm.arange(rows.size, rows.room)[:most] if selection.iou is None else _suppress(boxes, labels, selection)
    return [labels[kept], scores[kept], boxes[kept]]


def _list_candidates(
    table: Array, largest: Array, threshold: Number, selection: DetectionRules
) -> tuple[Array, Array, Array]:
    """Return the row in the table of scores, the label and the score of each candidate, best first.

    The best candidates lie in the rows whose largest scores are best, so no other row is read twice.
    """
    count, rows = table.bound[1], (largest > threshold).positions()
    rows = rows[_rank(largest[rows], rows, selection.max_candidates)]
    if selection.best_label_only:
        return rows, table[rows].argmax().to(torch.int32), largest[rows]
    scores = table[rows].reshape(rows.size * count)
    places = (scores > threshold).positions()
    labels, scores = places % count, scores[places]
    rows = rows[asm.repeat_indices(rows * 0 + count, scores.room)[places]]
    order = _rank(scores, rows * count + labels, selection.max_candidates)
    return rows[order], labels[order], scores[order]


def _rank(scores: Array, places: Array, most: int) -> Array:
    """Return the order of the best of some positive scores. The runtime's `topk` alone leaves that of ties open."""
    keys = scores.to(torch.float64) * (1.0 - places.to(torch.float64) * _TIE_BREAK)
    return keys.topk(asm.smaller(scores.size, most))[1][:most]


def _suppress(boxes: Array, labels: Array, selection: DetectionRules) -> Array:
    """Return the places of the boxes that non-maximum suppression keeps. The boxes come best first.

    A box is held only against those kept so far. They are few, where the candidates may be thousands.
    """
    flat, firsts = boxes.reshape(boxes.size * 4), asm.arange(boxes.size, boxes.bound[0]) * 4
    left, top, right, bottom = (flat[firsts + edge] for edge in range(4))
    areas, most = (right - left) * (bottom - top), selection.max_detections
    kept, place = asm.variable(asm.empty(), room=most), asm.variable(0)
    with asm.loop() as candidates:
        candidates.leave_unless((place < boxes.size) & (kept.size < most))
        rivals = kept if selection.agnostic else kept[labels[kept] == labels[place]]
        width, height = (
            (ends[rivals].clamp(most=ends[place]) - starts[rivals].clamp(starts[place])).clamp(0.0)
            for starts, ends in ((left, right), (top, bottom))
        )
        shared = width * height
        with asm.when(~(shared / (areas[rivals] + areas[place] - shared) > selection.iou).any()):
            kept.set(asm.cat(kept, asm.array([place]), room=most))
        place.set(place + 1)
    return kept
