"""What the user says of a model in a call to `as_task`, and the checks of that."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import nn

from lowerkit.errors import LowerkitError, one_of
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.options import read_amount, read_count

CLASSIFICATION, DETECTION, SEGMENTATION = "image-classification", "object-detection", "image-segmentation"
AUDIO_CLASSIFICATION = "audio-classification"
TASKS = (AUDIO_CLASSIFICATION, CLASSIFICATION, SEGMENTATION, DETECTION)
# This takes a setting's name and what the user gave for it, and returns that in the form in which it is used.
Reader: TypeAlias = Callable[[str, Any], Any]


@dataclass(frozen=True)
class ModelDescription:
    """The arguments of `as_task`. The task is None for "auto"."""

    task: str | None
    labels: Any
    preprocess: Any
    postprocess: Any
    limits: Limits

    def require_task(self, task: str, model: str) -> None:
        if self.task not in (None, task):
            raise LowerkitError(f"{model} is a model for {task}, and cannot do {self.task}")

    def read_labels(self, count: int | None, known: Any = None) -> list[str]:
        """Return the user's labels, or else those that the model's library knows. Any `count` is their number."""
        if self.labels is None and (known is None or count not in (None, len(known))):
            scores = "" if count is None else f" gives {count} scores, and"
            raise LowerkitError(
                f"the model{scores} does not name its labels. Give their names in order, as labels=[...]"
            )
        labels = known if self.labels is None else self.labels
        if isinstance(labels, Mapping) and set(labels) == set(range(len(labels))):
            labels = [labels[number] for number in range(len(labels))]
        is_list = isinstance(labels, Collection) and not isinstance(labels, str | Mapping | set | frozenset)
        if not is_list or not len(labels) or not all(isinstance(label, str) for label in labels):
            raise LowerkitError("labels must be a list of names, or a mapping to names from the numbers 0, 1 and so on")
        if count not in (None, len(labels)):
            raise LowerkitError(f"labels has {len(labels)} names, and the model gives scores for {count}")
        return [str(label) for label in labels]


def make_ready(model: nn.Module) -> Any:
    """Return the model if it is in eval mode, in float32 and on the CPU, and otherwise a copy that is."""
    floats = [one for one in (*model.parameters(), *model.buffers()) if one.is_floating_point()]
    if all(one.dtype == torch.float32 and one.is_cpu for one in floats) and not any(
        x.training for x in model.modules()
    ):
        return model
    return copy.deepcopy(model).to("cpu", torch.float32).eval()


def find_library(thing: Any) -> str:
    """Return the package in which an object's class is defined."""
    return type(thing).__module__.partition(".")[0]


def has_base(thing: Any, library: str, *names: str) -> bool:
    """Do `isinstance` without importing the library."""
    return any(kind.__name__ in names and kind.__module__.startswith(f"{library}.") for kind in type(thing).__mro__)


def read_settings(given: Any, argument: str, readers: Mapping[str, Reader], owner: str) -> dict[str, Any]:
    """Return the settings of `preprocess` or `postprocess`, each of which must be one that `owner` has."""
    known = f"Its settings: {', '.join(readers) or 'none'}"
    if given is not None and not isinstance(given, Mapping):
        raise LowerkitError(f"for {owner}, {argument} must be a dict, not {type(given).__name__}. {known}")
    for name in given or {}:
        if name not in readers:
            raise LowerkitError(f"{argument} has no setting {name!r} for {owner}. {known}")
    return {name: readers[name](name, value) for name, value in (given or {}).items()}


def choice_of(*words: str) -> Reader:
    return lambda name, given: one_of(name, given, words)


def optional(reader: Reader) -> Reader:
    return lambda name, given: None if given is None else reader(name, given)


def read_switch(name: str, given: Any) -> bool:
    if not isinstance(given, bool):
        raise LowerkitError(f"{name} must be True or False, not {given!r}")
    return given


def read_size(name: str, given: Any) -> tuple[int, int]:
    sides = given if isinstance(given, list | tuple) else (given, given)
    if len(sides) != 2:
        raise LowerkitError(f"{name} must be one number for a square, or a height and a width, not {given!r}")
    return read_count(name, sides[0]), read_count(name, sides[1])


def read_levels(name: str, given: Any) -> tuple[float, ...]:
    """Return one number for all channels, or one for each."""
    levels = given.tolist() if hasattr(given, "tolist") else given
    levels = levels if isinstance(levels, list | tuple) else [levels]
    if len(levels) not in (1, 3) or not all(isinstance(level, Real) and math.isfinite(level) for level in levels):
        raise LowerkitError(f"{name} must be a number, or one for each channel, not {given!r}")
    return tuple(map(float, levels))


read_share = partial(read_amount, most=1)
# Every detector has these settings. `DetectionRules` describes them.
SELECTION: Mapping[str, Reader] = {
    "threshold": read_share,
    "iou": optional(read_share),
    "agnostic": read_switch,
    "max_detections": read_count,
}
