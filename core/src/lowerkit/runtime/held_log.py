"""Reads the runtime's log, which its bindings write to `sys.stderr`, before the user sees it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO


@contextmanager
def log_held_back() -> Iterator[list[str]]:
    """Collect what this thread writes to stderr in the block. What is still in the list after it is written out."""
    stream = _HoldingStream(sys.stderr)
    try:
        with redirect_stderr(stream):
            yield stream.held
    finally:
        stream.thread = None
        if stream.held:
            stream.write("".join(stream.held))


class _HoldingStream:
    """This stands in for a stream, and keeps the writes of one thread."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.thread: int | None = threading.get_ident()
        self.held: list[str] = []

    def write(self, text: str) -> int:
        if threading.get_ident() != self.thread:
            return self._stream.write(text)
        self.held.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
