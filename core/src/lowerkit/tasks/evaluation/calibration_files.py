"""Reads a task's inputs, without any labels, from a file of texts, or a folder of texts, images or clips."""

from pathlib import Path
from typing import Any

from lowerkit import files
from lowerkit.errors import LowerkitError
from lowerkit.tasks.evaluation.data_files import find_medium, list_files, read_text_file
from lowerkit.tasks.evaluation.folders import find_images_and_masks
from lowerkit.tasks.hookspecs import TaskSpec


def list_inputs(path: Path, task: TaskSpec, what: str) -> list[Any]:
    """Return the inputs in a file, or in the files of the task's medium below a folder. `what` names the option."""
    if path.is_dir():
        # A segmenter's masks are image files too, and nothing like its inputs.
        paths = list_files(find_images_and_masks(path)[0] if task.measure == "mIoU" else path, task.medium)
    else:
        files.read(path)  # This says why it cannot be read, if so.
        paths = [path] if find_medium(path) == task.medium else []
    if not (paths := [one for one in paths if one.is_file()]):
        wanted = "a .txt with one text on each line" if task.medium == "text" else f"a folder of {task.medium} files"
        raise LowerkitError(f"for {task.name}, {what} takes {wanted}, which {path} is not")
    if task.medium != "text":
        return paths
    lines = [line for one in paths for line in read_text_file(one).splitlines() if line.strip()]
    return [line.split("\t", 1) for line in lines] if task.takes_pairs else lines
