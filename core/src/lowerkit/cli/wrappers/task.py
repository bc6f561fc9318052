"""Reads how to call the method `run` of a task's file, for a wrapper that takes a text, a picture or a recording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit.runtime.reading import Contents
from lowerkit.tasks.media.camera import Camera, read_camera
from lowerkit.tasks.stored import StoredTask

# By its result and then its input, this names the function that calls `run`. The templates know no other pair.
_VERBS = {
    "embedding": dict.fromkeys(("text", "image", "frame", "audio"), "embed"),
    "scores": dict.fromkeys(("text", "image", "frame", "audio"), "classify"),
    "entities": {"text": "tag"},
    "objects": dict.fromkeys(("image", "frame"), "detect"),
    "pixels": dict.fromkeys(("image", "frame"), "segment"),
    "depths": dict.fromkeys(("image", "frame"), "estimate"),
    "answer": {"text": "answer"},
    "text": {"text": "generate", "image": "describe", "audio": "transcribe"},
    "audio": {"text": "speak"},
}
_WITH_LABELS = ("scores", "entities", "objects", "pixels")
_TYPES: Mapping[str, type] = {"float": float, "int": int, "text": str, "bool": bool}
_CONTINUES, _TIMESTAMPS = "continues", "return_timestamps"
# The method takes these as 0 or 1. A wrapper takes a boolean, so it has its own words for them.
_SWITCHES = {
    "reset": "Whether this message starts a new conversation.",
    "multi_label": "Whether each label is judged by itself, so that several can be true.",
    _TIMESTAMPS: "Whether each piece is a whole phrase, whose seconds are then in `times`.",
    _CONTINUES: "Whether more of this recording follows in a later call, as from a microphone.",
}


@dataclass(frozen=True)
class WrappedOption:
    """A further input of `run`.

    Attributes:
        type: "float", "int", "text" or "bool".
        most: The most bytes of a text.
        continues: It says that more of a recording follows.
    """

    name: str
    type: str
    default: float | int | str | bool
    meaning: str
    most: int
    continues: bool


@dataclass(frozen=True)
class CameraFrame:
    """A camera's frame. Its rule and its shape are code that each of the languages reads alike.

    Attributes:
        layout: This tells what its bytes are.
        rule: A condition on `width` and `height`.
        demand: The same in words.
        shape: The sizes of its tensor.
    """

    layout: str
    rule: str
    demand: str
    shape: Sequence[str]


@dataclass(frozen=True)
class Task:
    """What `run` takes and returns. docs/tasks-in-an-app.md has the kinds of input and of result.

    Attributes:
        most: The most bytes of a text, pixels of an image's side, or samples in one call.
        result: That of `run`, or "candidates" for the scores of labels that the call gives.
        most_side: The most pixels along a side of an image, if it takes any.
        adds_images: Before the `options`, `run` takes an image for the next message, and whether that is all.
        has_times: `run` also returns the seconds of each piece.
    """

    title: str
    verb: str
    input: str
    result: str
    most: int
    sampling_rate: int | None
    options: Sequence[WrappedOption]
    frame: CameraFrame | None
    most_side: int | None
    adds_images: bool
    has_times: bool

    @property
    def has_labels(self) -> bool:
        return self.result in _WITH_LABELS


def read_run(stored: StoredTask, contents: Contents) -> Task | None:
    """Return None unless the file has a `run` of a kind that the templates know. Another package may add kinds."""
    run = stored.settings.get("run")
    if not run or not (verb := _VERBS.get(run["result"], {}).get(run["input"])):
        return None
    signature = contents.signatures["run"]
    sizes = [slot.shape[0] for slot in signature.inputs]
    most, *bounds = (int(signature.bounds[size][1] if isinstance(size, str) else size) for size in sizes)
    result, names, given = run["result"], [option["name"] for option in run["options"]], run["input"]
    adds_images = names[:2] == ["image", _CONTINUES]
    own = list(zip(run["options"], bounds, strict=True))[2 * adds_images :]
    options = [_read_option(option, bound) for option, bound in own]
    if result == "scores" and given == "text" and "candidate_labels" in names:
        result, verb = "candidates", "score"
    if result in _WITH_LABELS and "labels" not in contents.signatures:
        return None
    if (verb == "transcribe") != any(option.continues for option in options):
        return None
    rate = int(stored.settings["sampling_rate"]) if "audio" in (given, result) else None
    camera = read_camera(stored.settings) if given == "frame" else None
    frame = _describe_frame(camera, int(stored.settings["max_side"])) if camera else None
    side = bounds[0] if adds_images else most if given == "image" else None
    title = f"{stored.name} by {stored.model}"
    return Task(title, verb, given, result, most, rate, options, frame, side, adds_images, _TIMESTAMPS in names)


def _describe_frame(camera: Camera, most: int) -> CameraFrame:
    if camera.width:
        rule = f"width == {camera.width} && height == {camera.height}"
        demand = f"the frame must be {camera.width} by {camera.height}"
    else:
        rule = f"width >= 1 && height >= 1 && {most} >= width && {most} >= height"
        rule += " && width % 2 == 0 && height % 2 == 0" if camera.is_yuv else ""
        demand = f"a side of the frame must be {'even and from 2' if camera.is_yuv else 'from 1'} to {most}"
    shape = ["height / 2 * 3", "width"] if camera.is_yuv else ["height", "width", str(len(camera.format))]
    layout = f"{camera.format.upper()} as the camera gives it, before it is turned, with no padding after its rows."
    return CameraFrame(layout, rule, demand, shape)


def _read_option(stored: Mapping[str, Any], most: int) -> WrappedOption:
    name, kind, meaning = str(stored["name"]), stored["type"], stored["meaning"]
    if kind == "int" and name in _SWITCHES:
        kind, meaning = "bool", _SWITCHES[name]
    return WrappedOption(
        name, kind, _TYPES[kind](stored["default"]), meaning, most, kind == "bool" and name == _CONTINUES
    )
