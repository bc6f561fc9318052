"""COCO's mean average precision of boxes. pycocotools matches the boxes and gives the figures."""

import io
import reprlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.libraries import import_library
from lowerkit.evaluation.measures.measure import Array, Scorer, TaskMeasure
from lowerkit.evaluation.pictures import choose_colour

# A detector is asked for everything above this score, since the measure follows precision to the highest recall.
LEAST_SCORE = 0.001
# A box with this score is one that a person would be shown. Without labels, the float model's are the truth.
CONFIDENT = 0.25
# COCO counts this number of boxes for each class of an image.
_MOST_BOXES = 100
_RECALLS = np.linspace(0, 1, 101)
# These are the places of 0.5 and 0.75 among COCO's ten thresholds of overlap.
_THRESHOLDS_NAMED = [0, 5]
_EDGES = ("xmin", "ymin", "xmax", "ymax")
_FORMS = 'a dict of "boxes" and "labels", or a list of dicts with a "label" and a "box"'


@dataclass(frozen=True)
class ImageBoxes:
    """The objects of one image.

    Attributes:
        edges: The left, top, right and bottom of each, in the pixels of the upright image.
        scores: The truth has none.
        is_crowd: Whether each is a region with many objects, in which a detection is neither right nor wrong.
    """

    edges: Array
    classes: Array
    scores: Array | None
    is_crowd: Array

    @classmethod
    def of(cls, edges: Any, classes: Sequence[int], scores: Any = None, is_crowd: Any = None) -> "ImageBoxes":
        return cls(
            np.array(edges, np.float64).reshape(len(classes), 4),
            np.array(classes, np.int64),
            None if scores is None else np.array(scores, np.float64),
            np.zeros(len(classes), bool) if is_crowd is None else np.array(is_crowd, bool).reshape(len(classes)),
        )

    @property
    def confident(self) -> "ImageBoxes":
        if self.scores is None:
            return self
        kept = self.scores >= CONFIDENT
        return ImageBoxes(self.edges[kept], self.classes[kept], self.scores[kept], self.is_crowd[kept])

    @property
    def corners_and_sizes(self) -> Array:
        """The boxes as COCO has them."""
        return np.concatenate([self.edges[:, :2], self.edges[:, 2:] - self.edges[:, :2]], axis=1)


class MeanAveragePrecision(TaskMeasure):
    names = ("mAP", "mAP50", "mAP75")

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._coco, self._cocoeval = import_library("pycocotools.coco"), import_library("pycocotools.cocoeval")

    def read_findings(self, found: Sequence[Mapping[str, Any]]) -> ImageBoxes:
        """Return what a detector's pipeline gives as a prediction."""
        return ImageBoxes.of(*self._read_list(found), [one["score"] for one in found])

    def read_truth(self, label: Any) -> ImageBoxes:
        try:
            if isinstance(label, Mapping):  # This is the form of torchvision.
                edges, labels, crowds = (_as_list(label.get(key)) for key in ("boxes", "labels", "iscrowd"))
                truth = ImageBoxes.of(edges, list(map(self._classes.find, labels)), is_crowd=crowds)
            else:
                truth = ImageBoxes.of(*self._read_list(label))
        except (TypeError, ValueError, LookupError) as error:
            raise LowerkitError(f"a detector's label must be {_FORMS}, not {reprlib.repr(label)}") from error
        if not (truth.corners_and_sizes[:, 2:] >= 0).all():
            raise LowerkitError("a box ends before it starts. Give each as its left, top, right and bottom in pixels")
        return truth

    def take_as_truth(self, prediction: ImageBoxes) -> ImageBoxes:
        return ImageBoxes.of(prediction.confident.edges, prediction.confident.classes.tolist())

    def tally(self, prediction: ImageBoxes, truth: ImageBoxes) -> tuple[ImageBoxes, ImageBoxes]:
        return prediction, truth

    def score(self, tallies: Sequence[Any]) -> Array:
        matching = self._match(tallies)
        if not any(one and not all(one["gtIgnore"]) for one in matching.evalImgs):
            return np.full(len(self.names), np.nan)
        with redirect_stdout(io.StringIO()):
            matching.accumulate()
        precisions = matching.eval["precision"][..., 0, 0].mean(1)  # It is -1 for a class that has no object.
        return _list_figures(precisions[:, precisions[0] >= 0].T)

    def make_scorer(self, tallies: Sequence[Any]) -> Scorer:
        """pycocotools has no weights, and would take seconds for each draw. So its matches are summed up here."""
        by_class = defaultdict(list)
        for matches in filter(None, self._match(tallies).evalImgs):
            by_class[matches["category_id"]].append(matches)
        curves = list(map(_PrecisionCurve, by_class.values()))

        def score(weights: Array) -> Array:
            precisions = [one for curve in curves if (one := curve.average(weights)) is not None]
            return _list_figures(np.array(precisions)) if precisions else np.full(len(self.names), np.nan)

        return score

    def measure_distance(self, prediction: ImageBoxes, other: ImageBoxes) -> float:
        return max(_measure_unmatched(prediction, other), _measure_unmatched(other, prediction))

    def describe(self, prediction: ImageBoxes) -> str:
        counts = Counter(self._classes.names[number] for number in prediction.confident.classes)
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "no object"

    describe_truth = describe  # type: ignore[assignment]

    def draw(self, picture: Any, scale: float, found: ImageBoxes) -> Any:
        pen, boxes = import_library("PIL.ImageDraw").Draw(picture), found.confident
        for place in reversed(range(len(boxes.classes))):  # The best is drawn last, and so on top.
            number = int(boxes.classes[place])
            if not np.isfinite(edges := np.sort(boxes.edges[place].reshape(2, 2), axis=0).flatten() * scale).all():
                continue
            text = self._classes.names[number] + ("" if boxes.scores is None else f" {boxes.scores[place]:.2f}")
            pen.rectangle(edges.tolist(), outline=choose_colour(number), width=2)
            corner = max(edges[0], 0) + 2, max(edges[1] - 12, 0)
            pen.rectangle(pen.textbbox(corner, f"{text} "), fill=choose_colour(number))
            pen.text(corner, text, fill="black")
        return picture

    def _read_list(self, found: Any) -> tuple[list[list[float]], list[int]]:
        edges = [[float(one["box"][edge]) for edge in _EDGES] for one in found]
        return edges, [self._classes.find(one["label"]) for one in found]

    def _match(self, tallies: Sequence[tuple[ImageBoxes, ImageBoxes]]) -> Any:
        """Return a COCOeval that has matched the boxes of each image, whose id is its place."""
        predictions, truths = zip(*tallies, strict=True)
        present = sorted({int(number) for truth in truths for number in truth.classes})
        with redirect_stdout(io.StringIO()):
            matching = self._cocoeval.COCOeval(self._index(truths, present), self._index(predictions, present), "bbox")
            settings = matching.params
            settings.areaRng, settings.areaRngLbl, settings.maxDets = settings.areaRng[:1], ["all"], [_MOST_BOXES]
            matching.evaluate()
        return matching

    def _index(self, images: Sequence[ImageBoxes], classes: Sequence[int]) -> Any:
        annotations: list[dict[str, Any]] = []
        for image, boxes in enumerate(images):
            for place, box in enumerate(boxes.corners_and_sizes.tolist()):
                annotations.append(
                    {
                        "id": len(annotations) + 1,  # pycocotools takes an id of 0 for no match.
                        "image_id": image,
                        "category_id": int(boxes.classes[place]),
                        "bbox": box,
                        "area": box[2] * box[3],
                        "iscrowd": int(boxes.is_crowd[place]),
                        "score": 1.0 if boxes.scores is None else float(boxes.scores[place]),
                    }
                )
        index = self._coco.COCO()
        index.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": number} for number in classes],
            "annotations": annotations,
        }
        index.createIndex()
        return index


