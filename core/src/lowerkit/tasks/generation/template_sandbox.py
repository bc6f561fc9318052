"""Has a chat template run by the process of `template_worker.py`, within limits on its time and memory."""

import atexit
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation import template_worker
from lowerkit.tasks.media.text import MOST_CHARACTERS

MOST_SECONDS = 5
_MOST_MEGABYTES = 256


def render_template(source: str, variables: Mapping[str, Any]) -> str | None:
    """Return the template's text, or None if that is longer than a pipeline takes. The variables are plain JSON."""
    text: str | None = _find_worker(os.getpid()).ask(
        "render", source=source, variables=variables, most_characters=MOST_CHARACTERS
    )
    return text


@cache
def describe_template(source: str) -> Mapping[str, list[str]]:
    """Return the names that the template reads as "variables", and the "strings" that are written in it."""
    description: Mapping[str, list[str]] = _find_worker(os.getpid()).ask("describe", source=source)
    return description


class _Worker:
    """The process is started when it is first needed, and again after a template has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, action: str, **arguments: Any) -> Any:
        with self._lock:
            started = time.monotonic()
            line = self._exchange(json.dumps([action, MOST_SECONDS, arguments]).encode() + b"\n")
        if not line and time.monotonic() - started >= MOST_SECONDS:
            raise LowerkitError(f"the model's chat template does not end within {MOST_SECONDS} seconds")
        if not line:
            raise LowerkitError(f"the process that runs the model's chat template, {sys.executable}, ended early")
        answer = json.loads(line)
        if answer.get("error") == "MemoryError":
            raise LowerkitError(f"the model's chat template needs more than {_MOST_MEGABYTES} MB of memory")
        if "error" in answer:
            raise LowerkitError(
                f"the model's chat template fails on these messages: {answer['error']}: {answer['message']}"
            )
        return answer["result"]

    def _exchange(self, request: bytes) -> bytes:
        """Return the line that answers the request, or nothing if the process has ended."""
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = _start_process()
        assert self._process.stdin is not None and self._process.stdout is not None
        line = b""
        try:
            with suppress(OSError):
                self._process.stdin.write(request)
                self._process.stdin.flush()
                line = self._process.stdout.readline()
        finally:
            if not line:  # After Ctrl-C, its late answer would be taken for that of the next request.
                self._stop()
        return line

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


@cache
def _find_worker(_process_id: int) -> _Worker:
    """A forked process gets a worker of its own, or it could read the answers to its parent."""
    return _Worker()


def _start_process() -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
    try:
        return subprocess.Popen(
            [sys.executable, "-P", template_worker.__file__, str(_MOST_MEGABYTES * 10**6)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": search_path},
            start_new_session=True,  # Ctrl-C is for the caller.
        )
    except OSError as error:
        raise LowerkitError(f"{sys.executable} cannot be started to run the chat template: {error}") from error
