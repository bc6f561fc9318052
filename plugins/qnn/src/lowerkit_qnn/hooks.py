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
    FormatPass,
    Formats,
    GraphPass,
    HostRunner,
    Op,
    Partition,
    Quantizer,
    example,
    hookimpl,
    reduce_ranks,
)
from lowerkit_qnn.compile import compile_partitions
from lowerkit_qnn.compiler import open_compiler
from lowerkit_qnn.graph import DELEGATE_ID, MAX_RANK, QnnGraph
from lowerkit_qnn.ops import rule
from lowerkit_qnn.options import QnnOptions


@hookimpl
def lowerkit_backend() -> BackendInfo:
    return BackendInfo("qnn", DELEGATE_ID, QnnOptions, has_fixed_shapes=True, has_wide_norms=True)


@hookimpl
def lowerkit_enumerated_sizes(options: QnnOptions) -> Mapping[tuple[str, ...], Sequence[tuple[int, ...]]]:
    sizes: Mapping[tuple[str, ...], Sequence[tuple[int, ...]]] = options.enumerated_shapes
    return sizes


@hookimpl
def lowerkit_ops_to_preserve(options: QnnOptions) -> list[Op]:
    """This is the first hook of a lowering, so libraries that are missing or unfit are refused here."""
    open_compiler(options.soc)
    return rule.ops_to_preserve


@hookimpl
def lowerkit_graph_passes() -> list[GraphPass]:
    return [reduce_ranks(MAX_RANK)]


@hookimpl
def lowerkit_quantizer() -> Quantizer:
    return Quantizer(("int8", "w8a16", "fp16"), rule.int8_role, looks_up_sigmoids=True)


@hookimpl
def lowerkit_format_passes() -> list[FormatPass]:
    return [rule.infer_formats]


@hookimpl
def lowerkit_op_support(node: Node, formats: Formats, options: QnnOptions) -> Claim | Decline:
    """An op with a dynamic dim is tried at the example's size here, and at each enumerated one when it is compiled."""
    resolve = example if options.enumerated_shapes else None
    answer = rule.support(node, formats, lambda: QnnGraph(open_compiler(options.soc).find_objection, resolve))
    if isinstance(answer, Claim) and node.target is QUANTIZE:  # The NPU holds them unsigned, so none may leave.
        paired = all(user.target is DEQUANTIZE and user.args[1:] == node.args[1:] for user in node.users)
        return (
            Claim((node, *node.users))
            if paired
            else Decline("the NPU cannot return quantized integers", kind="conversion")
        )
    return answer


@hookimpl
def lowerkit_compile(
    partitions: Mapping[str, Sequence[Partition]], options: QnnOptions
) -> dict[str, list[Compiled | Decline]]:
    return compile_partitions(partitions, options)


@hookimpl
def lowerkit_runner() -> HostRunner:
    return HostRunner()
