"""The mean intersection over union of semantic segmentation, and the share of the pixels that are right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.libraries import import_library
from lowerkit.evaluation.measures.measure import Array, Scorer, TaskMeasure
from lowerkit.evaluation.pictures import choose_colour

# Data sets mark the pixels that are not to be judged with this, or with a negative number.
_VOID = 255
_CLASSES_DESCRIBED = 3


class MeanIou(TaskMeasure):
    """A prediction has the class of each pixel. So has the truth, with -1 for a pixel that is not judged.

    Intersections and unions are summed over all images. The mean is over the classes that have a union.
    """

    names = ("mIoU", "pixel accuracy")

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._dtype = np.min_scalar_type(-max(len(classes), 1))

    def read_pixels(self, pixels: torch.Tensor) -> Array:
        """Return a prediction in as few bytes as hold it."""
        return np.asarray(pixels).astype(self._dtype)

    def read_truth(self, label: Any) -> Array:
        mask = label.numpy(force=True) if isinstance(label, torch.Tensor) else np.asarray(label)
        if mask.ndim == 3 and len(mask) == 1:
            mask = mask[0]
        elif mask.ndim == 3 and mask.shape[2] <= 4 and (mask[..., :3] == mask[..., :1]).all():
            mask = mask[..., 0]  # It is grey, and was saved in colour.
        if mask.ndim != 2 or mask.dtype.kind not in "biuf" or (mask != (whole := mask.astype(np.int64))).any():
            raise LowerkitError(
                "a mask must be [height, width] with the number of each pixel's class, and neither colours nor shares "
                f"of 255. This one is {mask.dtype} of {list(mask.shape)}"
            )
        count = len(self._classes)
        if count == 2 and np.isin(whole, (0, _VOID)).all():  # A mask of two classes is often black and white.
            whole //= _VOID
        whole[(whole < 0) | ((whole == _VOID) & (count <= _VOID))] = -1
        if whole.max(initial=0) >= count:
            raise LowerkitError(
                f"the mask has the class {whole.max()}, but the program's classes count from 0 to {count - 1}, and "
                f"{_VOID} marks a pixel that is not judged"
            )
        return whole.astype(self._dtype)

    def take_as_truth(self, prediction: Array) -> Array:
        return prediction

    def tally(self, prediction: Array, truth: Array) -> Array:
        """Return for each class the pixels that are right, those that it has, and those that it was given."""
        if prediction.shape != truth.shape:
            raise LowerkitError(
                f"the mask has {list(truth.shape)} pixels as height and width, and the program's result has "
                f"{list(prediction.shape)}"
            )
        got, wanted = prediction[truth >= 0], truth[truth >= 0]
        return np.stack([np.bincount(x, minlength=len(self._classes)) for x in (got[got == wanted], wanted, got)])

    def make_scorer(self, tallies: Sequence[Any]) -> Scorer:
        table = np.array(tallies, np.float64)

        def score(weights: Array) -> Array:
            right, wanted, got = np.tensordot(weights, table, 1)
            if not (unions := wanted + got - right).any():
                return np.full(len(self.names), np.nan)
            return 100 * np.array([(right[unions > 0] / unions[unions > 0]).mean(), right.sum() / wanted.sum()])

        return score

    def measure_distance(self, prediction: Array, other: Array) -> float:
        return float((prediction != other).mean()) if prediction.shape == other.shape else 1.0

    def describe(self, prediction: Array) -> str:
        shares = np.bincount(prediction[prediction >= 0]) / prediction.size
        largest = [number for number in np.argsort(-shares)[:_CLASSES_DESCRIBED] if shares[number]]
        return ", ".join(f"{shares[number]:.0%} {self._classes.names[number]}" for number in largest)

    describe_truth = describe  # type: ignore[assignment]

    def draw(self, picture: Any, scale: float, found: Array) -> Any:  # noqa: ARG002
        pillow = import_library("PIL.Image")
        colours = np.array([*map(choose_colour, range(len(self._classes))), (0, 0, 0)], np.uint8)
        return pillow.blend(
            picture, pillow.fromarray(colours[found]).resize(picture.size, pillow.Resampling.NEAREST), 0.5
        )
