"""The plugin's answers to the core."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from lowerkit.plugin import (
    BackendInfo,
    Claim,
    Compiled,
    Decline,
    FormatPass,
    Formats,
    HostRunner,
    Op,
    Partition,
    Quantizer,
    hookimpl,
)
from lowerkit_xnnpack.fuse import fuse
from lowerkit_xnnpack.graph import MAX_RANK, Graph
from lowerkit_xnnpack.integers import in_integers
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.serialize import MAX_ARGUMENTS, serialize


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("xnnpack", delegate_id="XnnpackBackend", max_rank=MAX_RANK)


@hookimpl
def lowerkit_ops_to_preserve() -> list[Op]:
    return rule.ops_to_preserve


@hookimpl
def lowerkit_quantizer() -> Quantizer:
    return Quantizer(("int8", "int8-dynamic", "int4"), rule.int8_role)


@hookimpl
def lowerkit_format_passes() -> list[FormatPass]:
    return [rule.infer_formats]


@hookimpl
def lowerkit_op_support(node: Node, formats: Formats) -> Claim | Decline:
    return rule.support(node, formats)


@hookimpl
def lowerkit_compile(partitions: Mapping[str, Sequence[Partition]]) -> dict[str, list[Compiled | Decline]]:
    return {method: [_compile(partition) for partition in listed] for method, listed in partitions.items()}


@hookimpl
def lowerkit_runner() -> HostRunner:
    return HostRunner()


def _compile(partition: Partition) -> Compiled | Decline:
    if len(partition.inputs) + len(partition.outputs) > MAX_ARGUMENTS:
        return Decline(f"its partition has over {MAX_ARGUMENTS} inputs and outputs, which the runtime refuses")
    graph = Graph()
    outputs = [value.node for value in rule.emit(partition, graph)]
    return serialize(graph.inputs, in_integers(fuse(outputs)))
