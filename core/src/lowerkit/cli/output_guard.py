"""Keeps a command from writing over a file that it may read."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lowerkit import files
from lowerkit.errors import LowerkitError

# By a report's suffix, each report of every release has these bytes.
_IN_EVERY_REPORT = {".json": b'"delegated_share"', ".html": b"lowerkit"}
# A .pte and a .ptd have these as their fifth and sixth bytes.
_FILE_IDENTIFIERS = (b"ET", b"FT")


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

    def protect_all_but_earlier_outputs(self) -> None:
        """`lower` runs the user's code, which may read any file. So it replaces only the kinds that it writes."""
        streams = {files.identify(descriptor) for descriptor in (files.STDOUT, files.STDERR)}
        for identity, path in self._outputs.items():
            if identity not in streams and path.is_file() and not _is_earlier_output(path):
                raise LowerkitError(
                    f"cannot save {path}: it is no program or report, and the command may read it. Choose another "
                    "name, or delete that file"
                )


def _is_earlier_output(path: Path) -> bool:
    suffix = path.resolve().suffix.lower()
    if suffix in (".pte", ".ptd") or not path.stat().st_size:
        return True
    if suffix in _IN_EVERY_REPORT:
        return _IN_EVERY_REPORT[suffix] in files.read(path)
    with suppress(OSError), path.open("rb") as file:
        return file.read(6)[4:] in _FILE_IDENTIFIERS
    return False
