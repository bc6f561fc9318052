"""A temporary file for a library or another process that opens it by name."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def create_file() -> Iterator[Path]:
    """Yield the path of an empty file that only this user may read. It is closed, since Windows would not share it."""
    descriptor, name = tempfile.mkstemp(prefix="lowerkit-")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        with suppress(OSError):
            Path(name).unlink()
