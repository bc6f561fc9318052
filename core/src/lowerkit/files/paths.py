"""Finds and reads the user's files, with the system's errors put in plain words."""

import os
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from lowerkit.errors import LowerkitError

AnyPath: TypeAlias = str | os.PathLike[str]


def make_absolute(path: AnyPath) -> Path:
    """Return a path that keeps its present meaning when the process changes folder."""
    with explain_failure("find", path):
        return Path(path).expanduser().absolute()


def read(path: AnyPath) -> bytes:
    with explain_failure("read", path):
        return Path(path).expanduser().read_bytes()


def make_folder(path: AnyPath) -> None:
    with explain_failure("make the folder", path):
        Path(path).expanduser().mkdir(parents=True, exist_ok=True)


def identify(file: AnyPath | int) -> Hashable:
    """Return a value that is equal for all the names, links and descriptors of a file, which need not exist yet."""
    try:
        status = os.stat(file)  # noqa: PTH116  (Path takes no descriptor.)
    except OSError:
        if isinstance(file, int):
            return file
        path = os.path.realpath(file)
        # The usual file systems of macOS and Windows ignore letter case.
        return path if sys.platform == "linux" else path.casefold()
    return status.st_dev, status.st_ino


@contextmanager
def explain_failure(verb: str, path: AnyPath) -> Iterator[None]:
    """Turn the system's error into a LowerkitError. pathlib also raises for a null byte, or for an unknown ~user."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise LowerkitError(f"cannot {verb} {path}: {getattr(error, 'strerror', None) or error}") from error
