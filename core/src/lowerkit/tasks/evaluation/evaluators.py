"""For each measure that a task can name: how its data is found on disk, and how its pipeline makes a prediction."""

import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowerkit import files
from lowerkit.errors import LowerkitError
from lowerkit.evaluation.job import Case, EvaluationJob, Predict, errors_about
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.loaders import is_data
from lowerkit.evaluation.measures.accuracy import TOP, TopAccuracy
from lowerkit.evaluation.measures.average_precision import LEAST_SCORE, MeanAveragePrecision
from lowerkit.evaluation.measures.measure import Array, TaskMeasure
from lowerkit.evaluation.measures.perplexity import Perplexity
from lowerkit.evaluation.measures.pixel_overlap import MeanIou
from lowerkit.evaluation.measures.word_errors import WordErrorRate
from lowerkit.tasks.evaluation import coco, folders, yolo
from lowerkit.tasks.evaluation.samples import Sample, SampleReader
from lowerkit.tasks.generation.drafts import DRAFT_MARK
from lowerkit.tasks.handler import Methods, make_handler
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.media.text import MOST_CHARACTERS, Tokenizer, read_text
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.registry import find_task, list_tasks
from lowerkit.tasks.stored import LABELS, StoredTask

_NOUNS = {"text": "text", "image": "image", "audio": "clip"}
# The number of characters of a file's name, and of a text, that the report shows.
_LONGEST_NAME, _LONGEST_QUOTE = 48, 300


class TaskEvaluator(ABC):
    """Evaluates the programs of one task.

    Attributes:
        notes: These sentences say how the data was understood.
    """

    measure: TaskMeasure

    def __init__(self, stored: StoredTask, options: Mapping[str, Any]) -> None:
        """`options` are for each call of the pipeline."""
        self._stored, self._task, self._options = stored, find_task(stored.name), options
        self._classes = read_classes(stored)
        self.notes: list[str] = []
        self._reader = SampleReader(self._task, self._classes, self.notes)

    def make_job(self, data: Any, what: str) -> EvaluationJob:
        """`what` names the data in a message, as "validation"."""
        cases, noun = self._list_cases(self.read_samples(data, what)), _NOUNS[self._task.medium]
        return EvaluationJob(
            self.measure, cases, partial(self.make_predictor, self._stored), noun, self._show, self.notes
        )

    def read_samples(self, data: Any, what: str) -> Iterator[Sample]:
        if not isinstance(data, str | os.PathLike):
            if not is_data(data):
                raise LowerkitError(
                    f"the {what} data must be a path, or a DataLoader, a Dataset or another iterable of (input, "
                    f"label), not {type(data).__name__}"
                )
            return self._reader.read_with_classes(data, f"the {what} data")
        path = Path(os.path.normpath(files.make_absolute(data)))
        if not path.exists():
            raise LowerkitError(f"there is no file or folder {path}")
        if table := folders.find_table(path):
            return folders.read_table(table, self._reader, self._task.medium)
        return self._read_path(path)

    def make_predictor(self, stored: StoredTask, methods: Methods) -> Predict:
        """`stored` is that of the program or of its reference, which have the same labels."""
        handler = make_handler(stored, methods)
        return lambda given: [self._predict(handler, given)]

    @abstractmethod
    def _read_path(self, path: Path) -> Iterator[Sample]: ...

    @abstractmethod
    def _predict(self, handler: Any, given: Any) -> Any: ...

    def _list_cases(self, samples: Iterator[Sample]) -> Iterator[Case]:
        for place, sample in enumerate(samples):
            is_file = self._task.medium != "text" and isinstance(sample.given, str | os.PathLike)
            file = Path(sample.given) if is_file else sample.file
            with errors_about(name := str(file or f"{_NOUNS[self._task.medium]} {place}")):
                truths = None if sample.label is None else [self.measure.read_truth(sample.label)]
            yield Case(sample.given, name, truths, file=file.name[:_LONGEST_NAME] if file else "")

    def _show(self, case: Case, _row: int) -> Any:
        if self._task.medium == "image":
            return read_image(case.given)
        texts = case.given if isinstance(case.given, tuple) else [case.given]
        return _shorten(" / ".join(map(str, texts))) if self._task.medium == "text" else ""

    def _require_folder(self, path: Path, forms: str) -> Path:
        if not path.is_dir():
            raise LowerkitError(f"the data for {self._task.name} must be {forms}, which {path} is not")
        return path

    def _refuse_options(self) -> None:
        if self._options:
            raise LowerkitError(f"{self.measure.names[0]} takes no option {next(iter(self._options))}")


