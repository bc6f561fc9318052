"""Reading and writing the user's files."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from lowerkit.errors import LowerkitError

AnyPath: TypeAlias = str | os.PathLike[str]


def read(path: AnyPath) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise LowerkitError(f"cannot read {path}: {error.strerror}") from error


def write(contents: Mapping[AnyPath, bytes]) -> None:
    """All are written in full before any takes its name, so a failure leaves earlier files as they were."""
    targets = {path: Path(path).expanduser().resolve() for path in contents}
    if len(set(targets.values())) < len(targets):
        raise LowerkitError(f"{', '.join(map(str, contents))} must be different files")
    partials = {path: target.parent / f".lowerkit-{uuid.uuid4().hex}" for path, target in targets.items()}
    try:
        for path, partial in partials.items():
            if targets[path].is_dir():
                raise LowerkitError(f"cannot save {path}: Is a directory")
            with partial.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
            if targets[path].is_file():
                shutil.copymode(targets[path], partial)
        for path, partial in partials.items():
            partial.replace(targets[path])
    except OSError as error:
        raise LowerkitError(f"cannot save {path}: {error.strerror}") from error
    finally:
        for partial in filter(os.path.exists, partials.values()):
            partial.unlink()
