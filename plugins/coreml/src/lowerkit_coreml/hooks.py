"""The plugin's answers to the core."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from lowerkit.plugin import (
    DEQUANTIZE,
    QUANTIZE,
    BackendInfo,
    Claim,
    Compiled,
    Decline,
    GraphPass,
    HostRunner,
    Op,
    Partition,
    Quantizer,
    hookimpl,
    reduce_ranks,
)
from lowerkit_coreml import integers, simulator
from lowerkit_coreml.compile import compile_partitions
from lowerkit_coreml.graph import MAX_RANK, Graph
from lowerkit_coreml.ops import rule
from lowerkit_coreml.options import Options

DELEGATE_ID = "CoreMLBackend"


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("coreml", DELEGATE_ID, Options)


@hookimpl
def lowerkit_enumerated_sizes(options: Options) -> Mapping[tuple[str, ...], Sequence[tuple[int, ...]]]:
    return options.enumerated_shapes


@hookimpl
def lowerkit_ops_to_preserve() -> list[Op]:
    """Ask for every op that has a rule, but for the views. They alias their operand, so the core would refuse."""
    return [op for op in rule.ops if not op.is_view]


@hookimpl
def lowerkit_graph_passes() -> list[GraphPass]:
    return [reduce_ranks(MAX_RANK)]


@hookimpl
def lowerkit_quantizer(options: Options) -> Quantizer:
    float16 = ("fp16",) if options.precision == "float16" else ()
    return Quantizer(("int8", "int8-dynamic", "int4", *float16), rule.int8_role)


@hookimpl
def lowerkit_op_support(node: Node, options: Options) -> Claim | Decline:
    answer = rule.support(node, {}, lambda: Graph(options.precision, options.newest_target))
    if isinstance(answer, Claim) and node.target is QUANTIZE:  # int8 cannot cross the border.
        paired = all(user.target is DEQUANTIZE and user.args[1:] == node.args[1:] for user in node.users)
        return Claim((node, *node.users)) if paired else Decline("Core ML cannot return int8")
    if isinstance(answer, Decline):
        return answer
    return integers.decline_if_too_wide(node) or answer


@hookimpl
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: Options
) -> Mapping[str, Sequence[Compiled | Decline]]:
    return compile_partitions(partitions, options)


@hookimpl
def lowerkit_runner() -> HostRunner:
    """On macOS the runtime has the real delegate, and the core uses that."""
    return HostRunner({DELEGATE_ID: simulator.load})
