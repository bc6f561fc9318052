"""The plugin's answers to the core."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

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
    in_order,
)
from lowerkit_nxp import memory, payload, sdk, simulator, tflite
from lowerkit_nxp.graph import MAX_RANK, Graph
from lowerkit_nxp.ops import rule
from lowerkit_nxp.options import Options
from lowerkit_nxp.targets import TARGETS


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("nxp", delegate_id="NeutronBackend", options=Options, max_rank=MAX_RANK)


@hookimpl
def lowerkit_ops_to_preserve() -> list[Op]:
    return rule.ops_to_preserve


@hookimpl
def lowerkit_quantizer(options: Options) -> Quantizer:
    return rule.quantizer(_builder(options))


@hookimpl
def lowerkit_format_passes() -> list[FormatPass]:
    return [rule.infer_formats]


@hookimpl
def lowerkit_op_support(node: Node, formats: Formats, options: Options) -> Claim | Decline:
    return rule.support(node, formats, _builder(options))


@hookimpl
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: Options
) -> dict[str, list[Compiled | Decline]]:
    return {method: [_compile(partition, options) for partition in listed] for method, listed in partitions.items()}


@hookimpl
def lowerkit_runner() -> HostRunner:
    return HostRunner({simulator.DELEGATE_ID: simulator.load})


def _builder(options: Options) -> Callable[[], Graph]:
    return partial(Graph, TARGETS[options.target])


def _compile(partition: Partition, options: Options) -> Compiled | Decline:
    graph = _builder(options)()
    outputs = graph.own_nodes(rule.emit(partition, graph))
    nodes = list(in_order(outputs))
    weight_bytes = sum(node.data.nbytes for node in nodes if node.data is not None)
    if all(not node.inputs or node.kind == Graph.RESHAPE for node in nodes):
        return Decline("its partition would compute nothing, and Neutron's converter rejects an empty graph")
    if max(len(graph.inputs), len(outputs)) > payload.MAX_TENSORS:
        return Decline(
            f"its partition has over {payload.MAX_TENSORS} inputs or outputs, which the runtime cannot count"
        )
    if weight_bytes > tflite.MAX_WEIGHT_BYTES:
        return Decline(f"its partition has {weight_bytes / 1e9:.1f} GB of weights, and a TFLite model holds 2 GB")

    model = tflite.serialize(graph.inputs, outputs)
    simulated = Compiled(
        model,
        compile_specs={"target": options.target.encode()},
        transposes=sum(node.kind == Graph.TRANSPOSE for node in nodes),
        weight_bytes=weight_bytes,
        arena_bytes=memory.arena_bytes(nodes, outputs),
        artifacts={".tflite": model},
        delegate_id=simulator.DELEGATE_ID,
    )
    if not options.uses_sdk:
        why = "sdk='off'" if options.sdk == "off" else sdk.MISSING
        return replace(simulated, simulation_only=f"no device can run its Neutron partitions, since {why}")
    try:
        device = payload.from_converted(sdk.convert(model, options.target, options.sdk_seconds), len(graph.inputs))
    except sdk.NotConverted as refusal:
        return Decline(f"NXP's converter did not take its partition: {refusal}")
    return replace(
        simulated, payload=device.data, arena_bytes=device.scratch_bytes, delegate_id=None, stand_in=simulated
    )
