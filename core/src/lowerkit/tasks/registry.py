"""Finds the installed tasks, and imports their code."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from lowerkit.errors import LowerkitError, summary
from lowerkit.runtime import extensions
from lowerkit.tasks import built_in
from lowerkit.tasks.hookspecs import TaskSpec, lowerkit_tasks


class BrokenTask(LowerkitError):
    """A task is installed, but its code cannot be imported."""


@cache
def list_tasks() -> Mapping[str, TaskSpec]:
    """Return each task by its name, lowerkit's own first."""
    return extensions.collect(lowerkit_tasks, built_in, "lowerkit.tasks")


def find_task(name: str) -> TaskSpec:
    """Return the task that a file or a recipe names."""
    if name not in (tasks := list_tasks()):
        raise LowerkitError(
            f"the task {name!r} is of a newer lowerkit, or of a package that is not installed. The installed tasks: "
            f"{', '.join(sorted(tasks))}"
        )
    return tasks[name]


def import_part(task: TaskSpec, place: str) -> Any:
    """Return one of the task's recipes, or its pipeline."""
    try:
        return pkgutil.resolve_name(place)
    except Exception as error:
        raise BrokenTask(f"{place}, which {task.name} needs, fails to import: {summary(error)}") from error
