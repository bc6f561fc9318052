"""`lowerkit lower`: turns the flags into the arguments of `lowerkit.lower`."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from lowerkit.backends.backend import backend
from lowerkit.cli import arrays, examples
from lowerkit.cli.sources import Source, load_file, load_for_task
from lowerkit.cli.task_calibration import read_calibration
from lowerkit.errors import LowerkitError, one_of
from lowerkit.logs import progress, quiet
from lowerkit.lowering import lower
from lowerkit.program import Program
from lowerkit.protocols import Lowerable
from lowerkit.settings import AUTO, BEST, Quantize
from lowerkit.targets.releases import read_runtime
from lowerkit.tasks.as_task import as_task
from lowerkit.tasks.huggingface.bare_model import load_bare_model
from lowerkit.tasks.media.camera import Camera
from lowerkit.tasks.pretrained import pretrained
from lowerkit.tasks.recipe import Checkpoint, Limits, Recipe
from lowerkit.tasks.registry import find_task


@dataclass(frozen=True)
class Flags:
    """The flags that say what is lowered and how. `cli/main.py` describes each."""

    source: str
    task: str | None
    backends: Sequence[str]
    inputs: Path | None
    dynamic: Sequence[str]
    allow_pickle: bool
    static: bool
    max_length: int | None
    max_side: int | None
    max_seconds: float | None
    camera: str | None
    quantize: str | None
    method_backends: Sequence[str]
    method_modes: Sequence[str]
    calibration: Path | None
    min_sqnr: float | None
    max_kl: float | None
    validation: Path | None
    max_drop: float | None
    pictures: int
    rounding: str | None
    max_size: float | None
    verify: bool
    device: str | None
    runtime: str | None


def lower_source(flags: Flags) -> Program:
    read_runtime(flags.runtime)  # A wrong release is refused before a large model is loaded.
    settings = _read_quantize(flags)
    with _show_stages():
        loaded, batches = _load_bare_model(flags) if flags.task is None else _load_task(flags, flags.task)
        plugins = [_read_backend(flag) for flag in flags.backends or ["xnnpack"]]
        arguments = loaded.model, loaded.inputs, plugins, loaded.dynamic_shapes, settings, batches, flags.verify
        return lower(*arguments, device=flags.device, runtime=flags.runtime)


def _read_quantize(flags: Flags) -> Quantize | None:
    if not flags.quantize:
        if (flags.calibration and not flags.method_modes) or flags.min_sqnr is not None:
            raise LowerkitError("--calibration and --min-sqnr need --quantize")
        if flags.rounding or flags.max_kl is not None:
            raise LowerkitError("--rounding and --max-kl need --quantize")
        if flags.validation or flags.max_drop is not None or flags.pictures:
            raise LowerkitError("--validation, --max-drop and --pictures need --quantize")
        return None
    settings = Quantize(flags.quantize, min_sqnr=flags.min_sqnr, max_kl=flags.max_kl, rounding=flags.rounding or BEST)
    settings = replace(settings, validation=flags.validation, max_drop=flags.max_drop, pictures=flags.pictures)
    return replace(settings, max_bytes=flags.max_size) if settings.mode == AUTO else settings


def _load_bare_model(flags: Flags) -> tuple[Source, Any]:
    """Return the model with the inputs and shapes that the flags give it, and its calibration data."""
    source, inputs, dynamic, calibration = flags.source, flags.inputs, flags.dynamic, flags.calibration
    if (flags.max_side, flags.max_seconds) != (None, None):
        raise LowerkitError("--max-side and --max-seconds need --task")
    if flags.camera:
        raise LowerkitError("--camera needs --task")
    if flags.method_backends or flags.method_modes:
        raise LowerkitError("--method-backend and --method-quantize need --task")
    given = arrays.read(inputs) if inputs else {}
    samples = arrays.read(calibration) if calibration else {}
    with _loading():
        loaded = load_file(source, allows_pickle=flags.allow_pickle)
        is_static = flags.static or bool(dynamic or inputs)
        loaded = loaded or Source(*load_bare_model(Checkpoint(source), flags.max_length, static=is_static))
    model = loaded.model
    if isinstance(model, Lowerable) and (inputs or calibration or dynamic):
        raise LowerkitError(f"{source} gives a task, which has its own inputs. To calibrate it, add --task auto")
    if isinstance(model, Mapping) and (inputs or calibration or dynamic):
        raise LowerkitError(f"{source} has several methods: give them their inputs in FILE.py:FUNCTION instead")
    if isinstance(model, nn.Module) and loaded.inputs is None and not inputs:
        raise LowerkitError(f"{source} gives no example inputs: return (model, inputs), or pass --inputs")
    example = examples.make_example(model, given, inputs) if given and inputs else loaded.inputs
    named = examples.name_inputs(model, example) if dynamic or calibration else {}
    shapes = examples.read_dynamic_shapes(named, dynamic) if dynamic else loaded.dynamic_shapes
    return Source(model, example, shapes), examples.split_batches(named, samples, calibration) if calibration else None


def _load_task(flags: Flags, name: str) -> tuple[Source, Any]:
    if flags.inputs or flags.dynamic or flags.static:
        raise LowerkitError("a task has its own inputs and shapes, so it takes no --inputs, --dynamic or --static")
    with _loading():
        recipe = _make_recipe(load_for_task(flags.source, allows_pickle=flags.allow_pickle), flags, name)
    for method, texts in _group_by_method(flags.method_backends, "--method-backend").items():
        recipe = recipe.with_method(method, backends=list(map(_read_backend, texts)))
    for method, texts in _group_by_method(flags.method_modes, "--method-quantize").items():
        recipe = recipe.with_method(method, quantize=texts[-1].lower() != "float" and texts[-1])
    path = flags.calibration
    return Source(recipe), read_calibration(path, find_task(recipe.stored.name)) if path else None


def _group_by_method(given: Sequence[str], flag: str) -> dict[str, list[str]]:
    """Read each METHOD=VALUE."""
    groups: dict[str, list[str]] = {}
    for setting in given:
        method, _, value = map(str.strip, setting.partition("="))
        if not (method and value):
            raise LowerkitError(f"{flag} takes a method's name, an equals sign and a value, not {setting!r}")
        groups.setdefault(method, []).append(value)
    return groups


def _make_recipe(model: Any, flags: Flags, name: str) -> Recipe:
    """`model` is what a file gives, or None for a Hugging Face checkpoint."""
    limits = Limits(flags.max_length, flags.max_side, flags.max_seconds, _read_camera(flags.camera))
    if model is None:
        return pretrained(flags.source, name, **vars(limits))
    if not isinstance(model, Recipe):
        limits.refuse_others(("max_side", "max_seconds", "camera"), "images or audio")
        return as_task(model, name, max_side=flags.max_side, max_seconds=flags.max_seconds, camera=limits.camera)
    if any(vars(limits).values()):
        raise LowerkitError(f"{flags.source} gives a finished task, so set its limits there, and not with a flag")
    one_of(f"task in {flags.source} named", name, ["auto", model.stored.name])
    return model


@contextmanager
def _loading() -> Iterator[None]:
    with quiet():
        progress.debug("Loading")
        yield


@contextmanager
def _show_stages() -> Iterator[None]:
    """Show each stage of the lowering on one line. tqdm shows nothing unless it has a terminal."""
    with tqdm(bar_format="{desc} ({elapsed} so far)", leave=False, disable=None, file=sys.__stderr__) as line:

        def show(record: logging.LogRecord) -> bool:
            line.set_description_str(record.getMessage())
            return False  # No log handler is to get the record as well.

        progress.setLevel(logging.DEBUG)
        progress.addFilter(show)
        try:
            yield
        finally:
            progress.removeFilter(show)
            progress.setLevel(logging.NOTSET)


def _read_backend(flag: str) -> Any:
    """Read NAME[:KEY=VALUE,...]. A key alone means True, and `skip` may come several times."""
    name, _, settings = flag.partition(":")
    options: dict[str, Any] = {"skip": []}
    for setting in filter(None, settings.split(",")):
        key, equals_sign, text = map(str.strip, setting.partition("="))
        if key == "skip":
            options["skip"].append(text)
        else:
            options[key] = _read_value(text) if equals_sign else True
    return backend(name, **options)


def _read_camera(flag: str | None) -> Camera | None:
    """Read FORMAT[:KEY=VALUE,...]."""
    if flag is None:
        return None
    name, _, text = flag.partition(":")
    keys = [one.name for one in fields(Camera) if one.kw_only]
    settings = [setting.partition("=") for setting in filter(None, text.split(","))]
    return Camera(name, **{one_of("camera setting", key, keys): _read_value(value) for key, _, value in settings})


def _read_value(text: str) -> Any:
    """Read a number or a truth value, and leave any other text as it is."""
    with suppress(ValueError):
        return json.loads(text.lower())
    return text
