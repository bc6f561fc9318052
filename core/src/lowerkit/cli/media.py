"""Tells from its name whether a file holds text, an image or audio."""

import mimetypes
from pathlib import Path


def find_medium(path: Path) -> str:
    """Return "text", "image" or "audio", or nothing for any other file."""
    if path.suffix.lower() in (".txt", ".tsv"):
        return "text"
    # Python knows these only where the system has a table of types.
    kind = {".flac": "audio/flac", ".ogg": "audio/ogg", ".webp": "image/webp"}.get(path.suffix.lower())
    medium = (kind or mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
    return medium if medium in ("image", "audio") else ""
