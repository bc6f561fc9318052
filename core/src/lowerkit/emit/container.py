"""Writes the .pte file: ExecuTorch's flatbuffer, then the data segments.

lowerkit lays out the segments itself, since ExecuTorch's writer would store a weight twice when
both a delegate and a kernel read it, as with a tied embedding.
"""

import io
import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx import Node

from lowerkit.backends.hookspecs import Deferred
from lowerkit.files import scratch
from lowerkit.ir.lazy import read_rows
from lowerkit.ir.weights import raw, read_raw
from lowerkit.runtime import checksums
from lowerkit.runtime.reading import FORMAT_VERSION, METADATA_KEY, REVISION, is_ours, segment_of
from lowerkit.runtime.signature.signature import Signature
from lowerkit.upstream import file_format
from lowerkit.upstream.file_format import OVERREAD, ExtendedHeader, schema
from lowerkit.upstream.file_outline import Pte

_SEGMENT_ALIGNMENT = 128
_TENSOR_ALIGNMENT = 16
# A larger program is written to a file as it is made, and is never in memory as a whole.
_MOST_BYTES_IN_MEMORY = 256 << 20
# A tensor may be a view of the model's own weight, and is put in order only while it is written.
Data: TypeAlias = bytes | torch.Tensor | Deferred


@dataclass(frozen=True)
class Emitted:
    program: Any  # executorch.schema.Program
    state: list[bytes]
    # For each node of `Skeleton.marked` that has an instruction, this is its index in the method's chain.
    instructions: Mapping[Node, int] = field(default_factory=dict)
    # These payloads must outlive loading. See `Compiled.reads_payload_after_loading`.
    lasting_payloads: Collection[bytes] = ()
    # See `Contents.checks`.
    checks: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    # This has the signature of each method that was linked in afterwards. See `lowerkit.assembly`.
    routines: Mapping[str, Signature] = field(default_factory=dict)


class _Segments:
    """This gathers the bytes behind the flatbuffer. Segments may overlap: the runtime loads each by offset and size."""

    def __init__(self) -> None:
        self.chunks: deque[Data] = deque()
        self.size = 0
        self.table: list[Any] = []

    def append(self, data: Data, alignment: int = _SEGMENT_ALIGNMENT) -> int:
        """Add the data at the end, and return its offset."""
        padding = -self.size % alignment
        offset = self.size + padding
        self.chunks += [bytes(padding), data]
        self.size = offset + _count_bytes(data)
        return offset

    def add_segment(self, offset: int, size: int) -> int:
        """Enter a range of the bytes in the table, and return its index there."""
        self.table.append(schema.DataSegment(offset, size))
        return len(self.table) - 1

    def append_segment(self, data: Data) -> int:
        return self.add_segment(self.append(data), _count_bytes(data))

    def append_tensors(self, tensors: list[bytes]) -> Any:
        """Add one segment that holds all the tensors, and return where each is in it."""
        start = self.append(b"")
        offsets = [self.append(data, _TENSOR_ALIGNMENT) - start for data in tensors]
        # The first tensor is a placeholder. The runtime takes an empty segment for none, even if its tensors are empty.
        if self.size > start or len(tensors) > 1:
            self.append(bytes(OVERREAD), 1)  # A memory map of the segment may end where the segment does.
        return schema.SubsegmentOffsets(self.add_segment(start, self.size - start), offsets)


def write(
    emitted: Emitted,
    named_data: Mapping[str, Data],
    signatures: Mapping[str, Signature],
    plugins: Mapping[str, str],
) -> Pte:
    """Return the file. This takes the constants out of `emitted`, so that each can be freed once it is written."""
    methods = {name: signature.to_json() for name, signature in {**signatures, **emitted.routines}.items()}
    metadata = {"version": FORMAT_VERSION, "revision": REVISION, "methods": methods, "plugins": plugins}
    metadata |= {"checks": emitted.checks} | ({"routines": list(emitted.routines)} if emitted.routines else {})
    segments = _Segments()
    program = _lay_out(emitted, {**named_data, METADATA_KEY: json.dumps(metadata).encode()}, segments)
    return _assemble(program, segments)


def _lay_out(emitted: Emitted, named_data: Mapping[str, Data], segments: _Segments) -> Any:
    """Move the program's data to the segments, and return the program that refers to it there."""
    constants = [buffer.storage for buffer in emitted.program.constant_buffer]
    emitted.program.constant_buffer.clear()
    constant_segment = segments.append_tensors(constants)
    has_state = len(emitted.state) > 1  # The first entry is a placeholder.
    state_segments = [segments.append_tensors(emitted.state)] if has_state else []
    inline_payloads = _lay_out_payloads(emitted, segments)
    named = _lay_out_named_data(named_data, zip(constants, constant_segment.offsets, strict=True), segments)
    return replace(
        emitted.program,
        constant_segment=constant_segment,
        mutable_data_segments=state_segments,
        backend_delegate_data=inline_payloads,
        named_data=named,
    )


