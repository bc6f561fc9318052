"""Writes and reads the .pte file: ExecuTorch's flatbuffer, then the data segments.

lowerkit lays out the segments itself, since ExecuTorch's writer would store a weight twice when
both a delegate and a kernel read it, as with a tied embedding.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError
from lowerkit.quiet import quiet
from lowerkit.signature import Signature, Slot, dtype_name
from lowerkit.upstream import exir, runtime
from lowerkit.weights import raw

with quiet():
    from executorch.exir import schema
    from executorch.exir.tensor import get_scalar_type

if TYPE_CHECKING:
    from lowerkit.edge import Emitted

# The signatures are named data that no other runtime asks for.
METADATA_KEY = "lowerkit.signatures"
FORMAT_VERSION = 1
_SEGMENT_ALIGNMENT = 128
_TENSOR_ALIGNMENT = 16


@dataclass(frozen=True)
class Contents:
    signatures: dict[str, Signature]
    # By id, the plugin that made each, if the file says.
    delegates: dict[str, str | None]
    kernels: frozenset[str]


class _Segments:
    """The bytes behind the flatbuffer. Segments may overlap: the runtime loads each by offset and size."""

    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []
        self.size = 0
        self.table: list[Any] = []

    def append(self, data: bytes | memoryview, alignment: int = _SEGMENT_ALIGNMENT) -> int:
        padding = -self.size % alignment
        self.chunks += [bytes(padding), data]
        self.size += padding + len(data)
        return self.size - len(data)

    def segment(self, offset: int, size: int) -> int:
        self.table.append(schema.DataSegment(offset, size))
        return len(self.table) - 1

    def pack(self, tensors: list[bytes]) -> Any:
        start = self.append(b"")
        offsets = [self.append(data, _TENSOR_ALIGNMENT) - start for data in tensors]
        return schema.SubsegmentOffsets(self.segment(start, self.size - start), offsets)


def write(
    emitted: "Emitted",
    named_data: Mapping[str, torch.Tensor],
    signatures: Mapping[str, Signature],
    plugins: Mapping[str, str],
) -> bytes:
    program, segments = emitted.program, _Segments()
    constants = [buffer.storage for buffer in program.constant_buffer]
    constant_segment = segments.pack(constants)
    state = [segments.pack(emitted.state)] if len(emitted.state) > 1 else []  # The first is a placeholder.

    payloads = [segments.segment(segments.append(x.data), len(x.data)) for x in program.backend_delegate_data]
    for delegate in (delegate for plan in program.execution_plan for delegate in plan.delegates):
        delegate.processed = schema.BackendDelegateDataReference(
            schema.DataLocation.SEGMENT, payloads[delegate.processed.index]
        )

    stored: dict[int, list[tuple[bytes | memoryview, int]]] = {}
    for data, offset in zip(constants, constant_segment.offsets, strict=True):
        stored.setdefault(len(data), []).append((data, offset))
    methods = {name: one.to_json() for name, one in signatures.items()}
    metadata = {"version": FORMAT_VERSION, "methods": methods, "plugins": plugins}
    named = []
    entries = {key: raw(tensor) for key, tensor in named_data.items()}
    for key, data in (entries | {METADATA_KEY: memoryview(json.dumps(metadata).encode())}).items():
        twins = (at for other, at in stored.get(len(data), ()) if other[:64] == data[:64] and _equal(other, data))
        if (offset := next(twins, None)) is None:
            stored.setdefault(len(data), []).append((data, offset := segments.append(data)))
        named.append(schema.NamedData(key, segments.segment(offset, len(data))))

    table = exir.flatbuffer(
        replace(
            program,
            constant_buffer=[],
            constant_segment=constant_segment,
            mutable_data_segments=state,
            backend_delegate_data=[],
            named_data=named,
            segments=segments.table,
        )
    )
    size = len(table) + exir.ExtendedHeader.EXPECTED_LENGTH
    padding = -size % _SEGMENT_ALIGNMENT
    header = exir.ExtendedHeader(size, size + padding, segments.size).to_bytes()
    return b"".join([exir.with_header(table, header), bytes(padding), *segments.chunks])


def read(data: bytes, name: str) -> Contents:
    """`name` is what to call the file in a message."""
    if data[4:6] != b"ET":
        raise LowerkitError(f"{name} is {'not an ExecuTorch program (.pte)' if data else 'empty, so it is no .pte'}")
    try:
        header = exir.ExtendedHeader.from_bytes(data[8:64])
        end, start = (header.program_size, header.segment_base_offset) if header.is_valid() else (len(data), 0)
        if len(data) < (whole := max(end, start + header.segment_data_size if start else 0)):
            raise LowerkitError(f"{name} is truncated: it has {len(data):,} of its {whole:,} bytes")
        runtime.open_program(data)  # It checks the flatbuffer, which the Python reader trusts.
        return _contents(exir.parse(data[:end]), memoryview(data)[start:], name)
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        raise LowerkitError(f"{name} is a damaged or truncated .pte") from error


def _contents(program: Any, segments: memoryview, name: str) -> Contents:
    plans = program.execution_plan
    signatures = {plan.name: _flat_signature(plan) for plan in plans}
    plugins = {}
    for entry in program.named_data or ():
        if entry.key == METADATA_KEY:
            segment = program.segments[entry.segment_index]
            stored = json.loads(bytes(segments[segment.offset : segment.offset + segment.size]))
            if stored["version"] > FORMAT_VERSION:
                raise LowerkitError(f"{name} was written by a newer lowerkit (format {stored['version']}): upgrade")
            signatures = {method: Signature.from_json(one) for method, one in stored["methods"].items()}
            plugins = stored.get("plugins", {})
    delegates = {delegate.id: plugins.get(delegate.id) for plan in plans for delegate in plan.delegates}
    kernels = frozenset(f"{op.name}.{op.overload}".rstrip(".") for plan in plans for op in plan.operators)
    return Contents(signatures, delegates, kernels)


def _flat_signature(plan: Any) -> Signature:
    """For a method that lowerkit did not write, which says only what the runtime needs."""
    slots = []
    bounds: dict[str, tuple[int, int]] = {}
    for index, number in enumerate(plan.inputs):
        name, tensor = f"input{index}", plan.values[number].val
        if not isinstance(tensor, schema.Tensor):
            slots.append(Slot(name, unchecked=True))
            continue
        limits = {f"{name}_dim{axis}": (0, size) for axis, size in enumerate(tensor.sizes) if tensor.shape_dynamism}
        dtype, nhwc = dtype_name(get_scalar_type(tensor.scalar_type)), list(tensor.dim_order) == [0, 2, 3, 1]
        slots.append(Slot(name, dtype, [*limits] or tensor.sizes, nhwc))
        bounds |= limits
    outputs = None if len(plan.outputs) == 1 else {"kind": "tuple", "children": [None] * len(plan.outputs)}
    names = [slot.name for slot in slots]
    return Signature(dict.fromkeys(names), names, slots, outputs, bounds, stateful=True)


def _equal(a: bytes | memoryview, b: bytes | memoryview) -> bool:
    return np.array_equal(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8))
