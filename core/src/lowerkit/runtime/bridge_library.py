"""Compiles `bridge.cpp` on first use and caches the library, so that lowerkit's wheels stay pure Python."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from lowerkit.errors import LowerkitError
from lowerkit.files import temporary, user_cache
from lowerkit.upstream import runtime

_SOURCE = Path(__file__).with_name("bridge.cpp")


def load_library() -> ctypes.CDLL:
    """Load the cached library. If it is missing, damaged or of no use on this host, build it again."""
    if not runtime.library():
        raise LowerkitError(
            "a delegate cannot be simulated on this host, since its ExecuTorch has no library for GCC or Clang, as on "
            "Windows. Use Linux, which may be WSL, or macOS"
        )
    name = f"bridge-{metadata.version('executorch')}-{_digest(_SOURCE.read_bytes()).decode()[:12]}.so"
    # Loading a library that is cut short kills the process, so its digest is kept beside it and checked first.
    digest_name = f"{name}.sha256"
    code = user_cache.read(name)
    if code is not None and user_cache.read(digest_name) == _digest(code):
        with suppress(OSError):
            return _load(code, name)
    try:
        code = _compile()
        user_cache.write(name, code)
        user_cache.write(digest_name, _digest(code))
        return _load(code, name)
    except OSError as error:
        raise LowerkitError(f"the library that simulates a delegate cannot be built and loaded: {error}") from error


def _load(code: bytes, cached_name: str) -> ctypes.CDLL:
    """Load a private copy if possible, since a process crashes when a library that it has loaded is written to."""
    try:
        with temporary.create_file() as path:
            path.write_bytes(code)
            return ctypes.CDLL(str(path))
    except OSError:  # Some hosts run no code from their temporary folder.
        if user_cache.read(cached_name) != code:
            raise
        return ctypes.CDLL(str(user_cache.locate(cached_name)))


def _compile() -> bytes:
    include, libraries = runtime.HOME / "include", runtime.HOME / "lib"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "bridge.so")
        command = [
            *compiler,
            *("-std=c++17", "-O1", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS"),
            *(f"-I{include}", f"-I{include / 'executorch/runtime/core/portable_type/c10'}"),
            *(str(_SOURCE), f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lexecutorch", "-o", str(target)),
        ]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            why = error.strerror if isinstance(error, OSError) else error.stderr[-300:].strip()
            raise LowerkitError(
                f"simulating a delegate takes a C++17 compiler, once, and {command[0]!r} failed ({why}). Install g++ "
                "or clang++, or name yours in the CXX environment variable"
            ) from error
        return target.read_bytes()


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
