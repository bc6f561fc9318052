"""Large data that lies in files of lowerkit's own, so that the system can drop it from memory and read it again.

The files are in the user's cache, since the temporary folder of many systems is itself in memory. Each is named for its
process, and is deleted when it is no longer used. Those of a process that was killed are deleted by the next.
"""

import mmap
import os
import platform
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from lowerkit.errors import LowerkitError
from lowerkit.files import user_cache


class MappedFile(mmap.mmap):
    """The bytes of a file, which is deleted with this object. It has a length, slices and a buffer, as bytes have."""

    path: Path

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return bytes, (self[:],)


def locate() -> Path:
    """Return the folder of the files."""
    folder = user_cache.locate("scratch")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir())


def write(chunks: Iterable[bytes | memoryview]) -> Path:
    """Return a new file with these bytes, which only this user may read. The caller deletes it."""
    folder = locate()
    _delete_abandoned_files(folder)
    path = None
    try:
        descriptor, name = tempfile.mkstemp(prefix=f"{_name_host()}{os.getpid()}-", dir=folder)
        path = Path(name)
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(chunks)
    except BaseException as error:
        if path:
            delete(path)
        if isinstance(error, OSError):
            raise LowerkitError(f"cannot write to {folder}: {error.strerror}. Make room on its disk") from error
        raise
    return path


def write_and_map(chunks: Iterable[bytes | memoryview]) -> MappedFile:
    path = write(chunks)
    with path.open("rb") as file:
        mapped = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.path = path
    weakref.finalize(mapped, _delete_unless_forked, path, os.getpid())
    return mapped


def delete(path: Path) -> None:
    """Delete a file. Windows refuses while it is mapped, and it then goes once this process has ended."""
    with suppress(OSError):
        path.unlink()


def _delete_unless_forked(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        delete(path)


def _name_host() -> str:
    """Return how the names of this machine's files start. Several machines may share a home folder."""
    return f"lowerkit-scratch-{platform.node()}-process-"


def _delete_abandoned_files(folder: Path) -> None:
    for path in folder.glob(f"{_name_host()}*"):
        owner = path.name.removeprefix(_name_host()).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            delete(path)