class _Labelling(TaskEvaluator):
    """Two classes may have one label, as ImageNet's "crane", so the pipeline is given their numbers as labels."""

    def make_predictor(self, stored: StoredTask, methods: Methods) -> Predict:
        numbers = "".join(f"{number}\n" for number in range(len(self._classes)))
        return super().make_predictor(replace(stored, files={**stored.files, LABELS: numbers.encode()}), methods)

    def _read_number(self, label: str) -> int:
        """The pipeline of another package may have labels of its own."""
        return self._classes.find(int(label) if label.isdecimal() else label)


class _Classification(_Labelling):
    def __init__(self, stored: StoredTask, options: Mapping[str, Any]) -> None:
        super().__init__(stored, options)
        if stored.settings.get("scores") == "none":
            raise LowerkitError(f"{stored.model} gives amounts and not the scores of classes, so it has no accuracy")
        if "top_k" in options:
            raise LowerkitError("top-1 takes no option top_k")
        self.measure = TopAccuracy(self._classes)

    def _read_path(self, path: Path) -> Iterator[Sample]:
        folder = self._require_folder(path, "a folder with a folder for each class, or a .csv, .tsv or .jsonl")
        return folders.read_class_folders(folder, self._task.medium, self._classes, self.notes)

    def _predict(self, handler: Any, given: Any) -> dict[int, float]:
        found = _call_once(handler, given, top_k=TOP, **self._options)
        if np.isnan([one["score"] for one in found]).any():
            return {}
        return {self._read_number(one["label"]): one["score"] for one in found}


class _Detection(_Labelling):
    measure: MeanAveragePrecision

    def __init__(self, stored: StoredTask, options: Mapping[str, Any]) -> None:
        super().__init__(stored, options)
        self.measure = MeanAveragePrecision(self._classes)

    def _read_path(self, path: Path) -> Iterator[Sample]:
        classes, notes = self._classes, self.notes
        if path.is_file() and path.suffix.lower() == ".json":
            return coco.read_coco(path, classes, notes)
        if path.is_file() and path.suffix.lower() in yolo.YAML_SUFFIXES:
            return yolo.read_described(path, classes, notes)
        folder = self._require_folder(path, "COCO's .json, YOLO's .yaml, or a folder of images with either")
        if description := yolo.find_description(folder):
            return yolo.read_described(description, classes, notes)
        if len(found := coco.find_coco_files(folder)) > 1:
            names = ", ".join(str(one.relative_to(folder)) for one in found)
            raise LowerkitError(f"{folder} has several files of annotations: {names}. Give one of them")
        return coco.read_coco(found[0], classes, notes, folder) if found else yolo.read_images(folder, classes, notes)

    def _predict(self, handler: Any, given: Any) -> Any:
        found = _call_once(handler, given, **{"threshold": LEAST_SCORE, **self._options})
        return self.measure.read_findings([one | {"label": self._read_number(one["label"])} for one in found])


class _Segmentation(TaskEvaluator):
    measure: MeanIou

    def __init__(self, stored: StoredTask, options: Mapping[str, Any]) -> None:
        super().__init__(stored, options)
        self.measure = MeanIou(self._classes)
        self._refuse_options()

    def _read_path(self, path: Path) -> Iterator[Sample]:
        return folders.read_masks(self._require_folder(path, "a folder with 'images' and 'masks'"), self.notes)

    def _predict(self, handler: Any, given: Any) -> Array:
        return self.measure.read_pixels(handler.label_pixels(read_image(given)))


