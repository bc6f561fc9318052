"""The bytes that go to and from `runner.cpp`.

A number is a little-endian int64. Bytes, a text and a list have their length in front. A value starts with its
`ValueKind`, and a tensor goes on with its dtype, rank, sizes, dim order and bytes.
"""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import IO, Any

import torch

from lowerkit.errors import DeviceError
from lowerkit.ir.weights import raw
from lowerkit.upstream.file_outline import DTYPES

GREETING = b"lowerkit runner\n"
# The runner exits with this status if the runtime reports an error.
PROGRAM_FAILED = 3
_DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

Opcode = IntEnum("Opcode", "BEGIN LOAD CALL TIME_ROUNDS TRACE END", start=0)
ValueKind = IntEnum("ValueKind", "NONE TENSOR INT FLOAT BOOL TEXT", start=0)


def encode_numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def encode_bytes(data: bytes | memoryview) -> list[bytes | memoryview]:
    return [encode_numbers(len(data)), data]


def encode_call(method: str, inputs: Sequence[Any]) -> Iterator[bytes | memoryview]:
    yield from encode_bytes(method.encode())
    yield encode_numbers(len(inputs))
    for value in inputs:
        yield from _encode_value(value)


def _encode_value(value: Any) -> list[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        is_channels_last = not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
        order = [0, 2, 3, 1] if is_channels_last else list(range(value.dim()))
        header = encode_numbers(ValueKind.TENSOR, _DTYPE_NUMBERS[value.dtype], value.dim(), *value.shape, *order)
        return [header, *encode_bytes(bytes(raw(value.permute(order))))]
    if value is None:
        return [encode_numbers(ValueKind.NONE)]
    if isinstance(value, float):
        return [encode_numbers(ValueKind.FLOAT), struct.pack("<d", value)]
    if isinstance(value, int):
        return [encode_numbers(ValueKind.BOOL if isinstance(value, bool) else ValueKind.INT, value)]
    raise DeviceError(f"a device takes tensors and numbers as inputs, and no {type(value).__name__}")


class Reader:
    """This reads the runner's answers. Each method raises EOFError if the runner has ended."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def number(self) -> int:
        return int.from_bytes(self._take(8), "little", signed=True)

    def bytes(self) -> bytes:
        return self._take(self.number())

    def text(self) -> str:
        return self.bytes().decode(errors="replace")

    def values(self) -> list[Any]:
        return [self._value() for _ in range(self.number())]

    def table(self) -> list[list[int]]:
        return [self._numbers(self.number()) for _ in range(self.number())]

    def _numbers(self, count: int) -> list[int]:
        return [self.number() for _ in range(count)]

    def _value(self) -> Any:
        match ValueKind(self.number()):
            case ValueKind.TENSOR:
                return self._tensor()
            case ValueKind.INT:
                return self.number()
            case ValueKind.FLOAT:
                return struct.unpack("<d", self._take(8))[0]
            case ValueKind.BOOL:
                return bool(self.number())
            case ValueKind.TEXT:
                return self.text()
        return None

    def _tensor(self) -> torch.Tensor:
        dtype, rank = DTYPES[self.number()], self.number()
        sizes, order, data = self._numbers(rank), self._numbers(rank), self.bytes()
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.reshape([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(rank)])

    def _take(self, size: int) -> Any:
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError
        return data
