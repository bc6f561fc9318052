"""`lowerkit extract`."""

import json
from pathlib import Path

from lowerkit import files
from lowerkit.cli.output_guard import OutputGuard
from lowerkit.errors import LowerkitError
from lowerkit.runtime import reading
from lowerkit.tasks.stored import require_task

_DESCRIPTION = "task.json"


def extract_files(program: Path, folder: Path, *, overwrites: bool) -> list[Path]:
    """Write the files of a program's task into the folder, and return their paths."""
    pte = files.read(program)
    stored = require_task(pte, str(program))
    reading.read_intact(pte, str(program))
    named = {**stored.files, _DESCRIPTION: json.dumps(stored.describe(), indent=1).encode()}
    contents = {folder / name: data for name, data in named.items()}
    # A checkpoint's own folder has files of these names, with more in them.
    for path, data in contents.items():
        if not overwrites and path.is_file() and files.read(path) != data:
            raise LowerkitError(f"{path} exists, and has another content. Choose another folder, or give --force")
    files.make_folder(folder)
    OutputGuard(contents).protect(program)
    files.write(dict(contents.items()))
    return list(contents)
