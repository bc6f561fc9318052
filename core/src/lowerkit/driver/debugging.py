"""Shows and checks the graph between the steps of a lowering, as two environment variables ask.

- `LOWERKIT_DUMP=folder` writes the graph after each step, as `folder/METHOD/NUMBER-STEP.txt`, and checks it too.
- `LOWERKIT_CHECK=1` only checks that each step leaves a graph that keeps its rules.
"""

import os
from collections import Counter
from pathlib import Path
from urllib.parse import quote, unquote

from lowerkit import files
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph
from lowerkit.ir.dims import Dims
from lowerkit.ir.invariants import find_violations
from lowerkit.ir.text import Printer
from lowerkit.placement.place import Placement
from lowerkit.placement.text import format_placement


class Debugger:
    """Watches one lowering. Without either variable it does nothing."""

    def __init__(self, folder: Path | None = None, *, checks: bool = False) -> None:
        self._folder, self._checks = folder, checks
        self._steps: Counter[str] = Counter()

    @classmethod
    def from_environment(cls) -> "Debugger":
        if folder := os.environ.get("LOWERKIT_DUMP"):
            return cls(files.make_absolute(folder), checks=True)
        return cls(checks=os.environ.get("LOWERKIT_CHECK", "0") not in ("", "0"))

    def observe_graph(self, step: str, method: MethodGraph, dims: Dims) -> None:
        """Take note of the method as `step` left it."""
        if self._folder:
            self._write(self._folder, method.name, step, Printer(dims.names).format_method(method))
        self._check(step, method)

    def observe_placement(self, placement: Placement) -> None:
        if self._folder:
            self._write(self._folder, placement.method.name, "placement", format_placement(placement))
        self._check("placement", placement.method)

    def _check(self, step: str, method: MethodGraph) -> None:
        if self._checks and (violation := next(find_violations(method), None)):
            raise LowerkitError(f"{step} broke the graph of method {method.name!r}: {violation}")

    def _write(self, root: Path, method: str, step: str, text: str) -> None:
        # A method's name is any text, and must not lead out of the folder.
        folder = root / quote(method, safe="").replace(".", "%2E")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not self._steps[method]:  # An earlier lowering may have had more steps, which would mislead.
                for stale in filter(_is_a_dump, folder.glob("[0-9][0-9]*-*.txt")):
                    stale.unlink()
        except OSError as error:
            raise LowerkitError(f"LOWERKIT_DUMP: cannot write to {folder}: {error.strerror}") from error
        files.write({folder / f"{self._steps[method]:02}-{step}.txt": text.encode()})
        self._steps[method] += 1


def _is_a_dump(path: Path) -> bool:
    """Return whether lowerkit wrote the file, since the folder may hold the user's own files too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline() == f"method {unquote(path.parent.name)}:\n".encode()
