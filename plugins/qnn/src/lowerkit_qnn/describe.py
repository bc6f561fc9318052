"""Writes a graph as the plain tuples and arrays from which the worker builds QNN's own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowerkit.plugin import Stored, example, in_order

# A parameter of whole numbers is unsigned, unless it is one of these.
_SIGNED = {("Gather", "axis"), ("StridedSlice", "ranges")}


class PlainGraph(NamedTuple):
    # Each has its name, its role, its dtype, its shape, how it is quantized, and its data.
    tensors: list[tuple[str, str, str, tuple[int, ...], dict[str, Any], Any]]
    # Each has its kind, the names of its inputs and of its result, and its parameters.
    ops: list[tuple[str, list[str], str, dict[str, Any]]]


def describe_graph(inputs: Sequence[Stored], outputs: Sequence[Stored]) -> PlainGraph:
    """Describe a graph, which must read each of its inputs, and write each output with an op of its own.

    The delegate sorts its inputs by the numbers in their names, and takes its outputs in the order of their ops.
    """
    nodes = list(in_order(outputs))
    names = {node: f"t{index}" for index, node in enumerate(nodes)}
    names |= {node: f"input_{index}_x" for index, node in enumerate(inputs)}
    names |= {node: f"output_{index}" for index, node in enumerate(outputs)}
    tensors = []
    for node in nodes:
        if node.data is not None:
            tensors.append(_describe_tensor(node, names, "constant", node.data.detach().contiguous().numpy()))
        else:
            tensors.append(_describe_tensor(node, names, "output" if node in outputs else _find_role(node)))
    last = [node for node in nodes if node.inputs and node not in outputs]
    return PlainGraph(tensors, [_describe_call(node, names) for node in (*last, *outputs)])


def describe_op(node: Stored) -> PlainGraph:
    """Describe one op for the validator. Equal ops get equal descriptions, since no data is in them."""
    names = {one: f"t{index}" for index, one in enumerate((node, *node.inputs))}
    tensors = [_describe_tensor(one, names, "result" if one.data is None else "constant") for one in names]
    return PlainGraph(tensors, [_describe_call(node, names)])


def _find_role(node: Stored) -> str:
    return "result" if node.inputs else "input"


def _describe_tensor(node: Stored, names: Mapping[Stored, str], role: str, data: Any = None) -> Any:
    """QNN has no tensor without dims, so a single number gets one."""
    dtype = str(node.dtype).removeprefix("torch.")
    encoding: dict[str, Any] = {}
    if node.qparams:  # Most of the NPU's ops take only unsigned activations. QNN adds its offset.
        least, _ = node.qparams.limits
        dtype, encoding = f"u{dtype}", {"scale": node.qparams.scale, "offset": least - node.qparams.zero_point}
        data = None if data is None else (data.astype(np.int32) - least).astype(dtype)
    elif node.scales is not None and not node.dtype.is_floating_point:
        encoding = {"axis": node.params["axis"], "scales": node.scales.tolist()}
    return names[node], role, dtype, tuple(map(example, node.shape)) or (1,), encoding, data


def _describe_call(node: Stored, names: Mapping[Stored, str]) -> Any:
    params: dict[str, Any] = {}
    for name, value in node.params.items():
        array = np.asarray(value)
        whole = np.int32 if (node.kind, name) in _SIGNED else np.uint32
        params[name] = array.astype({"b": np.bool_, "f": np.float32}.get(array.dtype.kind, whole))
    return node.kind, [names[x] for x in node.inputs], names[node], params
