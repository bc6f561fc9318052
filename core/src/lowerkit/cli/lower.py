"""`lowerkit lower`: turns the flags into the arguments of `lowerkit.lower`."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from lowerkit.backends import backend
from lowerkit.cli import arrays, examples
from lowerkit.cli.output_guard import OutputGuard
from lowerkit.cli.sources import load_file
from lowerkit.errors import LowerkitError
from lowerkit.logs import progress, quiet
from lowerkit.lowering import lower
from lowerkit.program import Program
from lowerkit.recipes.hub import load_from_hub
from lowerkit.recipes.recipe import Recipe
from lowerkit.settings import AUTO, BEST, Quantize


def lower_source(
    guard: OutputGuard,
    *,
    source: str,
    backends: Sequence[str],
    inputs: Path | None,
    dynamic: Sequence[str],
    static: bool,
    max_length: int | None,
    quantize: str | None,
    calibration: Path | None,
    min_sqnr: float | None,
    max_kl: float | None,
    rounding: str | None,
    max_size: float | None,
    verify: bool,
    device: str | None,
) -> Program:
    if not quantize and (calibration or min_sqnr is not None):
        raise LowerkitError("--calibration and --min-sqnr need --quantize")
    if not quantize and (rounding or max_kl is not None):
        raise LowerkitError("--rounding and --max-kl need --quantize")
    settings = Quantize(quantize, min_sqnr=min_sqnr, max_kl=max_kl, rounding=rounding or BEST) if quantize else None
    if settings and settings.mode == AUTO:
        settings = replace(settings, max_bytes=max_size)
    guard.protect(inputs, calibration)
    given = arrays.read(inputs) if inputs else {}
    samples = arrays.read(calibration) if calibration else {}
    with _show_stages():
        recipe = _load_source(source, guard, max_length, static=static or bool(dynamic or inputs))
        model = recipe.model
        if isinstance(model, Mapping) and (inputs or calibration or dynamic):
            raise LowerkitError(f"{source} has several methods: give them their inputs in FILE.py:FUNCTION instead")
        if isinstance(model, nn.Module) and recipe.inputs is None and not inputs:
            raise LowerkitError(f"{source} gives no example inputs: return (model, inputs), or pass --inputs")
        example = examples.make_example(model, given, inputs) if given and inputs else recipe.inputs
        named = examples.name_inputs(model, example) if dynamic or calibration else {}
        shapes = examples.read_dynamic_shapes(named, dynamic) if dynamic else recipe.dynamic_shapes
        batches = examples.split_batches(named, samples, calibration) if calibration else None
        with guard.watch():
            plugins = [_read_backend(flag) for flag in backends or ["xnnpack"]]
            return lower(model, example, plugins, shapes, settings, batches, verify, device=device)


def _load_source(source: str, guard: OutputGuard, max_length: int | None, *, static: bool) -> Recipe:
    with guard.watch(), quiet():
        progress.debug("Loading")
        recipe = load_file(source) or load_from_hub(source, max_length, static=static)
    if recipe.folder:
        guard.protect_model_folder(recipe.folder)
    guard.protect_checkpoints()
    return recipe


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


def _read_value(text: str) -> Any:
    """Read a number or a truth value, and leave any other text as it is."""
    with suppress(ValueError):
        return json.loads(text.lower())
    return text
