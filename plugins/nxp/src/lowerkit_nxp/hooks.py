"""The plugin's answers to the core."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch.fx import Node

from lowerkit import LowerkitError
from lowerkit.plugin import (
    BackendInfo,
    Claim,
    Compiled,
    Decline,
    FormatPass,
    Formats,
    GraphPass,
    HostRunner,
    Op,
    Partition,
    Quantizer,
    hookimpl,
    in_order,
    own_outputs,
    reduce_ranks,
)
from lowerkit_nxp import culprits, memory, payload, sdk, simulator, tflite
from lowerkit_nxp.graph import MAX_RANK, TfliteGraph
from lowerkit_nxp.ops import rule
from lowerkit_nxp.options import NxpOptions
from lowerkit_nxp.targets import TARGETS

_REASONS_SHOWN = 5


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("nxp", delegate_id="NeutronBackend", options=NxpOptions)


@hookimpl
def lowerkit_ops_to_preserve() -> list[Op]:
    return rule.ops_to_preserve


@hookimpl
def lowerkit_graph_passes() -> list[GraphPass]:
    return [reduce_ranks(MAX_RANK)]


@hookimpl
def lowerkit_quantizer(options: NxpOptions) -> Quantizer:
    return rule.quantizer(_builder(options))


@hookimpl
def lowerkit_format_passes() -> list[FormatPass]:
    return [rule.infer_formats]


@hookimpl
def lowerkit_op_support(node: Node, formats: Formats, options: NxpOptions) -> Claim | Decline:
    return rule.support(node, formats, _builder(options))


@hookimpl
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: NxpOptions
) -> dict[str, list[Compiled | Decline]]:
    answers = {method: [_compile(partition, options) for partition in listed] for method, listed in partitions.items()}
    compiled = [answer for listed in answers.values() for answer in listed if isinstance(answer, Compiled)]
    if not compiled:
        return answers
    # This is about all partitions together, and the report shows equal sentences once.
    needs = [memory.describe_fit(compiled, TARGETS[options.target], options.fetch_constants_to_sram)]
    return {
        method: [replace(answer, requirements=needs) if isinstance(answer, Compiled) else answer for answer in listed]
        for method, listed in answers.items()
    }


@hookimpl
def lowerkit_check_placement(
    partitions: Mapping[str, Sequence[Partition]], declined: Sequence[str], options: NxpOptions
) -> None:
    if options.sdk != "require" or any(partitions.values()):
        return
    # The converter's reasons come first, since those of the ops around a refused one only follow from them.
    reasons = sorted(declined, key=lambda reason: "NXP's converter" not in reason)
    causes = "".join(f"\n  {reason}" for reason in reasons[:_REASONS_SHOWN])
    if len(reasons) > _REASONS_SHOWN:
        causes += f"\n  and {len(reasons) - _REASONS_SHOWN} more"
    if not reasons:
        causes = " the model has no op, or the backends before nxp took them all."
    raise LowerkitError(
        f"sdk='require', but no op runs on Neutron:{causes}\n"
        "With sdk='auto' the model is lowered all the same, and the report gives the reason for each op."
    )


@hookimpl
def lowerkit_runner() -> HostRunner:
    return HostRunner({simulator.DELEGATE_ID: simulator.load})


def _builder(options: NxpOptions) -> Callable[[], TfliteGraph]:
    return partial(TfliteGraph, TARGETS[options.target])


def _compile(partition: Partition, options: NxpOptions) -> Compiled | Decline:
    graph = _builder(options)()
    outputs = own_outputs([value.node for value in rule.emit(partition, graph)], TfliteGraph.RESHAPE)
    nodes = list(in_order(outputs))
    weight_bytes = sum(node.data.nbytes for node in nodes if node.data is not None)
    if all(not node.inputs or node.kind == TfliteGraph.RESHAPE for node in nodes):
        return Decline(
            "its partition would compute nothing, and Neutron's converter rejects an empty graph", kind="no_gain"
        )
    if max(len(graph.inputs), len(outputs)) > payload.MAX_TENSORS:
        return Decline(
            f"its partition has over {payload.MAX_TENSORS} inputs or outputs, which the runtime cannot count",
            kind="partition",
        )
    if weight_bytes > tflite.MAX_WEIGHT_BYTES:
        return Decline(
            f"its partition has {weight_bytes / 1e9:.1f} GB of weights, and a TFLite model holds 2 GB", kind="partition"
        )

    model = tflite.serialize(graph.inputs, outputs)
    arena_bytes = memory.arena_bytes(nodes, outputs)
    if options.fetch_constants_to_sram:
        arena_bytes += memory.largest_weight_bytes(nodes)
    simulated = Compiled(
        model,
        compile_specs={
            "target": options.target.encode(),
            "fetch_constants_to_sram": str(options.fetch_constants_to_sram).encode(),
        },
        transposes=sum(node.kind == TfliteGraph.TRANSPOSE for node in nodes),
        weight_bytes=weight_bytes,
        arena_bytes=arena_bytes,
        artifacts={".tflite": model},
        delegate_id=simulator.DELEGATE_ID,
    )
    if not options.uses_sdk:
        return _for_simulation(simulated, "sdk='off'" if options.sdk == "off" else sdk.MISSING)
    try:
        device = _convert(options, model, len(graph.inputs))
    except sdk.Unusable as error:
        if options.sdk == "require":
            raise LowerkitError(f"sdk='require', but {error}") from None
        return _for_simulation(simulated, str(error))
    except sdk.NotConverted as refusal:
        at_fault = culprits.find(refusal, partition, graph, outputs, partial(_convert, options))
        return Decline(
            f"with this op in a partition, NXP's converter {refusal}", culprits.add_fused_activations(at_fault)
        )
    return replace(
        simulated,
        payload=device.data,
        weight_bytes=device.weight_bytes,
        arena_bytes=device.scratch_bytes,
        delegate_id=None,
        stand_in=simulated,
    )


def _convert(options: NxpOptions, model: bytes, inputs: int) -> payload.Payload:
    converted = sdk.convert(model, options.target, options.fetch_constants_to_sram, options.sdk_seconds)
    return payload.from_converted(converted, inputs)


def _for_simulation(compiled: Compiled, cause: str) -> Compiled:
    return replace(compiled, simulation_only=f"no device can run its Neutron partitions, since {cause}")
