"""Tells from its name whether a file holds text, an image or audio."""

import mimetypes
from pathlib import Path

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
