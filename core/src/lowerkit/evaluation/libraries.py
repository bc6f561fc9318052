"""Imports the libraries of the extra `evaluate`, each only when a measure or a data set needs it."""

from importlib import import_module
from typing import Any

from lowerkit.errors import LowerkitError


def import_library(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise LowerkitError(
            f"this evaluation needs {module.partition('.')[0]}: install the extra lowerkit[evaluate]"
        ) from error
