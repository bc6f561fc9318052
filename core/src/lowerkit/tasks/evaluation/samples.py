"""Takes the user's DataLoader, Dataset or other iterable apart into a task's inputs and their labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.loaders import LABEL_KEYS, count_rows, iterate, makes_batches
from lowerkit.tasks.hookspecs import TaskSpec

# An item that is a mapping, or a row of a table, has its input under the first of these keys that it has.
INPUT_KEYS = {
    "image": ("image", "img", "pixel_values", "file_name", "path"),
    "audio": ("audio", "waveform", "file_name", "path"),
    "text": ("text", "sentence", "sentence1", "premise"),
}
_SECOND_TEXT_KEYS = ("text_pair", "sentence2", "hypothesis")
_TRANSCRIPT_KEYS = ("transcription", "transcript", "text", "sentence")
_MASK_KEYS = ("mask", "annotation")
# A number beside an array of audio is its sampling rate if it is at least this, and otherwise its label.
_LEAST_RATE = 2000


@dataclass(frozen=True)
class Sample:
    """An input as a pipeline takes it, and its label as the user gave it, or None. A text may come from a `file`."""

    given: Any
    label: Any = None
    file: Path | None = None


class SampleReader:
    """Knows from the task which part of an item is the input, since a pair of texts or a clip is a tuple too."""

    def __init__(self, task: TaskSpec, classes: Classes, notes: list[str]) -> None:
        self._task, self._classes, self._notes = task, classes, notes
        self._has_named_labels = False

    def read(self, data: Any, what: str) -> Iterator[Sample]:
        """Yield each sample, whose arrays are copies, since a loader may fill one buffer again and again."""
        sources = list(_list_sources(data))
        normalizing = _find_normalizing(sources) if self._task.medium == "image" else None
        if normalizing:
            self._notes.append("The data set's Normalize was undone, since the program normalizes an image itself.")
        # Nothing says what the parts of an item mean to another task, which may take an image and a question.
        is_known = self._task.measure or self._task.medium == "text"
        for item in iterate(data, what):
            for one in self._unbatch(item, is_batch=makes_batches(data)) if is_known else [item]:
                sample = self.split(one) if is_known else Sample(one)
                yield Sample(_undo(normalizing, _copy(sample.given)), _copy(sample.label))

    def read_with_classes(self, data: Any, what: str) -> Iterator[Sample]:
        """Do the same, and follow the names that a Dataset has for its classes, which it may number its own way."""
        declared = next(filter(None, map(_find_class_names, _list_sources(data))), None)
        meant = self._classes.match(declared, self._notes, trusts_numbers=True) if declared else {}
        return (replace(sample, label=_translate(sample.label, meant)) for sample in self.read(data, what))

    def split(self, item: Any) -> Sample:
        """Return the input and the label of an item that is no batch."""
        if isinstance(item, Mapping):
            return self._split_mapping(item)
        if not isinstance(item, list | tuple) or not item:
            return Sample(item)
        if self._task.medium == "text":
            return self._split_texts(item)
        if self._task.medium == "audio":
            if isinstance(item[0], Number):  # These are the samples themselves, or a rate comes before them.
                return Sample(item)
            if len(item) > 1 and count_rows(item[0]) is not None and _is_number(item[1]) and item[1] >= _LEAST_RATE:
                return Sample((item[0], int(item[1])), *item[2:3])
        return Sample(*item[:2])

    def _split_mapping(self, item: Mapping[str, Any]) -> Sample:
        medium = self._task.medium
        is_clip = medium == "audio" and "sampling_rate" in item and "audio" not in item
        if (given := item if is_clip else _take_first(item, INPUT_KEYS[medium])) is None:
            return Sample(item)
        if medium == "text" and (second := _take_first(item, _SECOND_TEXT_KEYS)) is not None:
            given = (given, second)
        if "boxes" in item:
            return Sample(given, {key: item[key] for key in ("boxes", "labels", "iscrowd") if key in item})
        own_keys = {"WER": _TRANSCRIPT_KEYS, "mIoU": _MASK_KEYS}.get(self._task.measure or "", ())
        return Sample(given, _take_first(item, (*own_keys, *LABEL_KEYS)))

    def _split_texts(self, item: Sequence[Any]) -> Sample:
        """A last text is a label if it names a class, or if that of an earlier item did."""
        *texts, last = item
        if not texts or not all(isinstance(text, str) for text in texts):
            return Sample(tuple(item) if self._task.takes_pairs else item)
        if isinstance(last, str) and self._task.measure == "top-1":
            self._has_named_labels |= self._classes.knows(last) or len(texts) == 2
        if _is_number(last) or (self._has_named_labels and isinstance(last, str)):
            return Sample(texts[0] if len(texts) == 1 else tuple(texts), last)
        return Sample(tuple(item) if self._task.takes_pairs else item)

    def _unbatch(self, item: Any, *, is_batch: bool) -> list[Any]:
        """Return the items that were collated into this one, or else the item alone."""
        if isinstance(item, Mapping):
            inputs, labels = _take_first(item, INPUT_KEYS[self._task.medium]), self._split_mapping(item).label
        elif isinstance(item, list | tuple) and item:
            if is_batch and _is_uncollated(item, self._task.medium):
                return list(item)
            inputs, labels = item[0], item[-1] if len(item) > 1 else None
        else:
            inputs, labels = item, None
        count = count_rows(inputs)
        if self._task.medium == "image":
            is_batch |= getattr(inputs, "ndim", 0) == 4 or isinstance(inputs, list | tuple)
        else:
            is_batch |= count == count_rows(labels) and not (count and _is_number(inputs[0]))
        if not is_batch or count is None:
            return [item]
        if isinstance(item, list | tuple):
            return list(zip(*(_list_rows(column, count) for column in item), strict=True))
        return _list_rows(item, count)


def _is_uncollated(batch: Sequence[Any], medium: str) -> bool:
    """Return whether a loader's batch is a plain list of its items, and not a column for each part of them."""
    first = batch[0]
    if isinstance(first, list | tuple):  # A column is of one type, and an input and its label seldom are.
        return len(set(map(type, first))) > 1
    if isinstance(first, torch.Tensor | np.ndarray):
        return first.ndim == {"image": 3, "audio": 1}.get(medium)
    return True