class _Transcription(TaskEvaluator):
    def __init__(self, stored: StoredTask, options: Mapping[str, Any]) -> None:
        super().__init__(stored, options)
        self.measure = WordErrorRate()

    def _read_path(self, path: Path) -> Iterator[Sample]:
        forms = "a folder with a .txt for each recording, or a .csv, .tsv or .jsonl"
        return folders.read_transcripts(self._require_folder(path, forms))

    def _predict(self, handler: Any, given: Any) -> str:
        return str(_call_once(handler, given, **self._options))


class _LanguageModelling(TaskEvaluator):
    """A text is cut into samples that fit the cache. Each starts with what the tokenizer puts before a text."""

    def __init__(self, stored: StoredTask, options: Mapping[str, Any]) -> None:
        super().__init__(stored, options)
        self.measure, self._tokenizer = Perplexity(), Tokenizer(stored)
        self._refuse_options()

    def _read_path(self, path: Path) -> Iterator[Sample]:
        return folders.read_documents(path)

    def _list_cases(self, samples: Iterator[Sample]) -> Iterator[Case]:
        probe = self._tokenizer.encode("a")
        opening = probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []
        room = self._stored.settings["cache_length"] - len(opening)
        for case in super()._list_cases(samples):
            with errors_about(case.name):
                ids = self._tokenize(case.given)
            pieces = (opening + ids[start : start + room] for start in range(0, len(ids), room))
            yield from (replace(case, given=piece, truths=None) for piece in pieces if len(piece) > 1)

    def _tokenize(self, given: Any) -> list[int]:
        """A corpus may be longer than a tokenizer can take at once."""
        text = given if isinstance(given, str) else read_text(given)
        parts = (read_text(text[start : start + MOST_CHARACTERS]) for start in range(0, len(text), MOST_CHARACTERS))
        return [one for part in parts for one in self._tokenizer.encode(part, adds_special_tokens=False).ids]

    def _predict(self, handler: Any, given: Sequence[int]) -> Array:
        """A call gives the logits after its last token. If the program scores drafts, it gives those of several."""
        settings, ids = handler.stored.settings, torch.tensor(given)
        method, step = handler.methods[settings["decoder"]], 1 + settings.get("max_draft_tokens", 0)
        losses = []
        for positions in torch.arange(len(ids) - 1).split(step):
            marked = ids[positions] + DRAFT_MARK * (positions > positions[0])
            logits = method(marked[None], positions).float()
            losses.append(torch.nn.functional.cross_entropy(logits, ids[positions + 1], reduction="none"))
        return torch.cat(losses).double().numpy()

    def _show(self, case: Case, _row: int) -> str:
        return _shorten(self._tokenizer.decode(case.given))


_EVALUATORS: Mapping[str, type[TaskEvaluator]] = {
    "top-1": _Classification,
    "mAP": _Detection,
    "mIoU": _Segmentation,
    "WER": _Transcription,
    "perplexity": _LanguageModelling,
}


def make_evaluator(stored: StoredTask, options: Mapping[str, Any] = {}) -> TaskEvaluator:
    if (measure := find_task(stored.name).measure) is None:
        others = ", ".join(sorted(name for name, task in list_tasks().items() if task.measure))
        raise LowerkitError(f"the task {stored.name} has no measure to evaluate. Those that have one: {others}")
    return _EVALUATORS[measure](stored, options)


def read_classes(stored: StoredTask) -> Classes:
    return Classes(stored.read_labels() if LABELS in stored.files else [])


def _call_once(handler: Any, given: Any, **options: Any) -> Any:
    if handler.split_batch(given) is not None:
        raise LowerkitError(f"{handler.stored.name} takes one input for each label, and this is a batch of them")
    return Pipeline(handler)(given, **options)


def _shorten(text: str) -> str:
    return textwrap.shorten(text[: 4 * _LONGEST_QUOTE], _LONGEST_QUOTE, placeholder=" ...")
