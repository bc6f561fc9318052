"""Finds the files of a data set, and tells from its name whether a file holds text, an image or audio."""

import mimetypes
import os
from pathlib import Path

from lowerkit import files
from lowerkit.errors import LowerkitError

# Systems keep deleted files and thumbnails in folders of these names, which they hide although no dot says so.
_SYSTEM_FOLDERS = frozenset({"__macosx", "$recycle.bin", "system volume information", "@eadir", "#recycle"})
# A video counts for its sound.
_VIDEO = (".3gp", ".mov", ".mp4", ".webm")
# Python knows some of these only where the system has a table of types.
_SUFFIXES = {
    "text": (".tsv", ".txt"),
    "image": (".avif", ".webp"),
    "audio": (".aac", ".amr", ".caf", ".flac", ".m4a", ".oga", ".ogg", ".opus", ".wma", *_VIDEO),
}


def find_medium(path: Path) -> str:
    """Return "text", "image" or "audio", or nothing for any other file."""
    for medium, suffixes in _SUFFIXES.items():
        if path.suffix.lower() in suffixes:
            return medium
    medium = (mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
    return medium if medium in ("image", "audio") else ""


def list_files(folder: Path, medium: str = "") -> list[Path]:
    """Return the files in a folder and below it that are not hidden, in order. Data sets are often made of links."""

    def refuse(error: OSError) -> None:
        raise LowerkitError(f"cannot read {error.filename}: {error.strerror}") from error

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {files.identify(one) for one in (here, *here.parents)}  # A link to one of these would never end.
        folders[:] = [name for name in folders if not _is_hidden(name) and files.identify(here / name) not in above]
        found += [here / name for name in names if not _is_hidden(name)]
    return sorted(path for path in found if not medium or find_medium(path) == medium)


def read_text_file(path: Path) -> str:
    try:
        return files.read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LowerkitError(f"{path} is not text in UTF-8") from error


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS
