"""Temporary files that do not pile up when processes are killed.

A process holds a lock on each of its temporary files, and the system releases that lock when the process dies. So a
file that nobody has locked is abandoned, and the next lowering, or the next save to that folder, deletes it.
"""

import os
import re
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"\.lowerkit-[0-9a-f]{32}")
# On Linux this folder has a link to each file that the process has open, even to one that has no name.
_OPEN_FILES = Path("/proc/self/fd")


def find_folder() -> Path:
    """Return the system's temporary folder. If the one that `tempfile` remembers is gone, have it choose again."""
    if not Path(tempfile.gettempdir()).is_dir():
        tempfile.tempdir = None
    return Path(tempfile.gettempdir())


def tidy_up() -> None:
    """Make sure that there is a temporary folder, which the libraries need too, and clear it of abandoned files."""
    with suppress(OSError):  # Whatever needs the folder will report that there is none.
        _clear_abandoned(find_folder())


@contextmanager
def create_file() -> Iterator[Path]:
    """Yield the path of an empty file in the system's temporary folder, which only this user may read."""
    with _create_named(find_folder(), 0o600) as (path, _file):
        yield path


class Draft:
    """This holds the new contents of `target` in a file beside it, until they are published or it is closed.

    Where the system allows it, a draft has no name while it is written, so that even SIGKILL leaves nothing behind.
    """

    def __init__(self, target: Path) -> None:
        self._cleanup = ExitStack()
        self._target = target
        self._path: Path | None = None
        _clear_abandoned(target.parent)
        if unnamed := _create_unnamed(target.parent):
            self._file = self._cleanup.enter_context(unnamed)
        else:
            self._path, self._file = self._cleanup.enter_context(_create_named(target.parent, 0o666))

    def write(self, data: bytes) -> None:
        """Put the data on the disk, with the permissions of the file that it is to replace."""
        if sys.platform != "win32" and self._target.exists():
            with suppress(PermissionError):  # Some file systems have no permissions.
                os.fchmod(self._file.fileno(), stat.S_IMODE(self._target.stat().st_mode))
        self._file.write(data)
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self) -> None:
        """Take the target's place in one step."""
        if self._path is None:
            self._path = _make_up_name(self._target.parent)
            self._cleanup.callback(self._path.unlink, missing_ok=True)
            # Python follows the link to the open file only if it is given a `src_dir_fd`, which this path ignores.
            descriptor = self._file.fileno()
            os.link(_OPEN_FILES / str(descriptor), self._path, src_dir_fd=descriptor)
        if sys.platform == "win32":  # Windows cannot rename a file that is open.
            self._file.close()
        self._path.replace(self._target)

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, closing repeats the failure that `write` has raised.
            self._cleanup.close()


def _clear_abandoned(folder: Path) -> None:
    """Delete the temporary files that dead processes left in the folder."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError):  # It is in use, or it is another user's.
                    _delete_unless_locked(Path(entry.path))


def _delete_unless_locked(path: Path) -> None:
    if sys.platform == "win32":  # Windows itself refuses to delete a file that is open.
        path.unlink()
        return
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()


@contextmanager
def _create_named(folder: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield a new file that is locked during the block, and deleted after it."""
    while True:
        path = _make_up_name(folder)
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                _lock(file)
                if path.exists():  # Otherwise another process cleared it away just before it was locked.
                    yield path, file
                    return
        finally:
            with suppress(OSError):
                path.unlink()


def _create_unnamed(folder: Path) -> BinaryIO | None:
    """Return a new file that has no name yet, or None if this system or file system has no such files."""
    if not hasattr(os, "O_TMPFILE") or not _OPEN_FILES.is_dir():
        return None
    try:
        file = os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None
    _lock(file)
    return file


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # On a file system without locks, no file is ever found to be abandoned.
            fcntl.flock(file, fcntl.LOCK_EX)


def _make_up_name(folder: Path) -> Path:
    return folder / f".lowerkit-{uuid.uuid4().hex}"
