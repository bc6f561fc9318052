"""Opens the file of an image or a recording, which a call gives by its path, as bytes, or open."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

from lowerkit.errors import LowerkitError


def is_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | bytes | bytearray | memoryview | io.BufferedIOBase | io.RawIOBase)


def open_file(given: Any, advice: str) -> BinaryIO:
    """Return a file that can seek, for the caller to close. A name is always that of a local file, never a URL."""
    if isinstance(given, bytes | bytearray | memoryview):
        return io.BytesIO(given)
    try:
        if isinstance(given, io.IOBase):
            return io.BytesIO(given.read())
        file = Path(given).expanduser().open("rb")
        if file.seekable():
            return file
        with file:
            return io.BytesIO(file.read())
    except (OSError, ValueError, RuntimeError) as error:  # pathlib also raises for a null byte, or an unknown ~user.
        raise LowerkitError(f"cannot read {given}: {getattr(error, 'strerror', None) or error}. {advice}") from error


def name_input(given: Any, otherwise: str) -> str:
    """Return what a message calls an input."""
    return os.fspath(given) if isinstance(given, str | os.PathLike) else otherwise
