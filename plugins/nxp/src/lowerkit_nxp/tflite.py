"""Writes a finished graph as the int8 TensorFlow Lite model that Neutron's converter takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from lowerkit.plugin import Stored, in_order, qparams_of
from lowerkit_nxp.graph import TfliteGraph

# A flatbuffer ends at 2 GB, and the rest of the model needs room too.
MAX_WEIGHT_BYTES = 2**31 - 2**26
ALIGNMENT = 16
# Each operator has here the name of its options, and the version that brought its int8 kernel.
_OPERATORS = {
    "ABS": ("", 2),
    "ADD": ("Add", 2),
    "AVERAGE_POOL_2D": ("Pool2D", 2),
    "BATCH_MATMUL": ("BatchMatMul", 2),
    "CONCATENATION": ("Concatenation", 2),
    "CONV_2D": ("Conv2D", 3),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", 3),
    "EXP": ("", 2),
    "HARD_SWISH": ("", 1),
    "LEAKY_RELU": ("LeakyRelu", 2),
    "LOG": ("", 2),
    "LOGISTIC": ("", 2),
    "MAXIMUM": ("", 2),
    "MAX_POOL_2D": ("Pool2D", 2),
    "MEAN": ("Reducer", 2),
    "MINIMUM": ("", 2),
    "MIRROR_PAD": ("MirrorPad", 2),
    "MUL": ("Mul", 2),
    "PAD": ("", 2),
    "PADV2": ("", 2),
    "PRELU": ("", 1),
    "REDUCE_MAX": ("Reducer", 2),
    "REDUCE_MIN": ("Reducer", 2),
    "RELU": ("", 2),
    "RELU6": ("", 2),
    "RESHAPE": ("", 1),
    "RESIZE_BILINEAR": ("ResizeBilinear", 3),
    "RESIZE_NEAREST_NEIGHBOR": ("ResizeNearestNeighbor", 2),
    "RSQRT": ("", 2),
    "SLICE": ("", 2),
    "SOFTMAX": ("Softmax", 2),
    "SUB": ("Sub", 2),
    "SUM": ("Reducer", 2),
    "TANH": ("", 2),
    "TRANSPOSE": ("", 2),
    "TRANSPOSE_CONV": ("TransposeConv", 3),
}


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    def Pack(self, builder: Any) -> int:
        """The schema asks for aligned data, and its Python writer does not see to that."""
        builder.Prep(ALIGNMENT, len(self.data))
        return super().Pack(builder)


def serialize(inputs: Sequence[Stored], outputs: Sequence[Stored]) -> bytes:
    nodes = list(dict.fromkeys([*inputs, *in_order(outputs)]))
    operands = {node: (*node.inputs, *_make_extra_operands(node)) for node in nodes if node.inputs}
    ids = {
        node: index for index, node in enumerate(dict.fromkeys([*nodes, *(x for xs in operands.values() for x in xs)]))
    }
    names = name_tensors(inputs, outputs)
    kinds = sorted({node.kind for node in operands})
    buffers: dict[bytes, int] = {}

    def tensor(node: Stored) -> Any:
        data = None if node.data is None else node.data.contiguous().numpy().tobytes()
        is_int32 = node.data is not None and node.data.dtype == torch.int32
        return schema.TensorT(
            shape=list(node.shape),
            type=schema.TensorType.INT32 if is_int32 else schema.TensorType.INT8,
            buffer=0 if data is None else buffers.setdefault(data, len(buffers) + 1),
            name=names.get(node, f"constant{ids[node]}"),
            quantization=None if is_int32 and node.scales is None else _quantization(node),
        )

    graph = schema.SubGraphT(
        tensors=list(map(tensor, ids)),
        inputs=[ids[node] for node in inputs],
        outputs=[ids[node] for node in outputs],
        operators=[
            schema.OperatorT(kinds.index(node.kind), [ids[x] for x in given], [ids[node]], *_options(node))
            for node, given in operands.items()
        ],
    )
    stored = [schema.BufferT(), *(_AlignedBuffer(np.frombuffer(data, np.uint8)) for data in buffers)]
    return packed(schema.ModelT(3, list(map(_code, kinds)), [graph], "lowerkit", stored))


def name_tensors(inputs: Sequence[Stored], outputs: Sequence[Stored]) -> dict[Stored, str]:
    """Return the name that each node's tensor has in the model."""
    nodes = dict.fromkeys([*inputs, *in_order(outputs)])
    return {node: f"{node.kind.lower()}{index}" for index, node in enumerate(nodes)}


def packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _make_extra_operands(node: Stored) -> list[Stored]:
    """Return the operand in which TensorFlow Lite wants the permutation of a transpose, or the shape of a reshape."""
    if node.kind not in (TfliteGraph.TRANSPOSE, TfliteGraph.RESHAPE):
        return []
    numbers = torch.tensor(node.params.get("perm", node.shape), dtype=torch.int32)
    return [replace(node, kind="Constant", shape=(len(numbers),), inputs=(), data=numbers)]


def _quantization(node: Stored) -> Any:
    if node.scales is None:
        return schema.QuantizationParametersT(scale=[qparams_of(node).scale], zeroPoint=[qparams_of(node).zero_point])
    return schema.QuantizationParametersT(
        scale=node.scales.numpy(),
        zeroPoint=np.zeros(len(node.scales), np.int64),
        quantizedDimension=node.params.get("channels", 0),
    )


def _options(node: Stored) -> tuple[int, Any]:
    if not (name := _OPERATORS[node.kind][0]):
        return schema.BuiltinOptions.NONE, None
    return getattr(schema.BuiltinOptions, f"{name}Options"), getattr(schema, f"{name}OptionsT")(**node.params)


def _code(kind: str) -> Any:
    code = getattr(schema.BuiltinOperator, kind)
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=_OPERATORS[kind][1])
