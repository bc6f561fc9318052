"""Reads the runtime's log, which its bindings write to `sys.stderr`, before the user sees it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO


@contextmanager
def log_held_back() -> Iterator[list[str]]:
    """Collect what this thread writes to stderr in the block. What is still in the list after it is written out."""
    held: list[str] = []
    thread: int | None = threading.get_ident()
    stderr = sys.stderr

    def take(text: str) -> None:
        if threading.get_ident() == thread:
            held.append(text)
        else:
            stderr.write(text)

    try:
        with redirect_stderr(DivertedStream(stderr, take)):
            yield held
    finally:
        thread = None  # Whoever has kept the stream meanwhile must not lose what they write later.
        if held:
            stderr.write("".join(held))


class DivertedStream:
    """This stands in for a stream, and gives what is written to a function instead."""

    def __init__(self, stream: TextIO, take: Callable[[str], object]) -> None:
        self._stream, self._take = stream, take

    def write(self, text: str) -> int:
        self._take(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
