"""ExecuTorch's readers and writers of its files: the .pte, the .ptd, and the trace of a run."""

# What it imports is passed on too.
# ruff: noqa: F401
# mypy: implicit-reexport

from collections.abc import Mapping, Sequence
from typing import Any

from lowerkit.logs import quiet

with quiet():
    from executorch.exir import schema
    from executorch.exir._serialize._flatbuffer_program import _flatbuffer_to_program, _program_to_flatbuffer
    from executorch.exir._serialize._program import _ExtendedHeader as ExtendedHeader
    from executorch.exir._serialize._program import _insert_flatbuffer_header
    from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from executorch.exir.tensor import get_scalar_type, scalar_type_enum
    from executorch.exir.tensor_layout import TensorLayout
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

# A delegate's kernels may read this many bytes past the end of a tensor.
OVERREAD = 16


def write_program(program: Any) -> bytes:
    """Return the flatbuffer of a `schema.Program`, without the extended header."""
    return bytes(_program_to_flatbuffer(program).data)


def insert_header(flatbuffer: bytes, header: bytes) -> bytes:
    """Return the flatbuffer with the extended header, which says where the segments start."""
    return bytes(_insert_flatbuffer_header(flatbuffer, "ET..", header))


def read_program(flatbuffer: bytes) -> Any:
    """Return the `schema.Program` in a flatbuffer, which this does not check."""
    return _flatbuffer_to_program(flatbuffer)


def write_ptd(buffers: Sequence[bytes], entries: Mapping[str, Any]) -> bytes:
    """Return a .ptd in which each key has a `DataEntry` that points to one of the buffers."""
    return bytes(FlatTensorSerializer().serialize(DataPayload(buffers, entries)))


def read_trace(data: bytes) -> Any:
    """Return the events in an ETDump."""
    with quiet():  # This import takes seconds, and only profiling needs it.
        from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    return deserialize_from_etdump_flatcc(data)
