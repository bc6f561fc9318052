"""The plugin's answers to the core."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.fx import Node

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
    Tuner,
    constant,
    hookimpl,
    narrow_kv_cache,
    reduce_ranks,
)
from lowerkit_xnnpack import tune
from lowerkit_xnnpack.cached_attention import share_work_of_masks
from lowerkit_xnnpack.float16 import use_float16
from lowerkit_xnnpack.fuse import fuse
from lowerkit_xnnpack.graph import MAX_RANK, Graph
from lowerkit_xnnpack.integers import protect_added_dims, use_integer_kernels
from lowerkit_xnnpack.long_sums import LONGEST_SUM
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.options import Options
from lowerkit_xnnpack.scale_and_shift import join_scale_and_shift
from lowerkit_xnnpack.serialize import DELEGATE_ID, MAX_ARGUMENTS, serialize
from lowerkit_xnnpack.weights import compress_weights


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("xnnpack", DELEGATE_ID, Options, takes_sizes_from_data=True)


@hookimpl
def lowerkit_ops_to_preserve() -> list[Op]:
    return rule.ops_to_preserve


@hookimpl
def lowerkit_graph_passes() -> list[GraphPass]:
    return [reduce_ranks(MAX_RANK), narrow_kv_cache, share_work_of_masks]


@hookimpl
def lowerkit_quantizer() -> Quantizer:
    return Quantizer(("int8", "int8-dynamic", "int4", "fp16"), rule.int8_role, longest_float16_sum=LONGEST_SUM)


@hookimpl
def lowerkit_format_passes() -> list[FormatPass]:
    return [rule.infer_formats]


@hookimpl
def lowerkit_op_support(node: Node, formats: Formats, options: Options) -> Claim | Decline:
    answer = rule.support(node, formats)
    # Tuning may find the portable kernel faster, but that needs its tensors contiguous.
    may_fall_back = options.tune and isinstance(answer, Claim) and node not in formats
    if may_fall_back and (reason := tune.why_portable(node, Tuner(options.threads))):
        return Decline(reason)
    return answer


@hookimpl
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: Options
) -> dict[str, list[Compiled | Decline]]:
    nodes = (node for listed in partitions.values() for partition in listed for node in partition.nodes)
    size = sum(data.nbytes for node in nodes for x in node.all_input_nodes if (data := constant(x)) is not None)
    return {method: [_compile(one, options, size) for one in listed] for method, listed in partitions.items()}


@hookimpl
def lowerkit_runner() -> HostRunner:
    return HostRunner()


def _compile(partition: Partition, options: Options, weight_bytes: int) -> Compiled | Decline:
    if len(partition.inputs) + len(partition.outputs) > MAX_ARGUMENTS:
        return Decline(f"its partition has over {MAX_ARGUMENTS} inputs and outputs, which the runtime refuses")
    tuner = Tuner(options.threads, weight_bytes) if options.tune else None
    graph = Graph(partial(tune.choose, tuner) if tuner else None, partition.in_float16)
    outputs = fuse([value.node for value in rule.emit(partition, graph)])
    outputs = use_integer_kernels(outputs)
    outputs, notes = compress_weights(outputs)
    protect_added_dims(outputs)
    if tuner:
        outputs = tune.tune_layers(outputs, tuner, options.max_growth)
    outputs, float16_notes = use_float16(join_scale_and_shift(outputs))
    return replace(
        serialize(graph.inputs, outputs),
        computes_in=torch.float16 if partition.in_float16 else None,
        notes=[*notes, *float16_notes],
        choices=tuner.choices if tuner else (),
    )
