"""The plugin's answers to the core.

What writes a payload imports ExecuTorch's compiler, so it is imported only when it is needed.
`lowerkit backends` does without.
"""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from lowerkit.plugin import (
    BackendInfo,
    Claim,
    Compiled,
    Decline,
    Device,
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
    read_kv_cache_in_place,
    reduce_ranks,
)
from lowerkit_xnnpack.cached_attention import share_work_of_masks
from lowerkit_xnnpack.graph import DELEGATE_ID, MAX_RANK
from lowerkit_xnnpack.long_sums import LONGEST_SUM
from lowerkit_xnnpack.ops import rule
from lowerkit_xnnpack.options import XnnpackOptions
from lowerkit_xnnpack.rotary import shorten_rotary_embeddings


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("xnnpack", DELEGATE_ID, XnnpackOptions, takes_sizes_from_data=True, copies_weights=True)


@hookimpl
def lowerkit_ops_to_preserve() -> list[Op]:
    return rule.ops_to_preserve


@hookimpl
def lowerkit_graph_passes() -> list[GraphPass]:
    for_decoding = [narrow_kv_cache, shorten_rotary_embeddings, share_work_of_masks, read_kv_cache_in_place]
    return [reduce_ranks(MAX_RANK), *for_decoding]


@hookimpl
def lowerkit_quantizer() -> Quantizer:
    modes = ("int8", "int8-dynamic", "int4", "fp16")
    return Quantizer(
        modes, rule.int8_role, longest_float16_sum=LONGEST_SUM, int4_scale_dtype=torch.bfloat16, looks_up_sigmoids=True
    )


@hookimpl
def lowerkit_format_passes() -> list[FormatPass]:
    return [rule.infer_formats]


@hookimpl
def lowerkit_op_support(node: Node, formats: Formats, options: XnnpackOptions, device: Device) -> Claim | Decline:
    answer = rule.support(node, formats)
    # Tuning may find the portable kernel faster, but that needs its tensors contiguous.
    if options.tune and isinstance(answer, Claim) and node not in formats:
        from lowerkit_xnnpack.tune import why_portable

        if reason := why_portable(node, Tuner(options.threads, device=device)):
            return Decline(reason, kind="no_gain")
    return answer


@hookimpl
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: XnnpackOptions, device: Device, runtime: tuple[int, int]
) -> dict[str, list[Compiled | Decline]]:
    from lowerkit_xnnpack.compile import compile_partition

    nodes = (node for listed in partitions.values() for partition in listed for node in partition.nodes)
    size = sum(data.nbytes for node in nodes for x in node.all_input_nodes if (data := constant(x)) is not None)
    return {
        method: [compile_partition(one, options, size, device, runtime) for one in listed]
        for method, listed in partitions.items()
    }


@hookimpl
def lowerkit_runner() -> HostRunner:
    return HostRunner()
