"""Finds the faults that an earlier release left in a .pte, for which it must be lowered again.

The first release stored every XNNPACK constant as named data. That is right on the runtime of the Python wheel, but
not with XNNPACK's weight cache, which ExecuTorch's Android and Apple builds have.
"""

from collections.abc import Iterator
from subprocess import CalledProcessError
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.runtime import reading

_XNNPACK = "XnnpackBackend"
# XNNPACK copies these operands while it loads. It reads the others in place.
_PACKED = ("filter_id", "bias_id")


def is_safe_with_weight_cache(contents: reading.Contents) -> bool:
    """Return whether lowerkit's plugin wrote the file for the weight cache. Of other writers nothing is known."""
    return contents.revision >= 1 and contents.delegates.get(_XNNPACK) == "xnnpack"


def describe_faults(data: bytes, contents: reading.Contents, name: str) -> list[str]:
    """Return a message for the user if the file has such a fault. `name` is what to call the file in it."""
    if contents.revision >= 1 or contents.delegates.get(_XNNPACK) != "xnnpack":
        return []
    from lowerkit.upstream.xnnpack import read_graph  # It takes a second to import, and few files need it.

    try:
        graphs = map(read_graph, reading.payloads(data, _XNNPACK))
        fault = next((fault for graph in graphs for fault in _find_faults(graph)), None)
    except (CalledProcessError, ValueError, LookupError) as error:
        raise LowerkitError(f"{name} is a damaged or truncated .pte") from error
    if fault is None:
        return []
    return [
        f"{name} must be lowered again before it ships: an earlier lowerkit wrote it, and {fault}. It runs here, but "
        "may crash or give wrong results on a phone, since Android and Apple builds have XNNPACK's weight cache on"
    ]


def _find_faults(graph: dict[str, Any]) -> Iterator[str]:
    values = [value["xvalue_union"].get("tensor_value", value["xvalue_union"]) for value in graph["xvalues"]]
    constants = {value["id_out"]: value for value in values if value["constant_buffer_idx"]}
    # For the digest of a weight and the key of a bias, this tells how the first layer with them packs them.
    packings: dict[tuple[str, str], object] = {}

    def find_key(value_id: int) -> str:
        if value_id not in constants:
            return ""
        return graph["constant_data"][constants[value_id]["constant_buffer_idx"]]["named_key"]

    for node in graph["xnodes"]:
        kind, fields = node["xnode_union_type"], node["xnode_union"]
        packed = ("input2_id",) if kind == "XNNBatchMatrixMultiply" else _PACKED
        operands = [value for field, value in fields.items() if field.endswith("_id") and field not in packed]
        if any(operand in constants for operand in operands):
            yield "it reads a constant that the runtime frees after loading"
        if "filter_id" in fields:
            weight = find_key(fields["filter_id"])
            strides = (fields["subsampling_height"], fields["subsampling_width"]) if "Transpose" in kind else None
            if packings.setdefault((weight[:64], find_key(fields["bias_id"])), (weight, strides)) != (weight, strides):
                yield "it has a weight that two layers pack differently, which the runtime confuses"
    if any(value["datatype"] == "xnn_datatype_fp16" for value in constants.values()):
        yield "it has float16 weights that cannot be loaded on a CPU without float16"
