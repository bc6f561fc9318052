"""Reads `--calibration` for a task: a file of texts, or a folder of texts, images or clips."""

from pathlib import Path
from typing import Any

from lowerkit import files
from lowerkit.cli.media import find_medium
from lowerkit.errors import LowerkitError
from lowerkit.tasks.hookspecs import TaskSpec

# Systems keep deleted files and thumbnails in folders of these names, which they hide although no dot says so.
_SYSTEM_FOLDERS = frozenset({"__macosx", "$recycle.bin", "system volume information", "@eadir", "#recycle"})


def read_calibration(path: Path, task: TaskSpec) -> list[Any]:
    """Return the task's inputs from a file, or from those in a folder and below it that are of its medium."""
    if path.is_dir():
        candidates = [one for one in sorted(path.rglob("*")) if not _is_hidden(one.relative_to(path))]
    else:
        files.read(path)  # This says why it cannot be read, if so.
        candidates = [path]
    if not (paths := [one for one in candidates if one.is_file() and find_medium(one) == task.medium]):
        wanted = "a .txt with one text on each line" if task.medium == "text" else f"a folder of {task.medium} files"
        raise LowerkitError(f"for {task.name}, --calibration takes {wanted}, which {path} is not")
    if task.medium != "text":
        return paths
    lines = [line for one in paths for line in _read_text(one).splitlines() if line.strip()]
    return [line.split("\t", 1) for line in lines] if task.takes_pairs else lines


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part.lower() in _SYSTEM_FOLDERS for part in path.parts)


def _read_text(path: Path) -> str:
    try:
        return files.read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LowerkitError(f"{path} is not text in UTF-8") from error