def _list_rows(column: Any, count: int) -> list[Any]:
    """Undo what PyTorch's `default_collate` does. What has no row for each sample belongs to them all."""
    if isinstance(column, Mapping):
        parts = {key: _list_rows(values, count) for key, values in column.items()}
        return [{key: values[row] for key, values in parts.items()} for row in range(count)]
    return list(column) if count_rows(column) == count else [column] * count


def _list_sources(data: Any) -> Iterator[Any]:
    """Yield the data and what it wraps, as a DataLoader wraps a Subset, and that a Dataset."""
    seen = set()
    while data is not None and id(data) not in seen:
        seen.add(id(data))
        yield data
        data = getattr(data, "dataset", None)


def _find_class_names(source: Any) -> dict[int, str]:
    """Return the names by their numbers, where torchvision's data sets and those of Hugging Face have them."""
    if isinstance(categories := getattr(getattr(source, "coco", None), "cats", None), Mapping):
        return {number: str(category["name"]) for number, category in categories.items()}
    features = getattr(source, "features", None)
    names = getattr(_take_first(features, LABEL_KEYS), "names", None) if isinstance(features, Mapping) else None
    if names is None and getattr(source, "target_transform", None) is None:  # That may give other numbers.
        names = getattr(source, "classes", None)
    is_list_of_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return dict(enumerate(names)) if names and is_list_of_names else {}


def _translate(label: Any, meant: Mapping[int, str | int]) -> Any:
    """Return a label with the data set's numbers replaced by what they mean. COCO's annotations become boxes."""

    def translate(number: Any) -> Any:
        return meant.get(int(number), number) if _is_number(number) else number

    if isinstance(label, list | tuple) and label and all(isinstance(one, Mapping) and "bbox" in one for one in label):
        label = read_coco_annotations(label)
    if isinstance(label, Mapping) and count_rows(label.get("labels")) is not None:
        return {**label, "labels": list(map(translate, label["labels"]))}
    return translate(label)


def read_coco_annotations(annotations: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the annotations of an image in torchvision's form. COCO has a corner and a size for a box."""
    boxes = np.array([one["bbox"] for one in annotations], np.float64).reshape(len(annotations), 4)
    return {
        "boxes": np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1),
        "labels": [one.get("category_id") for one in annotations],
        "iscrowd": [bool(one.get("iscrowd")) for one in annotations],
    }


def _find_normalizing(sources: Sequence[Any]) -> Any:
    """Return the Normalize of torchvision among the data set's transforms, if it has one."""
    steps = [getattr(source, name, None) for source in sources for name in ("transform", "transforms")]
    for step in steps:  # Those of a Compose are added as the loop goes.
        if type(step).__name__ in ("Normalize", "ImageClassification") and hasattr(step, "std"):
            return step
        if isinstance(inner := getattr(step, "transforms", None), list | tuple):
            steps += inner
    return None


def _undo(normalizing: Any, image: Any) -> Any:
    if normalizing is None or not (isinstance(image, torch.Tensor) and image.is_floating_point() and image.ndim == 3):
        return image
    mean, deviation = (torch.as_tensor(one).view(-1, 1, 1) for one in (normalizing.mean, normalizing.std))
    return image * deviation + mean


def _take_first(item: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((item[key] for key in keys if key in item), None)


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is tuple:
        return tuple(map(_copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value
