"""`lowerkit evaluate`: loads the program and the float model that the flags name, and evaluates them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowerkit.cli.running_a_task import read_options
from lowerkit.cli.sources import load_for_task
from lowerkit.errors import LowerkitError
from lowerkit.evaluation.result import Evaluation
from lowerkit.logs import quiet
from lowerkit.runtime.runner import load
from lowerkit.tasks.as_task import as_task
from lowerkit.tasks.evaluate import evaluate
from lowerkit.tasks.pretrained import pretrained
from lowerkit.tasks.recipe import Recipe
from lowerkit.tasks.registry import find_task
from lowerkit.tasks.stored import StoredTask, require_task

# These are arguments of `evaluate` itself, which have flags of their own.
_NO_OPTIONS = ("program", "data", "reference", "pictures")


def evaluate_file(
    program: Path,
    data: Path,
    reference: str | None,
    allow_pickle: bool,
    pictures: int,
    option: Sequence[str],
    threads: int | None,
    weights: Path | None,
) -> Evaluation:
    """`cli/main.py` describes each argument as a flag."""
    options = read_options({"option": option})
    if taken := [name for name in _NO_OPTIONS if name in options]:
        raise LowerkitError(f"--option is for the task's pipeline, which has no option {taken[0]}")
    runner = load(program, threads, weights=weights)
    stored = require_task(runner.contents.data, runner.contents.name)
    with quiet():
        in_float = _load_reference(reference, stored, allows_pickle=allow_pickle) if reference else None
    return evaluate(runner, data, reference=in_float, pictures=pictures, **options)


def _load_reference(source: str, stored: StoredTask, *, allows_pickle: bool) -> Any:
    """Return the float model with the program's limits, so that it cuts and scales its inputs alike."""
    if source.lower().endswith(".pte"):
        return load(source)
    model, settings = load_for_task(source, allows_pickle=allows_pickle), stored.settings
    if model is not None:
        return model if isinstance(model, Recipe) else as_task(model, stored.name, max_side=settings.get("max_side"))
    is_text = find_task(stored.name).medium == "text"
    length = settings.get("max_length", settings.get("cache_length")) if is_text else None
    return pretrained(source, stored.name, max_length=length, max_side=settings.get("max_side"))
