"""Reads and saves the user's files, and holds lowerkit's temporary and cached ones."""

from lowerkit.files.paths import AnyPath, identify, make_absolute, make_folder, read
from lowerkit.files.saving import STDERR, STDOUT, check_outputs, write

__all__ = ["STDERR", "STDOUT", "AnyPath", "check_outputs", "identify", "make_absolute", "make_folder", "read", "write"]
