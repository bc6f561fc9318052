"""Tells when two weights are the same: by their bytes, or by their memory."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.files import scratch
from lowerkit.ir.lazy import is_transposed, materialize, read_blocks

# A tensor with fewer bytes than this is not worth a file.
_SMALLEST_ON_DISK = 1 << 21


def row_major(data: torch.Tensor) -> torch.Tensor:
    """Return the tensor contiguous, also in the strides of dims of size 1, which ExecuTorch reads as a layout."""
    data = materialize(data).detach().resolve_conj().resolve_neg().contiguous()
    return data.as_strided(data.shape, torch.empty(data.shape, device="meta").stride())


def raw(data: torch.Tensor) -> memoryview:
    """Return the bytes of a tensor in row-major order, without a copy if it is contiguous."""
    return memoryview(row_major(data).view(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]


def read_raw(data: torch.Tensor) -> Iterator[memoryview]:
    """Yield the same bytes in parts, so that a large tensor is never copied or computed whole."""
    return map(raw, read_blocks(data))


def content_key(data: torch.Tensor) -> str:
    """Return a name that equal weights share, for `Compiled.named_data`."""
    hashed = hashlib.sha256()
    for part in read_raw(data):
        hashed.update(part)
    return hashed.hexdigest()


def digest(data: memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def memory(data: torch.Tensor) -> tuple[int, int]:
    """Return a key that is the same for a tensor and for each of its transposes and reshapes."""
    return data.data_ptr() or id(data), data.numel()


def move_to_disk(data: torch.Tensor) -> torch.Tensor:
    """Return an equal tensor that is mapped from a file, so that it needs no memory of its own, unless it is small."""
    if data.nbytes < _SMALLEST_ON_DISK:
        return data
    if is_transposed(data):
        return move_to_disk(data.t()).t()
    try:
        path = scratch.write(read_raw(data))
    except LowerkitError:  # The disk is full. A model that cannot do without it has been refused before.
        return data
    try:
        return torch.from_file(str(path), shared=False, size=data.numel(), dtype=data.dtype).view(data.shape)
    finally:
        scratch.delete(path)


def list_weights(op: Node) -> list[torch.Tensor]:
    """Return the op's constants that have several dims, which leaves out biases and their like."""
    return [data for x in op.all_input_nodes if (data := ir.constant(x)) is not None and data.dim() > 1]


def shared(ops: Iterable[Node]) -> frozenset[Node]:
    """Return the constants whose memory more than one of `ops` reads."""
    uses = [(node, data) for op in ops for node in op.all_input_nodes if (data := ir.constant(node)) is not None]
    readers = Counter(memory(data) for _, data in uses)
    return frozenset(node for node, data in uses if readers[memory(data)] > 1)
