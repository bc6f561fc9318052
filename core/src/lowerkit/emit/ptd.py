"""Moves the weights of a .pte to a .ptd, which ExecuTorch's runtime loads beside it."""

from typing import Any

from lowerkit.emit import container
from lowerkit.ir.weights import digest
from lowerkit.runtime import checksums, reading
from lowerkit.upstream import file_format
from lowerkit.upstream.file_format import OVERREAD, DataEntry, TensorLayout, schema
from lowerkit.upstream.file_outline import DTYPES, Pte, read_pte_layout, size_in_bytes

_ALIGNMENT = 16


def split(data: Pte) -> tuple[Pte, bytes]:
    """Return the .pte and the .ptd. A weight's key follows from its bytes, so a mismatch of the two is noticed."""
    layout = read_pte_layout(data)
    program, behind = file_format.read_program(data[: layout.flatbuffer_end]), memoryview(data)[layout.segments_start :]
    # Weights that share an offset and a size in the .pte share a buffer in the .ptd.
    buffer_indices: dict[tuple[int, int], int] = {}
    entries: dict[str, Any] = {}

    def move(key: str, offset: int, size: int, tensor_layout: Any = None) -> None:
        index = buffer_indices.setdefault((offset, size), len(buffer_indices))
        entries[key] = DataEntry(index, _ALIGNMENT, tensor_layout)

    constants = program.constant_segment
    for tensor in reading.tensors(program):
        if tensor.data_buffer_idx and tensor.allocation_info is None:
            offset = program.segments[constants.segment_index].offset + constants.offsets[tensor.data_buffer_idx]
            size = size_in_bytes(tensor)
            key = f"{DTYPES[tensor.scalar_type]}{tensor.sizes}{digest(behind[offset : offset + size])}"
            move(key, offset, size, TensorLayout(tensor.scalar_type, tensor.sizes, tensor.dim_order))
            tensor.data_buffer_idx = 0
            tensor.extra_tensor_info = schema.ExtraTensorInfo(0, key, schema.TensorDataLocation.EXTERNAL)
    for entry in program.named_data:
        if not reading.is_ours(entry.key):
            segment = program.segments[entry.segment_index]
            move(entry.key, segment.offset, segment.size)
    # Each tensor may be mapped into memory by itself, so a tensor that a delegate takes needs its own spare bytes.
    tensors = {entry.buffer_index for entry in entries.values() if entry.tensor_layout}
    buffers = [
        b"".join([behind[offset : offset + size], bytes(OVERREAD if index in tensors else 0)])
        for (offset, size), index in buffer_indices.items()
    ]
    checksum = {checksums.WEIGHTS_KEY: DataEntry(len(buffers), _ALIGNMENT, None)}
    written = memoryview(file_format.write_ptd([*buffers, bytes(checksums.SIZE)], entries | checksum))
    del buffers
    weights = b"".join(checksums.append([written[: -checksums.SIZE]]))
    return container.write_without_weights(program, behind, list(entries), reading.digest(data)), weights
