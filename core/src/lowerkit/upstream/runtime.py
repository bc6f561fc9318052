"""ExecuTorch's C++ runtime, without its Python wrappers, whose import pulls in the whole compiler."""

import ctypes
import io
import os
import platform
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch  # It loads the libraries that the bindings link to.

from lowerkit.errors import LowerkitError
from lowerkit.files.scratch import MappedFile
from lowerkit.upstream.file_outline import Pte


def _read_release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


try:
    # This is the version of the wheel, without a suffix such as "+cpu". A worker that verifies may have an older one.
    VERSION = metadata.version("executorch").partition("+")[0]
    _C = import_module(
        f"executorch.extension.pybindings.{'_C' if _read_release(VERSION) >= (1, 5) else '_portable_lib'}"
    )
except (ImportError, OSError) as error:
    raise LowerkitError(
        f"ExecuTorch's runtime does not load with torch {torch.__version__} on {platform.platform()}: {error}. It "
        "needs torch 2.13 to 2.16, and Linux on x86-64 or aarch64, macOS on Apple silicon, or Windows on x86-64"
    ) from error

# This is the folder of the wheel, which has the headers and libraries too.
HOME = Path(str(_C.__file__)).parents[2]
# The C++ functions `executorch::runtime::get_option` and `set_option`, for which Python has bindings only from 1.6.
_GET_OPTION = "_ZN10executorch7runtime10get_optionEPKcNS0_4SpanINS0_13BackendOptionEEE"
_SET_OPTION = "_ZN10executorch7runtime10set_optionEPKcNS0_4SpanINS0_13BackendOptionEEE"
# An option belongs to the whole process.
_OPTION_LOCK = threading.RLock()


class _BoolOption(ctypes.Structure):
    """A `BackendOption`: a key, and a `std::variant` of 256 bytes whose alternative 0 is a bool."""

    _fields_ = (
        ("key", ctypes.c_char * 64),
        ("value", ctypes.c_bool),
        ("unused", ctypes.c_char * 255),
        ("alternative", ctypes.c_uint32),
    )


def open_program(pte: Pte | Path, weights: Path | None = None, *, traced: bool = False) -> Any:
    """Open a program without loading its methods.

    The runtime reads bytes in place, so the caller keeps them alive. It maps each segment of a file into memory when
    it needs it, and unmaps it when it frees it.
    """
    _start_pool()
    settings = (traced, 0, _C.Verification.InternalConsistency, *([str(weights)] if weights else []))
    if isinstance(pte, MappedFile):  # The bindings take no other buffer than bytes.
        pte = pte.path
    if isinstance(pte, Path):
        return _C._load_program(str(pte), *settings)
    return _C._load_program_from_buffer(pte, *settings)


@cache
def library() -> ctypes.CDLL | None:
    """Return the runtime as a shared library that GCC or Clang can link to.

    There is none on Windows. Release 1.5 has it inside the bindings, and the DLL of later ones is for MSVC.
    """
    paths = [HOME / "lib" / name for name in ("libexecutorch.so", "libexecutorch.dylib")]
    return next((ctypes.CDLL(str(path)) for path in paths if path.exists()), None)


def can_set_options(version: str) -> bool:
    """Return whether `delegate_options` has any effect on this host, in that version of the wheel."""
    oldest = {"linux": (1, 3), "darwin": (1, 5)}.get(sys.platform, (1, 6))
    return _read_release(version) >= oldest


@contextmanager
def delegate_options(options: Mapping[str, Mapping[str, bool]]) -> Iterator[None]:
    """Set options, by delegate id, for the methods that are loaded in this block, if the wheel can."""
    with _OPTION_LOCK, ExitStack() as restore:
        for delegate_id in options.keys() & delegates() if can_set_options(VERSION) else ():
            for key, value in options[delegate_id].items():
                restore.callback(_set_option, delegate_id, key, _set_option(delegate_id, key, value))
        yield


def _set_option(delegate_id: str, key: str, value: bool) -> bool:
    """Set the option, and return the value that it had."""
    if _read_release(VERSION) >= (1, 6):
        before = _C._get_option(delegate_id, {key: False})[key]
        _C._set_option(delegate_id, {key: value})
        return bool(before)
    bindings = ctypes.CDLL(_C.__file__)
    old, new = (_BoolOption(key=key.encode(), value=one) for one in (False, value))
    for function, option in ((_GET_OPTION, old), (_SET_OPTION, new)):
        if error := bindings[function](delegate_id.encode(), ctypes.byref(option), ctypes.c_size_t(1)):
            raise RuntimeError(f"the runtime cannot switch the option {key} of {delegate_id}: error {error:#x}")
    return bool(old.value)


def find_failed_instruction(log: str) -> int | None:
    """Return the number of the kernel call that has failed, which the runtime tells only in its log."""
    found = re.search(r"KernelCall failed at instruction \d+:(\d+)", log)
    return int(found[1]) if found else None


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
