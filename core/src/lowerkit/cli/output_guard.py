"""Keeps a command from writing over a file that it reads."""

import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lowerkit import files
from lowerkit.devices.host.surroundings import list_imports
from lowerkit.errors import LowerkitError


class OutputGuard:
    """This knows a command's outputs, and refuses each file that the command reads if it is one of them.

    Files are compared by identity, so a link or another spelling of a path hides nothing.
    """

    def __init__(self, outputs: Iterable[Path | None]) -> None:
        paths = [path for path in outputs if path]
        files.check_outputs(paths)
        # A file that does not exist yet has nothing to lose.
        self._outputs = {files.identify(path): path for path in paths if path.exists()}
        # If an output goes to the file or pipe behind standard output, then printed text would spoil it.
        on_stdout = self._outputs.get(files.identify(files.STDOUT))
        self.takes_stdout = on_stdout is not None and not on_stdout.is_char_device()

    def protect(self, *inputs: files.AnyPath | None) -> None:
        for path in inputs:
            if path and (output := self._outputs.get(files.identify(path))):
                raise LowerkitError(f"cannot save {output}: the command reads that file")

    def protect_model_folder(self, folder: Path) -> None:
        """Protect each file in the folder, except those that an earlier `lowerkit lower` wrote there."""
        for path in folder.glob("*"):
            if files.identify(path) in self._outputs and not _is_earlier_output(path):
                self.protect(path)

    def protect_checkpoints(self) -> None:
        """Refuse an output that now holds a checkpoint. Native code reads these, which `watch` cannot see."""
        for path in self._outputs.values():
            start = _read_start(path)
            is_zip_archive, is_safetensors = start.startswith(b"PK\x03\x04"), start[8:10] == b'{"'
            if is_zip_archive or (is_safetensors and b"\0" in start[:8]):
                raise LowerkitError(f"cannot save {path}: it holds tensors or a model, which the command may read")

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Protect whatever Python code reads or imports in this block. The refusal comes when the block ends."""
        if not self._outputs:
            yield
            return
        opened: set[Hashable] = set()
        is_watching = True

        def note_open(event: str, arguments: tuple[Any, ...]) -> None:
            if is_watching and event == "open":
                path, _mode, flags = arguments
                if not flags & os.O_WRONLY:
                    with suppress(TypeError, ValueError):  # The caller gets its own error for such a path.
                        opened.add(files.identify(path))

        sys.addaudithook(note_open)  # Python has no way to remove it again.
        try:
            yield
        finally:
            is_watching = False
        self.protect(*(path for identity, path in self._outputs.items() if identity in opened and path.is_file()))
        self.protect(*_list_imported_files())


def _list_imported_files() -> Iterator[str | None]:
    """Yield the source of each module. An import does not open that if it finds compiled code."""
    return (spec.origin for spec in list_imports().values())


def _is_earlier_output(path: Path) -> bool:
    if path.suffix.lower() in (".pte", ".ptd", ".html"):
        return True
    if path.suffix.lower() == ".json":
        return path.is_file() and b'"delegated_share"' in files.read(path)
    return _read_start(path)[4:6] in (b"ET", b"FT")  # These identify a .pte and a .ptd.


def _read_start(path: Path) -> bytes:
    """Return the first bytes of a plain file. Reading a pipe would take them from its reader."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16)
    return b""
