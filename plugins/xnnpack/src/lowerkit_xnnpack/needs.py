"""Tells what in a payload needs a later release of ExecuTorch, whoever wrote that payload.

`lowerkit inspect` calls this, so it reads the flatbuffer itself, and imports nothing of any compiler.
"""

import struct
from collections.abc import Iterator

from flatbuffers.table import Table

# From this release on, XNNPACK takes a convolution whose weights are float16. Before it they must be float32.
FLOAT16_FILTERS = (1, 5)

# By its number in the schema's union of nodes, this has each node that came later, with its release.
_LATER_NODES = {45: ("Sin", (1, 1)), 46: ("Copy", (1, 1)), 47: ("Cos", (1, 1)), 48: ("ApproxGelu", (1, 6))}
# These are the numbers of Conv2d and DepthwiseConv2d in that union.
_CONVOLUTIONS = (7, 13)
# This is the number of FullyConnected in it.
_FULLY_CONNECTED = 2
# This is the schema's number for the datatype fp16.
_FLOAT16 = 2
# This is its number for bf16.
_BFLOAT16 = 14
# A value of the graph has this number in the schema's union of values if it is not quantized.
_PLAIN_TENSOR = 1


def find_needs(payload: bytes | memoryview) -> dict[str, tuple[int, int]]:
    """Return the release that each such part needs."""
    start = struct.unpack_from("<I", payload, 10)[0] if payload[4:8] == b"XH00" else 0
    graph = Table(payload, Table(payload, start).Indirect(start))
    tensors = [tensor for kind, tensor in _read_unions(graph, slot=2) if kind == _PLAIN_TENSOR]
    datatypes = {_read_number(tensor, 6, "I"): _read_number(tensor, 0, "h") for tensor in tensors}
    needs = {}
    for kind, node in _read_unions(graph, slot=1):
        if kind > max(_LATER_NODES):
            raise ValueError(f"it has a node of type {kind}, which is newer than this plugin")
        if kind in _LATER_NODES:
            name, release = _LATER_NODES[kind]
            needs[f"the node {name}"] = release
        if kind in _CONVOLUTIONS:
            image, weight = (datatypes.get(_read_number(node, slot, "I")) for slot in (15, 16))
            if image == weight == _FLOAT16:
                needs["a convolution with float16 weights"] = FLOAT16_FILTERS
        if kind == _FULLY_CONNECTED and datatypes.get(_read_number(node, 3, "I")) == _BFLOAT16:
            needs["a fully connected layer in bfloat16"] = (1, 5)
    return needs


def _read_unions(graph: Table, slot: int) -> Iterator[tuple[int, Table]]:
    """Yield the type and the member of the union with which each table in a vector starts."""
    if field := graph.Offset(4 + 2 * slot):
        for index in range(graph.VectorLen(field)):
            item = Table(graph.Bytes, graph.Indirect(graph.Vector(field) + 4 * index))
            yield _read_number(item, 0, "B"), Table(graph.Bytes, item.Indirect(item.Pos + item.Offset(6)))


def _read_number(table: Table, slot: int, form: str) -> int:
    """Return the field in that slot, which has this format of `struct`. One that is left out is 0."""
    offset = table.Offset(4 + 2 * slot)
    return int(struct.unpack_from(f"<{form}", table.Bytes, table.Pos + offset)[0]) if offset else 0
