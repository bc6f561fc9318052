"""Reads what a .pte and a .ptd say of themselves, without ExecuTorch's own readers.

Those import its whole compiler, which takes longer than torch does, and loading a program needs none of it. What is
read here has the class names and the fields of `executorch.exir.schema`, but only those that lowerkit looks at.
"""

import math
import struct
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch
from flatbuffers.table import Table

from lowerkit.files.scratch import MappedFile

# These are the bytes of a program. Those of a large one that has just been made lie in a file.
Pte: TypeAlias = bytes | MappedFile
# These are the dtypes of the runtime, by its numbers for them.
DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    8: torch.complex32,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    12: torch.qint8,
    13: torch.quint8,
    14: torch.qint32,
    15: torch.bfloat16,
    16: torch.quint4x2,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    27: torch.uint16,
    28: torch.uint32,
}
# A payload has this `location` if it is in the flatbuffer.
INLINE = 0
# A tensor has this `location` if it is in a .ptd.
EXTERNAL = 1
# ExecuTorch plans the state of a program with several methods in the memory with this number.
STATE_MEMORY = 2

_VALUES = ("Null", "Int", "Bool", "Double", "Tensor", "String")
_LISTS = ("IntList", "DoubleList", "BoolList", "TensorList", "OptionalTensorList")
_INSTRUCTIONS = ("KernelCall", "DelegateCall", "MoveCall", "JumpFalseCall", "FreeCall")
# For the tables of program.fbs, this has each field's slot and type. A type is a format of `struct`, str, bytes or the
# name of a table. A list stands for a vector, and a tuple for a union, whose tag is in the slot before its own.
_TABLES: dict[str, dict[str, tuple[int, Any]]] = {
    "Program": {
        "execution_plan": (1, ["ExecutionPlan"]),
        "backend_delegate_data": (3, ["BackendDelegateInlineData"]),
        "segments": (4, ["DataSegment"]),
        "named_data": (7, ["NamedData"]),
    },
    "ExecutionPlan": {
        "name": (0, str),
        "values": (2, ["EValue"]),
        "inputs": (3, ["i"]),
        "outputs": (4, ["i"]),
        "chains": (5, ["Chain"]),
        "operators": (6, ["Operator"]),
        "delegates": (7, ["BackendDelegate"]),
        "non_const_buffer_sizes": (8, ["q"]),
    },
    "EValue": {"val": (1, (*_VALUES, *_LISTS))},
    "Null": {},
    "Int": {"int_val": (0, "q")},
    "Bool": {"bool_val": (0, "?")},
    "Double": {"double_val": (0, "d")},
    "String": {"string_val": (0, str)},
    **{name: {"items": (0, [item])} for name, item in zip(_LISTS, "qd?ii", strict=True)},
    "Tensor": {
        "scalar_type": (0, "b"),
        "sizes": (2, ["i"]),
        "dim_order": (3, ["B"]),
        "data_buffer_idx": (5, "I"),
        "allocation_info": (6, "AllocationDetails"),
        "shape_dynamism": (8, "b"),
        "extra_tensor_info": (9, "ExtraTensorInfo"),
    },
    "AllocationDetails": {"memory_id": (0, "I"), "memory_offset_low": (1, "I")},
    "ExtraTensorInfo": {"fully_qualified_name": (1, str), "location": (2, "b")},
    "Chain": {"instructions": (2, ["Instruction"])},
    "Instruction": {"instr_args": (1, _INSTRUCTIONS)},
    **{name: {} for name in _INSTRUCTIONS},
    "KernelCall": {"op_index": (0, "i"), "args": (1, ["i"])},
    "DelegateCall": {"delegate_index": (0, "i"), "scratch": (2, ["DelegateScratch"])},
    "DelegateScratch": {},
    "Operator": {"name": (0, str), "overload": (1, str)},
    "BackendDelegate": {"id": (0, str), "processed": (1, "BackendDelegateDataReference")},
    "BackendDelegateDataReference": {"location": (0, "b"), "index": (1, "I")},
    "BackendDelegateInlineData": {"data": (0, bytes)},
    "DataSegment": {"offset": (0, "Q"), "size": (1, "Q")},
    "NamedData": {"key": (0, str), "segment_index": (1, "I")},
}
_CLASSES = {name: type(name, (SimpleNamespace,), {}) for name in _TABLES}
# In both kinds of file the header follows the flatbuffer's first 8 bytes, and starts with its magic and its length.
_PTE_HEADER, _PTD_HEADER = struct.Struct("<8x4sI3Q"), struct.Struct("<8x4sI4Q")
HEADER_BYTES = 64
# An older header of a .pte is this long, and lacks the size of the segments.
_SHORT_HEADER = 24


class Layout(NamedTuple):
    """Where the parts of a file end and start, in bytes."""

    flatbuffer_end: int
    segments_start: int
    file_end: int


def read_pte_layout(data: Pte) -> Layout:
    """Return the layout of a .pte. One without a header is all flatbuffer."""
    if len(data) < _PTE_HEADER.size or data[8:12] != b"eh00":
        return Layout(len(data), 0, len(data))
    _, length, end, start, size = _PTE_HEADER.unpack_from(data)
    return Layout(end, start, max(end, start + size) if start and length > _SHORT_HEADER else max(end, start))


def read_ptd_layout(start_of_file: bytes) -> Layout | None:
    """Return the layout of a .ptd from its first `HEADER_BYTES`, or None if they are not those of one."""
    if len(start_of_file) < HEADER_BYTES or start_of_file[4:6] != b"FT":
        return None
    magic, _, offset, size, start, data_size = _PTD_HEADER.unpack_from(start_of_file)
    return Layout(offset + size, start, start + data_size) if magic == b"FH01" else None


def read_outline(data: Pte) -> Any:
    """Return the `Program` of a .pte, which this does not check."""
    return _read(Table(data, 0), 0, "Program")


def is_a(value: Any, name: str) -> bool:
    """Return whether the value is of that class of the schema, whether it was read here or by ExecuTorch."""
    return type(value).__name__ == name


def size_in_bytes(tensor: Any) -> int:
    """Return the size of a tensor of the schema at its largest shape."""
    return int(math.prod(tensor.sizes)) * DTYPES[tensor.scalar_type].itemsize


def _read(file: Table, place: int, kind: Any) -> Any:
    """Return the value whose bytes, or else whose offset, are at this place in the file."""
    if isinstance(kind, str) and kind not in _TABLES:
        return struct.unpack_from(f"<{kind}", file.Bytes, place)[0]
    if kind in (str, bytes):
        text = file.String(place)
        return text.decode() if kind is str else text
    start = file.Indirect(place)
    if isinstance(kind, list):
        [item] = kind
        count = _read(file, start, "I")
        if item not in _TABLES:
            return list(struct.unpack_from(f"<{count}{item}", file.Bytes, start + 4))
        return [_read(file, start + 4 + 4 * index, item) for index in range(count)]
    table = Table(file.Bytes, start)
    return _CLASSES[kind](**{name: _read_field(table, *field) for name, field in _TABLES[kind].items()})


def _read_field(table: Table, slot: int, kind: Any) -> Any:
    if isinstance(kind, tuple):
        kind = kind[_read_field(table, slot - 1, "B") - 1]
    if offset := table.Offset(4 + 2 * slot):
        return _read(table, table.Pos + offset, kind)
    # A field that is left out is empty, or 0.
    if not isinstance(kind, str):
        return [] if isinstance(kind, list) else kind()
    return None if kind in _TABLES else struct.unpack(f"<{kind}", bytes(struct.calcsize(f"<{kind}")))[0]
