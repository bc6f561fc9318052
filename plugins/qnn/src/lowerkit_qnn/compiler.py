"""This end of the process that runs Qualcomm's validator and compiler."""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from lowerkit import LowerkitError
from lowerkit.plugin import Stored
from lowerkit_qnn.describe import PlainGraph, describe_op
from lowerkit_qnn.options import write_settings
from lowerkit_qnn.sdk import find_libraries

_WORKER = Path(__file__).with_name("worker.py")
# The libraries start each line with its level and their name.
_ERROR = re.compile(r"^.*(?:\[ERROR\]|<E>|ERROR:)(?: ?\[Qnn ExecuTorch\]:)?\s*(?:<E>)?\s*(.+)$", re.MULTILINE)


class Crashed(Exception):
    """The process has ended. The next request starts another."""


class Compiler:
    """Qualcomm's libraries, set up for one chip.

    Attributes:
        version: The version of QNN, such as "2.49.40".
    """

    def __init__(self, libraries: tuple[Path, ...], soc: str) -> None:
        self._libraries, self._settings = libraries, write_settings(soc)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        self._objections: dict[str, str] = {}
        try:
            build, log = self._ask("start", self._settings)
        except Crashed as crash:
            build, log = None, str(crash)
        if not build:
            self.close()
            raise LowerkitError(
                f"ExecuTorch {metadata.version('executorch')} cannot start the QNN in {libraries[0].parent} for {soc}: "
                f"{_find_error(log)}. Only some pairs of versions work. With ExecuTorch 1.5 that is onnxruntime-qnn "
                "2.5.0, which is QNN 2.49"
            )
        self.version = ".".join(build.removeprefix("v").split(".")[:3])

    def find_objection(self, node: Stored) -> str:
        """Return why the validator refuses the node, or an empty string if it does not."""
        description = describe_op(node)
        if (key := repr(description)) not in self._objections:
            try:
                is_valid, log = self._ask("validate", self._settings, *description)
                self._objections[key] = "" if is_valid else _find_error(log)
            except Crashed:
                self._objections[key] = "it crashed"
        return self._objections[key]

    def compile(self, graphs: Mapping[str, PlainGraph], settings: bytes) -> tuple[bytes, str]:
        """Return one payload with these graphs, each under its name, and the compiler's log.

        Raises:
            RuntimeError: If the compiler fails or crashes.
        """
        self.close()  # A process numbers its tensors throughout, so only a new one gives the same bytes each time.
        try:
            payload, log = self._ask("compile", settings, {name: tuple(graph) for name, graph in graphs.items()})
        except Crashed as crash:
            raise RuntimeError(f"Qualcomm's compiler crashed: {_find_error(str(crash))}") from None
        finally:
            self.close()  # That frees the compiler's memory.
        if not payload:
            raise RuntimeError(f"Qualcomm's compiler failed: {_find_error(log)}")
        return payload, log

    def close(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), self._log, process:  # Leaving this block closes the pipes, and deletes the log.
                atexit.unregister(self.close)

    def _ask(self, function: str, *arguments: Any) -> tuple[Any, str]:
        """Return the result of one of the worker's functions, and what was printed meanwhile."""
        with self._lock:
            process = self._process or self._start()
            assert process.stdin and process.stdout
            self._log.seek(0)
            self._log.truncate()
            try:
                pickle.dump((function, *arguments), process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout), self._read_log()
            except BaseException as error:  # After an interrupt, the process is in the middle of a request too.
                log = self._read_log()
                self.close()
                if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise Crashed(log) from None
                raise

    def _start(self) -> "subprocess.Popen[bytes]":
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as the process.)
        # Without this variable, ExecuTorch may download an SDK. The libraries of an SDK need others beside them.
        variables = {"QNN_SDK_ROOT": "", **os.environ}
        search_path = [str(self._libraries[0].parent), os.environ.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
        command = [sys.executable, "-P", str(_WORKER), *map(str, self._libraries)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=variables)
        atexit.register(self.close)
        return self._process

    def _read_log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


def open_compiler(soc: str) -> Compiler:
    """Return the compiler for a chip. It is started once, and serves every later lowering."""
    return _open_compiler(tuple(find_libraries()), soc)


_open_compiler = cache(Compiler)


def _find_error(log: str) -> str:
    """Return the first error in a log, which the later ones only follow from, or else its last line."""
    return str(next(iter(_ERROR.findall(log) or log.strip().splitlines()[-1:]), "it gave no message")).strip()
