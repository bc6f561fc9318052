"""The checksum at the end of a .pte or a .ptd. The runtime checks no weight, so a damaged one gives wrong numbers.

It is the CRC-32 of all the bytes before it, and lies in an entry of named data, so the file stays a plain one.
"""

import zlib
from collections.abc import Iterable
from typing import BinaryIO

from lowerkit.errors import LowerkitError

# The runtime refuses a .ptd that has a key of the program's own, so each has another.
PROGRAM_KEY, WEIGHTS_KEY = "lowerkit.checksum", "lowerkit.checksum_of_weights"
SIZE = 4
_CHUNK_BYTES = 1 << 20


def compute(chunks: Iterable[bytes | memoryview]) -> bytes:
    total = 0
    for chunk in chunks:
        total = zlib.crc32(chunk, total)
    return total.to_bytes(SIZE, "little")


def require_intact(file: BinaryIO, end: int, name: str) -> None:
    """Refuse a file whose checksum, which ends at this offset, does not match. `name` is what to call the file."""
    file.seek(0)
    size = end - SIZE
    chunks = (file.read(min(_CHUNK_BYTES, size - start)) for start in range(0, size, _CHUNK_BYTES))
    if compute(chunks) != file.read(SIZE):
        raise LowerkitError(f"{name} is damaged: it has changed since it was written, and its checksum does not match")
