"""lowerkit's folder in the user's cache. It only saves time, so nothing that is wrong with it is an error."""

import atexit
import hashlib
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from lowerkit import files
from lowerkit.errors import LowerkitError
from lowerkit.files import temporary

# A cached folder has the digest of its other files in this one.
_DIGEST = "sha256"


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
        files.write({locate(name): data})


def provide_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """Return a folder that `fill` has filled, now or for an earlier call. One that is damaged is made again."""
    folder = locate(name)
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    except OSError:
        draft = Path(tempfile.mkdtemp(prefix="lowerkit-", dir=temporary.find_folder()))
    atexit.register(shutil.rmtree, draft, ignore_errors=True)
    try:
        fill(draft)
        (draft / _DIGEST).write_bytes(_digest_folder(draft))
    except OSError as error:
        raise LowerkitError(f"cannot write {name} to {draft.parent}: {error}") from error
    if not _is_whole(folder):  # Another process may have made it meanwhile, and be using it.
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            draft.rename(folder)
    return folder if _is_whole(folder) else draft


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _DIGEST).read_bytes() == _digest_folder(folder)
    return False


def _digest_folder(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path != folder / _DIGEST:
            digest.update(bytes(path.relative_to(folder)) + path.read_bytes())
    return digest.hexdigest().encode()
