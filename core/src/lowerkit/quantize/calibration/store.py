"""Reads all of the user's calibration data, once, and keeps it for as many passes as quantizing takes."""

import io
import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO, Any

import torch

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.evaluation.loaders import fit_calls, is_data
from lowerkit.logs import show_progress
from lowerkit.quantize.calibration.batches import Batch
from lowerkit.runtime.signature.signature import Signature

# The batches beyond this number of bytes are kept in a temporary file.
_MOST_BYTES_IN_MEMORY = 256 << 20
# More batches or bytes than these are refused, since the data may never end.
_MOST_BATCHES, _MOST_BYTES = 100_000, 16 * 10**9


def read_calibration(calibration: Any, signature: Signature) -> Sequence[Batch]:
    """Return the flat inputs of each batch, without labels, and in a batch size that the signature has."""
    if not is_data(calibration):
        raise LowerkitError(
            f"calibration must be an iterable of batches, each like `inputs`, not {type(calibration).__name__}"
        )
    store = _Store()
    with show_progress(fit_calls(calibration, signature, "calibration"), "Reading data", "batch") as calls:
        for call in calls:
            store.add(call.inputs)
    if not store:
        raise LowerkitError("calibration is empty: give at least one batch, or a generator that has not been read")
    return store


class _Store(Sequence[Batch]):
    def __init__(self) -> None:
        # Each entry is a batch, or the place of its bytes in the file.
        self._entries: list[Batch | slice] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, place: Any) -> Any:
        entry = self._entries[place]
        if not isinstance(entry, slice):
            return entry
        assert self._file
        self._file.seek(entry.start)
        return torch.load(io.BytesIO(self._file.read(entry.stop - entry.start)), weights_only=True)

    def add(self, inputs: Batch) -> None:
        self._bytes += sum(x.nbytes for x in ir.tensors(inputs))
        if len(self) == _MOST_BATCHES or self._bytes > _MOST_BYTES:
            raise LowerkitError(
                f"calibration has more than {_MOST_BATCHES:,} batches or {_MOST_BYTES / 1e9:g} GB, and may never end. "
                "A few hundred batches from across the data are enough, and itertools.islice ends a generator"
            )
        # These are copies, since a loader may fill one buffer again and again.
        batch = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        self._entries.append(batch if self._bytes <= _MOST_BYTES_IN_MEMORY else self._write(batch))

    def _write(self, batch: Batch) -> slice:
        torch.save(batch, saved := io.BytesIO())
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as the store.)
                weakref.finalize(self, self._file.close)
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(saved.getbuffer())
            self._file.flush()
            return slice(start, self._file.tell())
        except OSError as error:
            raise LowerkitError(
                f"the calibration data cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Give fewer "
                "batches, or name another folder in the TMPDIR environment variable"
            ) from error
