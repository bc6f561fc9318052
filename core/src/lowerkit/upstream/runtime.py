"""ExecuTorch's C++ runtime, without its Python wrappers, whose import pulls in the whole compiler."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any

import torch  # noqa: F401  (loads the libraries that the bindings link to)
from executorch.extension.pybindings import _C

__all__ = ["HOME", "delegates", "kernels", "open_program", "set_threads", "threads"]

# Of the wheel, which has the headers and libraries too.
HOME = Path(_C.__file__).parents[2]


def open_program(pte: bytes, weights: Path | None = None, *, traced: bool = False) -> Any:
    """The caller keeps `pte` alive: the runtime reads it in place."""
    _start_pool()
    return _C._load_program_from_buffer(pte, traced, 0, _C.Verification.InternalConsistency, weights and str(weights))


def kernels() -> frozenset[str]:
    return frozenset(_C._get_operator_names())


def delegates() -> frozenset[str]:
    return frozenset(_C._get_registered_backend_names())


def threads() -> int:
    _start_pool()
    return int(_C._threadpool_get_thread_count())


def set_threads(count: int) -> None:
    """Frees the process's one thread pool, which every method loaded so far still points to."""
    with _unlogged():
        _C._unsafe_reset_threadpool(count)


@cache
def _start_pool() -> None:
    with _unlogged():
        _C._threadpool_get_thread_count()


@contextmanager
def _unlogged() -> Iterator[None]:
    """Making a pool writes to the process's stderr how the cores were counted."""
    stderr, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(nowhere)
