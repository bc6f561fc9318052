"""Imports the libraries of the extra `tasks`, each only when a task needs it."""

from importlib import import_module
from typing import Any

from lowerkit.errors import LowerkitError


def import_extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise LowerkitError(f"this task needs {module.partition('.')[0]}: install the extra lowerkit[tasks]") from error
