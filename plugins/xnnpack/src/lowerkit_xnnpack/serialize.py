"""Writes a finished graph in the format that ExecuTorch's XnnpackBackend loads.

Nodes and values go to ExecuTorch's serializer as the dicts that it would turn them into. Given a dataclass, it looks up
all type hints of the class again for each field, which is a tenth of the time that a small model takes to lower.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary

from lowerkit.plugin import UNBOUNDED, Compiled, Stored, example, in_order, own_outputs, qparams_of
from lowerkit_xnnpack.constants import Constants
from lowerkit_xnnpack.fuse import WEIGHTED
from lowerkit_xnnpack.graph import FLOATS

MAX_ARGUMENTS = 4096
_NO_ID = 0xFFFFFFFF
# A value has this flag if the delegate call takes it.
_EXTERNAL_INPUT = 0x1
# A value has this flag if the delegate call returns it.
_EXTERNAL_OUTPUT = 0x2
_DATATYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bool: "quint8",
    torch.uint8: "quint8",
    torch.int8: "qint8",
    torch.int32: "qint32",
}


def serialize(inputs: Sequence[Stored], results: Sequence[Stored]) -> Compiled:
    """Return the payload and the constants of the graph that computes `results` from `inputs`."""
    outputs = own_outputs(results, "Copy")
    constants = Constants(outputs, free_arguments=MAX_ARGUMENTS - len(inputs) - len(outputs))
    inputs, outputs = [*inputs, *constants.arguments], constants.outputs
    external = {node: index for index, node in enumerate([*inputs, *outputs])}
    ids = {node: index for index, node in enumerate(in_order(outputs))}

    values = []
    # XNNPACK plans its memory again in every call if an operand and a result of different sizes have one address. It
    # keeps the address of a weight that has been freed, and its workspace may come to start there. The first of the
    # largest tensors is put at that start, so the results of layers come last.
    for node in sorted(ids, key=lambda node: node.kind in WEIGHTED):
        index = ids[node]
        datatype, quantization = _describe_type(node, constants.store_scales)
        tensor = schema.XNNTensorValue(
            datatype=getattr(schema.XNNDatatype, f"xnn_datatype_{datatype}"),
            num_dims=len(node.shape),
            dims=[example(size) for size in node.shape],
            constant_buffer_idx=0 if node.data is None else constants.store(node),
            external_id=external.get(node, _NO_ID),
            flags=_external_flag(node) if node in external else 0,
            id_out=index,
        )
        values.append(_xvalue(tensor, quantization))

    graph = schema.XNNGraph(
        version="0",
        xnodes=[_xnode(node, ids) for node in ids if node.inputs],
        xvalues=values,
        num_externs=len(external),
        input_ids=[ids[node] for node in inputs if node in ids],
        output_ids=[ids[node] for node in outputs],
        constant_data=[vars(entry) for entry in constants.table],
    )
    return Compiled(
        serialize_xnnpack_binary(graph, constants.payload),
        named_data=constants.named_data,
        transposes=sum(node.kind == "StaticTranspose" for node in ids),
        constant_inputs=list(constants.arguments.values()),
        reads_payload_after_loading=constants.reads_payload,
    )


def _external_flag(node: Stored) -> int:
    return _EXTERNAL_INPUT if node.kind == "Input" else _EXTERNAL_OUTPUT


def _describe_type(node: Stored, store_scales: Callable[[torch.Tensor], int]) -> tuple[str, Any]:
    """Return XNNPACK's name for the node's datatype, and its quantization."""
    if node.kind == "RoundRows":
        return "qdint8", schema.PerTokenDynamicQuant(num_nonbatch_dims=1)
    if node.dtype in FLOATS:
        return _DATATYPES[node.dtype], None
    if node.scales is None:
        qparams = qparams_of(node)
        return _DATATYPES[node.dtype], schema.PerTensorQuant(qparams.scale, qparams.zero_point)

    scales = {
        "scale": [],
        "channel_dim": 0,
        "scale_buffer_idx": store_scales(node.scales),
        "num_scales": node.scales.numel(),
    }
    if node.scales.dim() == 2:
        group_size = example(node.shape[1]) // node.scales.shape[1]
        return "qbint4", schema.PerChannelGroupQuant(group_size=group_size, **scales)
    return "qcint8" if node.dtype == torch.int8 else "qcint32", schema.PerChannelQuant(**scales)


def _xvalue(tensor: Any, quantization: Any) -> dict[str, Any]:
    """Return the tensor in the schema's form."""
    if quantization is None:
        return _union("xvalue_union", tensor)
    quantized = {"tensor_value": vars(tensor), **_union("quant_params", quantization)}
    return {"xvalue_union_type": "XNNQuantizedTensorValue", "xvalue_union": quantized}


def _xnode(node: Stored, ids: dict[Stored, int]) -> dict[str, Any]:
    """Return the node in the schema's form.

    The schema's nodes list their inputs in order, then their output. What a node does not set is 0.
    """
    kind = schema.XNNConvert if node.kind == "RoundRows" else getattr(schema, f"XNN{node.kind}")
    names = [field.name for field in dataclasses.fields(kind)]
    slots = [name for name in names if name.endswith("_id") and name != "output_id"]
    given = {
        **dict.fromkeys(slots, _NO_ID),
        **dict(zip(slots, map(ids.__getitem__, node.inputs), strict=False)),
        "output_id": ids[node],
        "num_dims": len(node.shape),
        "new_shape": [size if isinstance(size, int) else 0 for size in node.shape],
        **node.params,
    }
    operation = kind(**{name: _number(given.get(name, 0)) for name in names})
    bounds = None if node.bounds == UNBOUNDED else vars(schema.OutputMinMax(*map(_number, node.bounds)))
    return {**_union("xnode_union", operation), "debug_handle": 0, "output_min_max": bounds}


def _union(field: str, member: Any) -> dict[str, Any]:
    """Return the two entries in which FlatBuffers' JSON holds a union: the type of its member, and the member."""
    return {f"{field}_type": type(member).__name__, field: vars(member)}


def _number(value: Any) -> Any:
    """Return an infinity as a string, since the serializer goes through JSON, which has none."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
