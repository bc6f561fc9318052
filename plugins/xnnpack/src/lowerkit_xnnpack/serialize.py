"""Writes a finished graph in the format that ExecuTorch's XnnpackBackend loads."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary

from lowerkit.plugin import Compiled, content_key, example
from lowerkit_xnnpack.fuse import WEIGHTED
from lowerkit_xnnpack.graph import BYTES, UNBOUNDED, Node, in_order

MAX_ARGUMENTS = 4096
_NO_ID = 0xFFFFFFFF
_NOT_INLINE = 0xFFFFFFFFFFFFFFFF
_EXTERNAL_INPUT, _EXTERNAL_OUTPUT = 0x1, 0x2
_DATATYPES = {
    torch.float32: schema.XNNDatatype.xnn_datatype_fp32,
    torch.float16: schema.XNNDatatype.xnn_datatype_fp16,
    torch.bool: schema.XNNDatatype.xnn_datatype_quint8,
    torch.uint8: schema.XNNDatatype.xnn_datatype_quint8,
    torch.int8: schema.XNNDatatype.xnn_datatype_qint8,
}


def serialize(inputs: Sequence[Node], results: Sequence[Node]) -> Compiled:
    # Each output needs a node of its own to write it.
    outputs: list[Node] = []
    for node in results:
        outputs.append(node if node.inputs and node not in outputs else Node("Copy", node.shape, node.dtype, (node,)))
    external = {node: index for index, node in enumerate([*inputs, *outputs])}
    ids = {node: index for index, node in enumerate(in_order(outputs))}
    packings = {node.inputs[1]: _packing(node) for node in ids if node.kind in WEIGHTED}

    named_data, values = {}, []
    constants = [schema.ConstantDataOffset(0, 0)]  # Index 0 stands for no data.
    for node, index in ids.items():
        if node.data is not None:
            data = node.data.contiguous()
            key = content_key(data) + packings.get(node, "")
            named_data[key] = data
            constants.append(schema.ConstantDataOffset(_NOT_INLINE, data.nbytes, key))
        tensor = schema.XNNTensorValue(
            datatype=_DATATYPES[node.dtype],
            num_dims=len(node.shape),
            dims=[example(size) for size in node.shape],
            constant_buffer_idx=0 if node.data is None else len(constants) - 1,
            external_id=external.get(node, _NO_ID),
            flags=0 if node not in external else _EXTERNAL_INPUT if node.kind == "Input" else _EXTERNAL_OUTPUT,
            id_out=index,
        )
        if node.dtype in BYTES:
            tensor = schema.XNNQuantizedTensorValue(tensor, schema.PerTensorQuant(scale=1.0, zero_point=0))
        values.append(schema.XValue(tensor))

    graph = schema.XNNGraph(
        version="0",
        xnodes=[_xnode(node, ids) for node in ids if node.inputs],
        xvalues=values,
        num_externs=len(external),
        input_ids=[ids[node] for node in inputs if node in ids],
        output_ids=[ids[node] for node in outputs],
        constant_data=constants,
    )
    transposes = sum(node.kind == "StaticTranspose" for node in ids)
    return Compiled(serialize_xnnpack_binary(graph, bytearray()), named_data=named_data, transposes=transposes)


def _xnode(node: Node, ids: dict[Node, int]) -> Any:
    """The schema's nodes list their inputs in order, then their output. What a node does not set is 0."""
    kind = getattr(schema, f"XNN{node.kind}")
    names = [field.name for field in dataclasses.fields(kind)]
    slots = [name for name in names if name.endswith("_id") and name != "output_id"]
    given = {
        **dict.fromkeys(slots, _NO_ID),
        **dict(zip(slots, map(ids.__getitem__, node.inputs), strict=False)),
        "output_id": ids[node],
        "num_dims": len(node.shape),
        **node.params,
    }
    bounds = None if node.bounds == UNBOUNDED else schema.OutputMinMax(*map(_number, node.bounds))
    return schema.XNode(kind(**{name: _number(given.get(name, 0)) for name in names}), 0, bounds)


def _packing(node: Node) -> str:
    """The runtime's weight cache finds packed weights by key, so equal bytes packed differently need two keys."""
    return hashlib.sha256(repr((node.kind, node.inputs[1].shape, node.params)).encode()).hexdigest()[:8]


def _number(value: Any) -> Any:
    """The serializer goes through JSON, which has no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
