"""Reads and writes the user's files. Whatever lowerkit saves goes through `write`."""

import errno
import os
import stat
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from lowerkit.errors import LowerkitError
from lowerkit.files import temporary

AnyPath: TypeAlias = str | os.PathLike[str]

STDOUT, STDERR = 1, 2


def make_absolute(path: AnyPath) -> Path:
    """Return a path that keeps its present meaning when the process changes folder."""
    with _explain_failure("find", path):
        return Path(path).expanduser().absolute()


def read(path: AnyPath) -> bytes:
    with _explain_failure("read", path):
        return Path(path).expanduser().read_bytes()


def write(contents: Mapping[AnyPath, bytes]) -> None:
    """Save several files. All are written in full before any takes its name, so a failure leaves the old ones.

    A pipe, or a device such as /dev/null, is written into and never replaced.
    """
    check_outputs(contents)
    with ExitStack() as cleanup:
        streams: dict[AnyPath, BinaryIO] = {}
        drafts: dict[AnyPath, temporary.Draft] = {}
        for path, data in contents.items():
            with _explain_failure("save", path):
                target = make_absolute(path)
                if stream := _open_stream(target):
                    streams[path] = cleanup.enter_context(stream)
                else:
                    drafts[path] = draft = temporary.Draft(target.resolve())
                    cleanup.callback(draft.close)
                    draft.write(data)
        for path, stream in streams.items():
            with _explain_failure("save", path), stream:
                stream.write(contents[path])
        for path, draft in drafts.items():
            with _explain_failure("save", path):
                draft.publish()


def make_folder(path: AnyPath) -> None:
    with _explain_failure("make the folder", path):
        Path(path).expanduser().mkdir(parents=True, exist_ok=True)


def check_outputs(paths: Iterable[AnyPath]) -> None:
    """Refuse a path that cannot take a file, and two paths that lead to one file."""
    seen: dict[Hashable, AnyPath] = {}
    for path in paths:
        with _explain_failure("save", path):
            if obstacle := _find_obstacle(make_absolute(path)):
                raise LowerkitError(f"cannot save {path}: {obstacle}")
        identity = identify(make_absolute(path))
        if identity in seen:
            raise LowerkitError(f"{seen[identity]}, {path} must be different files")
        seen[identity] = path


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


@contextmanager
def _explain_failure(verb: str, path: AnyPath) -> Iterator[None]:
    """Turn the system's error into a LowerkitError. pathlib also raises for a null byte, or for an unknown ~user."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise LowerkitError(f"cannot {verb} {path}: {getattr(error, 'strerror', None) or error}") from error
