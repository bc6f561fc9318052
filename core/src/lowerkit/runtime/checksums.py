"""The checksum at the end of a .pte or a .ptd. The runtime checks no weight, so a damaged one gives wrong numbers.

It is the CRC-32 of all the bytes before it, and lies in an entry of named data, so the file stays a plain one.
"""

import mmap
import zlib
from collections.abc import Iterable, Iterator

from lowerkit.errors import LowerkitError

# The runtime refuses a .ptd that has a key of the program's own, so each has another.
PROGRAM_KEY, WEIGHTS_KEY = "lowerkit.checksum", "lowerkit.checksum_of_weights"
SIZE = 4


def append(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yield the chunks, and then their checksum."""
    total = 0
    for chunk in chunks:
        total = zlib.crc32(chunk, total)
        yield chunk
    yield total.to_bytes(SIZE, "little")


def require_intact(data: bytes | mmap.mmap, end: int, name: str) -> None:
    """Refuse a file whose checksum, which ends at this offset, does not match. `name` is what to call the file."""
    with memoryview(data) as view:
        total = zlib.crc32(view[: end - SIZE])
    if total.to_bytes(SIZE, "little") != data[end - SIZE : end]:
        raise LowerkitError(f"{name} is damaged: it has changed since it was written, and its checksum does not match")