class _PrecisionCurve:
    """The detections of one class in all images, from the best, and which are right at each threshold of overlap."""

    def __init__(self, matches: Sequence[Mapping[str, Any]]) -> None:
        self._images = np.array([one["image_id"] for one in matches])
        self._objects = np.array([np.count_nonzero(one["gtIgnore"] == 0) for one in matches])
        order = np.argsort(-np.concatenate([one["dtScores"] for one in matches]), kind="stable")
        self._image_of_each = np.repeat(self._images, [len(one["dtScores"]) for one in matches])[order]
        is_matched, is_ignored = (
            np.concatenate([one[key] for one in matches], axis=1)[:, order] > 0 for key in ("dtMatches", "dtIgnore")
        )
        # Most detections are wrong at every threshold, and only their number before each of the others matters.
        self._places = np.flatnonzero((is_matched | is_ignored).any(0))
        self._is_right, self._is_ignored = (is_matched & ~is_ignored)[:, self._places], is_ignored[:, self._places]

    def average(self, weights: Array) -> Array | None:
        """Return the average precision at each threshold, or None if the weights leave the class no object."""
        if not (objects := weights[self._images] @ self._objects):
            return None
        counts = weights[self._image_of_each]
        right = (counts[self._places] * self._is_right).cumsum(1)
        judged = counts.cumsum()[self._places] - (counts[self._places] * self._is_ignored).cumsum(1)
        # The precision at a recall is the best at that or any higher one, and 0 at one that is never reached.
        precisions = np.concatenate([right / np.maximum(judged, 1), np.zeros((len(right), 1))], axis=1)
        best = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
        places = np.array([recalls.searchsorted(_RECALLS) for recalls in right / objects])
        return np.take_along_axis(best, places, axis=1).mean(1)


def _list_figures(precisions: Array) -> Array:
    """Take the average precision of each class at each threshold."""
    by_threshold = 100 * precisions.mean(0)
    return np.array([by_threshold.mean(), *by_threshold[_THRESHOLDS_NAMED]])


def _measure_unmatched(boxes: ImageBoxes, others: ImageBoxes) -> float:
    """Return the sum of the confident boxes' scores, less what the others have in the same place and class."""
    boxes = boxes.confident
    assert boxes.scores is not None and others.scores is not None
    if not len(boxes.scores) or not len(others.scores):
        return float(boxes.scores.sum())
    overlaps = import_library("pycocotools.mask").iou(
        boxes.corners_and_sizes, others.corners_and_sizes, others.is_crowd.tolist()
    )
    # A box without area overlaps nothing, not even itself.
    overlaps = np.where((boxes.edges[:, None] == others.edges).all(-1), 1, overlaps)
    shared = overlaps * (boxes.classes[:, None] == others.classes) * np.minimum(boxes.scores[:, None], others.scores)
    return float((boxes.scores - shared.max(1)).sum())


def _as_list(values: Any) -> Any:
    return values.tolist() if isinstance(values, torch.Tensor | np.ndarray) else values
