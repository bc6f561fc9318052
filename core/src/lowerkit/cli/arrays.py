"""Reads and writes files of named tensors. Neither format can hold code."""

import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from lowerkit import files
from lowerkit.errors import LowerkitError, summary
from lowerkit.runtime.signature.signature import as_tensor


def read(path: Path, wanted: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """Return the tensors sorted by name, so that nothing depends on their order in the file.

    An array that holds no numbers, such as the names of files, is left out unless it is `wanted` or all are such.
    """
    suffix, data = _check_suffix(path), files.read(path)
    if not data:
        raise LowerkitError(f"{path} is empty")
    try:
        tensors = safetensors.torch.load(data) if suffix == ".safetensors" else _load_npz(data, wanted)
    except Exception as error:
        raise LowerkitError(f"{path} is not a whole {suffix} file of numbers: {summary(error)}") from error
    return {name: tensors[name] for name in sort_names(tensors)}


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    if _check_suffix(path) == ".safetensors":
        data = safetensors.torch.save({name: x.contiguous() for name, x in tensors.items()})
    else:
        data = _save_npz(tensors)
    files.write({path: data})


def match(arrays: Mapping[str, torch.Tensor], names: Sequence[str], path: Path) -> list[torch.Tensor]:
    """Return the array for each name. Those that `numpy.savez` numbered go by position, and so does a single one."""
    numbered = [f"arr_{index}" for index in range(len(names))]
    for wanted in (names, numbered):
        keys = [key for name in wanted if (key := find_name(name, arrays)) is not None]
        if len(keys) == len(names):
            return [arrays[key] for key in keys]
    if len(arrays) == len(names) == 1:
        return list(arrays.values())
    raise LowerkitError(f"{path} holds {', '.join(arrays) or 'nothing'}, and the inputs are {', '.join(names)}")


def find_name(name: str, candidates: Collection[str]) -> str | None:
    """Return the candidate that is this name, or else one that differs from it only in letter case."""
    if name in candidates:
        return name
    return next((candidate for candidate in candidates if candidate.lower() == name.lower()), None)


def sort_names(names: Iterable[str]) -> list[str]:
    """Sort names as a person would, with x2 before x10."""

    def pad_numbers(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name)), str(name)

    return sorted(names, key=pad_numbers)


def as_dtype(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert a tensor, since NumPy makes 64 bits by default. One that would lose more than rounding stays as it is."""
    if x.is_floating_point() != dtype.is_floating_point:
        return x
    converted = x.to(dtype)
    return converted if x.is_floating_point() or torch.equal(converted.to(x.dtype), x) else x


def _load_npz(data: bytes, wanted: Collection[str]) -> dict[str, torch.Tensor]:
    arrays = np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False)
    tensors, refusal = {}, None
    for name in arrays:
        try:
            x = arrays[name]  # NumPy refuses an array of objects, which is a pickle.
            tensors[name] = as_tensor(x.astype(x.dtype.newbyteorder("=")), repr(name))
        except (ValueError, LowerkitError) as error:
            if find_name(name, wanted):
                raise
            refusal = error
    if refusal and not tensors:
        raise refusal
    return tensors


def _save_npz(tensors: Mapping[str, torch.Tensor]) -> bytes:
    # NumPy has no bfloat16.
    arrays: Any = {name: (x.float() if x.dtype == torch.bfloat16 else x).numpy() for name, x in tensors.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _check_suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise LowerkitError(f"{path} must be a .npz or a .safetensors file")
    return suffix
