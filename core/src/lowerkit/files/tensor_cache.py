"""Keeps results that took long to compute in the user's cache, each under a digest of all that it depends on.

An entry is whole or absent, so a lowering that is interrupted leaves what it has finished. Past the size limit, the
entries that have not been used for longest are deleted.
"""

import hashlib
import math
import os
import pickle
import zipfile
from contextlib import suppress
from importlib import metadata
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.files import user_cache

_FOLDER = "quantization"
_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = "LOWERKIT_CACHE_GB", 10
# A model with fewer weights than this is quantized again in less time than its entries would be worth.
FEWEST_WEIGHTS = 50_000_000


def make_key(*parts: object) -> str:
    """Return the name of an entry. The `repr` of each part must tell all of its content."""
    return hashlib.sha256(repr((metadata.version("lowerkit"), parts)).encode()).hexdigest()


def read_limit() -> float:
    """Return the most bytes that the entries may take together."""
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise LowerkitError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {text!r}")


def is_used_for(weights: int) -> bool:
    """Return whether a model with this number of weights has entries."""
    return weights >= FEWEST_WEIGHTS and read_limit() > 0


def read(key: str) -> Any:
    """Return the entry, whose tensors are mapped from its file, or None if there is none that is intact."""
    path = user_cache.locate(f"{_FOLDER}/{key}.pt")
    with suppress(OSError, RuntimeError, EOFError, ValueError, zipfile.BadZipFile, pickle.UnpicklingError):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None
        with suppress(OSError):
            path.touch()
        return torch.load(path, weights_only=True, mmap=True)
    return None


def write(key: str, entry: Any) -> None:
    """Store tensors, numbers and texts, which may be nested in lists and dicts, if the cache can take them."""
    torch.save(entry, saved := BytesIO())
    if (room := read_limit() - saved.tell()) >= 0:
        with suppress(OSError):
            _shrink(user_cache.locate(_FOLDER), room)
        user_cache.write(f"{_FOLDER}/{key}.pt", saved.getvalue())


def _shrink(folder: Path, most_bytes: float) -> None:
    entries = sorted(((path.stat(), path) for path in folder.glob("*.pt")), key=lambda entry: entry[0].st_mtime_ns)
    excess = sum(status.st_size for status, _ in entries) - most_bytes
    for status, path in entries:
        if excess <= 0:
            return
        path.unlink(missing_ok=True)
        excess -= status.st_size