def _lay_out_payloads(emitted: Emitted, segments: _Segments) -> list[Any]:
    """Move the delegates' payloads to segments, and return those that must stay in the flatbuffer.

    The runtime frees a payload in a segment once its delegate is loaded, but it keeps the flatbuffer.
    """
    references = []
    inline: list[Any] = []
    for payload in emitted.program.backend_delegate_data:
        if payload.data in emitted.lasting_payloads:
            references.append(schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(inline)))
            inline.append(payload)
        else:
            index = segments.append_segment(payload.data)
            references.append(schema.BackendDelegateDataReference(schema.DataLocation.SEGMENT, index))
    for plan in emitted.program.execution_plan:
        for delegate in plan.delegates:
            delegate.processed = references[delegate.processed.index]
    return inline


def _lay_out_named_data(
    named_data: Mapping[str, Data], constants: Iterable[tuple[Data, int]], segments: _Segments
) -> list[Any]:
    """Give each entry a segment. It shares the bytes of an equal constant, given with its offset, or earlier entry."""
    stored: dict[object, list[tuple[Data, int]]] = defaultdict(list)
    for data, start in constants:
        stored[_fingerprint(data)].append((data, start))
    entries = []
    for key, data in named_data.items():
        candidates = stored[_fingerprint(data)]
        offset = next((start for other, start in candidates if _are_equal(other, data)), None)
        if offset is None:
            offset = segments.append(data)
            candidates.append((data, offset))
        entries.append(schema.NamedData(key, segments.add_segment(offset, _count_bytes(data))))
    return entries


def write_without_weights(program: Any, behind: memoryview, keys: list[str], split_from: str) -> Pte:
    """Write a file that `write` made again, now that its weights have gone to a .ptd under these keys."""
    segments = _Segments()
    ours = [entry for entry in program.named_data if is_ours(entry.key)]
    [metadata_index] = [entry.segment_index for entry in ours if entry.key == METADATA_KEY]
    dropped = {entry.segment_index for entry in program.named_data if not is_ours(entry.key)}
    dropped.add(program.constant_segment.segment_index)
    for index in range(len(program.segments)):
        data = b"" if index in dropped else bytes(segment_of(program, index, behind))
        if index == metadata_index:
            metadata = json.loads(bytes(segment_of(program, index, behind)))
            data = json.dumps(metadata | {"external": keys, "split_from": split_from}).encode()
        segments.append_segment(data)
    constants = replace(program.constant_segment, offsets=[0])
    return _assemble(replace(program, constant_segment=constants, named_data=ours), segments)


def _assemble(program: Any, segments: _Segments) -> Pte:
    checksum = schema.NamedData(checksums.PROGRAM_KEY, segments.append_segment(bytes(checksums.SIZE)))
    segments.chunks.pop()  # It is known only once the rest has been written.
    named_data = [entry for entry in program.named_data if entry.key != checksums.PROGRAM_KEY]
    table = file_format.write_program(replace(program, segments=segments.table, named_data=[*named_data, checksum]))
    size = len(table) + ExtendedHeader.EXPECTED_LENGTH
    padding = -size % _SEGMENT_ALIGNMENT
    header = ExtendedHeader(size, size + padding, segments.size).to_bytes()

    def list_parts() -> Iterator[bytes | memoryview]:
        yield file_format.insert_header(table, header) + bytes(padding)
        while segments.chunks:
            data = segments.chunks.popleft()
            yield from read_raw(data) if isinstance(data, torch.Tensor) else [_as_bytes(data)]

    parts = checksums.append(list_parts())
    if segments.size > _MOST_BYTES_IN_MEMORY:
        return scratch.write_and_map(parts)
    file = io.BytesIO()
    file.writelines(parts)
    return file.getvalue()


def _count_bytes(data: Data) -> int:
    return len(data) if isinstance(data, bytes) else data.nbytes


def _as_bytes(data: Data) -> bytes | memoryview:
    return data if isinstance(data, bytes) else raw(data.compute() if isinstance(data, Deferred) else data)


def _fingerprint(data: Data) -> object:
    """Return a cheap key that equal data has in common: its size and its first bytes."""
    if isinstance(data, Deferred):  # No kernel reads it too.
        return id(data)
    start: Data = data
    if isinstance(data, torch.Tensor):
        first_rows = read_rows(data, slice(64)) if data.dim() else data
        start = first_rows.take(torch.arange(min(data.numel(), 64)))
    return _count_bytes(data), bytes(_as_bytes(start)[:64])


def _are_equal(a: Data, b: Data) -> bool:
    return np.array_equal(np.frombuffer(_as_bytes(a), np.uint8), np.frombuffer(_as_bytes(b), np.uint8))
