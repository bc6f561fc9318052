"""Saves files atomically. Whatever lowerkit saves goes through `write`."""

import errno
import mmap
import os
import shutil
import stat
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from lowerkit.errors import LowerkitError
from lowerkit.files.paths import AnyPath, explain_failure, identify, make_absolute

STDOUT, STDERR = 1, 2


def write(contents: Mapping[AnyPath, bytes | mmap.mmap]) -> None:
    """Save several files. All are written in full before any takes its name, so a failure leaves the old ones.

    A pipe, or a device such as /dev/null, is written into and never replaced.
    """
    check_outputs(contents)
    with ExitStack() as cleanup:
        streams: dict[AnyPath, BinaryIO] = {}
        replacements: dict[AnyPath, Path] = {}
        for path, data in contents.items():
            with explain_failure("save", path):
                target = make_absolute(path)
                if stream := _open_stream(target):
                    streams[path] = cleanup.enter_context(stream)
                else:
                    replacements[path] = _write_beside(target.resolve(), data, cleanup)
        for path, stream in streams.items():
            with explain_failure("save", path), stream:
                stream.write(contents[path])
        for path, replacement in replacements.items():
            with explain_failure("save", path):
                replacement.replace(make_absolute(path).resolve())


def check_outputs(paths: Iterable[AnyPath]) -> None:
    """Refuse a path that cannot take a file, and two paths that lead to one file."""
    seen: dict[Hashable, AnyPath] = {}
    for path in paths:
        with explain_failure("save", path):
            if obstacle := _find_obstacle(make_absolute(path)):
                raise LowerkitError(f"cannot save {path}: {obstacle}")
        identity = identify(make_absolute(path))
        if identity in seen:
            raise LowerkitError(f"{seen[identity]}, {path} must be different files")
        seen[identity] = path


def _write_beside(target: Path, data: bytes | mmap.mmap, cleanup: ExitStack) -> Path:
    """Put the data on the target's disk, in a temporary file with the permissions that the target is to have."""
    # A plain file in a temporary folder follows the user's umask, which a file from `tempfile` does not.
    folder = TemporaryDirectory(prefix=".lowerkit-", dir=target.parent, ignore_cleanup_errors=True)
    path = Path(cleanup.enter_context(folder), target.name)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    with suppress(FileNotFoundError, PermissionError):  # The target may be new, or on a disk without permissions.
        shutil.copymode(target, path)
    return path


def _find_obstacle(path: Path) -> str | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None if path.resolve().parent.is_dir() else "its folder does not exist"
    if stat.S_ISDIR(mode):
        return "it is a folder"
    if stat.S_ISBLK(mode):
        return "it is a disk or another block device"
    if stat.S_ISSOCK(mode) and _find_standard_stream(path) is None:
        return "it is a socket"
    return None


def _open_stream(path: Path) -> BinaryIO | None:
    """Open the path if it must be written in place. Return None if it is a plain file, or nothing yet."""
    if (descriptor := _find_standard_stream(path)) is not None:
        # The shell may have opened a plain file here, and perhaps to append to it.
        return os.fdopen(os.dup(descriptor), "wb")
    # A path such as /dev/fd/3 may lead to a plain file that has no name to replace.
    if not path.exists() or (path.is_file() and path.resolve().exists()):
        return None
    if not path.is_fifo():
        return path.open("wb")
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)  # Without that flag, this waits for a reader.
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise LowerkitError(f"cannot save {path}: it is a pipe that nothing reads") from error
        raise
    os.set_blocking(descriptor, True)
    return os.fdopen(descriptor, "wb")


def _find_standard_stream(path: Path) -> int | None:
    """Return the descriptor of standard output or standard error, if the path leads to the same file."""
    return next((descriptor for descriptor in (STDOUT, STDERR) if identify(descriptor) == identify(path)), None)
