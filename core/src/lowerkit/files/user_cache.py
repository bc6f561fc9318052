"""lowerkit's folder in the user's cache. It only saves time, so it is no error if it cannot be written."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from lowerkit.errors import LowerkitError
from lowerkit.files import saving


def locate(name: str) -> Path:
    return platformdirs.user_cache_path("lowerkit") / name


def read(name: str) -> bytes | None:
    """Return the entry, or None if there is none that can be read. The caller must expect it to be damaged."""
    with suppress(OSError):
        if locate(name).is_file():
            return locate(name).read_bytes()
    return None


def write(name: str, data: bytes) -> None:
    """Store the entry if the folder allows it."""
    with suppress(OSError, LowerkitError):
        locate(name).parent.mkdir(parents=True, exist_ok=True)
        saving.write({locate(name): data})


def provide_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """Return a folder that `fill` has filled, now or for an earlier call. It gets its name only once it is complete."""
    folder = locate(name)
    with suppress(OSError):
        if folder.is_dir():
            return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix="staging-", dir=folder.parent))
    except OSError:  # Without a cache, the folder lasts as long as this process.
        staging = Path(tempfile.mkdtemp(prefix="lowerkit-"))
    atexit.register(shutil.rmtree, staging, ignore_errors=True)
    try:
        fill(staging)
    except OSError as error:
        raise LowerkitError(f"cannot write {name} to {staging.parent}: {error}") from error
    try:
        return staging.rename(folder)
    except OSError:  # There is no cache, or another process was first.
        return staging
