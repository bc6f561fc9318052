"""The plugin's answers to the core.

coremltools takes seconds to import, so a hook imports what needs it only when it is called to work on a model.
`lowerkit backends` does without.
"""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from lowerkit.plugin import (
    DEQUANTIZE,
    QUANTIZE,
    BackendInfo,
    Blob,
    Claim,
    Compiled,
    Decline,
    GraphPass,
    HostRunner,
    Int8,
    Op,
    Partition,
    QParams,
    Quantizer,
    Simulation,
    hookimpl,
    reduce_ranks,
)
from lowerkit_coreml.host import require_coremltools
from lowerkit_coreml.options import CoreMLOptions

DELEGATE_ID = "CoreMLBackend"

# This comes before any hook imports coremltools, whose own errors would not name the cause.
require_coremltools()


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("coreml", DELEGATE_ID, CoreMLOptions)


@hookimpl
def lowerkit_enumerated_sizes(options: CoreMLOptions) -> Mapping[tuple[str, ...], Sequence[tuple[int, ...]]]:
    return options.enumerated_shapes


@hookimpl
def lowerkit_ops_to_preserve() -> list[Op]:
    """Ask for every op that has a rule, but for the views. They alias their operand, so the core would refuse."""
    from lowerkit_coreml.ops import rule

    return [op for op in rule.ops if not op.is_view]


@hookimpl
def lowerkit_graph_passes() -> list[GraphPass]:
    from lowerkit_coreml.graph import MAX_RANK

    return [reduce_ranks(MAX_RANK)]


@hookimpl
def lowerkit_quantizer(options: CoreMLOptions) -> Quantizer:
    float16 = ("fp16",) if options.precision == "float16" else ()
    scale_dtype = torch.float16 if float16 else torch.float32
    return Quantizer(("int8", "int8-dynamic", "int4", *float16), _find_int8_role, int4_scale_dtype=scale_dtype)


@hookimpl
def lowerkit_op_support(node: Node, options: CoreMLOptions) -> Claim | Decline:
    from lowerkit_coreml import integers
    from lowerkit_coreml.graph import MilGraph
    from lowerkit_coreml.ops import rule

    answer = rule.support(node, {}, lambda: MilGraph(options.precision, options.newest_target))
    if isinstance(answer, Claim) and node.target is QUANTIZE:  # int8 cannot cross the border.
        paired = all(user.target is DEQUANTIZE and user.args[1:] == node.args[1:] for user in node.users)
        return Claim((node, *node.users)) if paired else Decline("Core ML cannot return int8", kind="conversion")
    if isinstance(answer, Decline):
        return answer
    return integers.decline_if_too_wide(node) or answer


@hookimpl
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: CoreMLOptions, runtime: tuple[int, int]
) -> Mapping[str, Sequence[Compiled | Decline]]:
    from lowerkit_coreml.compile import compile_partitions

    return compile_partitions(partitions, options, runtime)


@hookimpl
def lowerkit_runner() -> HostRunner:
    """On macOS the runtime has the real delegate, and the core uses that."""
    return HostRunner({DELEGATE_ID: _simulate})


def _find_int8_role(node: Node) -> Int8 | QParams | None:
    from lowerkit_coreml.ops import rule

    return rule.int8_role(node)


def _simulate(blob: Blob) -> Simulation:
    from lowerkit_coreml import simulator

    return simulator.load(blob)
