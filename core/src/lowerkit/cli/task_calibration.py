"""Reads `--calibration` for a task."""

from pathlib import Path
from typing import Any

from lowerkit.tasks.evaluation.calibration_files import list_inputs
from lowerkit.tasks.hookspecs import TaskSpec


def read_calibration(path: Path, task: TaskSpec) -> list[Any]:
    return list_inputs(path, task, "--calibration")
