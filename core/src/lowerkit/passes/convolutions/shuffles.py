"""Folds channel shuffles, as ShuffleNet has them, into the weights of the convolutions that read them.

A convolution can take its input channels in any order. So it is given them as they lie in the tensors that they came
from, and neither the shuffle nor the splits and concatenations that lead from it to the layer are computed.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.passes.context import PassContext
from lowerkit.passes.convolutions.linear_maps import find_convolutions, is_in_plain_float32, shape_of, with_channels
from lowerkit.passes.simplify import VIEWS

aten = torch.ops.aten
_ACTIVATIONS = ("gelu", "hardswish", "hardtanh", "leaky_relu", "relu", "silu")

# A channel is known by the tensor that it comes from, and by its place there.
_Channel: TypeAlias = tuple[Node, int]


def fold_channel_shuffles(method: MethodGraph, context: PassContext) -> None:
    """Have convolutions read around the shuffles that nothing else needs. The ops that this bypasses are left dead."""
    if context.is_quantizing:  # With narrow numbers, the short slices cost more than the shuffles.
        return
    layers = set(filter(is_in_plain_float32, find_convolutions(method)))
    for graph in method.graphs() if layers else ():
        avoidable = _find_avoidable_moves(graph, layers)
        channels: dict[Node, list[_Channel]] = {}
        for node in avoidable:
            channels[node] = _trace_channels(node, channels)
            for reader in list(node.users):
                if chain := _find_chain(node, reader, layers):
                    _read_unshuffled(chain, channels[node])


def _find_avoidable_moves(graph: Graph, layers: Collection[Node]) -> list[Node]:
    """Return, in order, the shuffles and the moves of channels after them of which only convolutions need anything."""
    moves: dict[Node, None] = {}
    for node in graph.nodes:
        if _is_shuffle(node) or (_moves_channels(node) and any(x in moves for x in _list_operands(node))):
            moves[node] = None
    # These are the avoidable moves, with the splits and the views that are steps of them.
    bypassed: set[Node] = set()
    for node in reversed(moves):
        if all(reader in bypassed or _find_chain(node, reader, layers) for reader in node.users):
            bypassed.add(node)
            for step in _list_steps(node)[1:]:
                if bypassed.issuperset(step.users):
                    bypassed.add(step)
    return [node for node in moves if node in bypassed]


def _is_shuffle(node: Node) -> bool:
    """Return whether the node is `x.view(batch, groups, -1, ...).transpose(1, 2).view(x.shape)`."""
    if node.target not in VIEWS or (swapped := node.all_input_nodes[0]).target is not aten.permute.default:
        return False
    grouped, dims = ir.arguments(swapped).values()
    if grouped.target not in VIEWS or [dim % len(dims) for dim in dims] != [0, 2, 1, *range(3, len(dims))]:
        return False
    shape, (batch, groups, width, *_) = shape_of(node), shape_of(grouped)
    is_grouped = isinstance(groups * width, int) and shape[:2] == (batch, groups * width)
    return is_grouped and shape == shape_of(grouped.all_input_nodes[0])


def _moves_channels(node: Node) -> bool:
    """Return whether the node is a concatenation, a slice or a part of a split, along a fixed number of channels."""
    op = node.all_input_nodes[0] if ir.is_getitem(node) else node
    if op.target not in ((aten.cat.default, aten.slice.Tensor) if op is node else (aten.split_with_sizes.default,)):
        return False
    named, result = ir.arguments(op), ir.value(node)
    if named["dim"] % result.dim() != 1 or named.get("step", 1) != 1 or ir.symbols_in(ir.leaves(op)):
        return False
    tensors = [result, *map(ir.value, op.all_input_nodes)]
    return all((x.dim(), x.dtype) == (result.dim(), result.dtype) and isinstance(x.shape[1], int) for x in tensors)


def _list_operands(move: Node) -> list[Node]:
    """Return the tensors from which a shuffle or another move takes its channels."""
    if move.target is aten.cat.default:
        return list(ir.arguments(move)["tensors"])
    return _list_steps(move)[-1].all_input_nodes


def _list_steps(move: Node) -> list[Node]:
    """Return the nodes that a move is made of, from the last to the first."""
    if move.target in VIEWS:
        return [move, swapped := move.all_input_nodes[0], swapped.all_input_nodes[0]]
    return [move, move.all_input_nodes[0]] if ir.is_getitem(move) else [move]


def _trace_channels(move: Node, known: dict[Node, list[_Channel]]) -> list[_Channel]:
    channels = []
    for x in _list_operands(move):
        channels += known[x] if x in known else [(x, place) for place in range(ir.value(x).shape[1])]
    if move.target in VIEWS:
        width = ir.value(move.all_input_nodes[0]).shape[1]
        return [channel for first in range(width) for channel in channels[first::width]]
    if ir.is_getitem(move):
        place: Any = move.args[1]
        sizes = ir.arguments(move.all_input_nodes[0])["split_sizes"]
        return channels[sum(sizes[:place]) : sum(sizes[: place + 1])]
    named = ir.arguments(move)
    return channels[named.get("start") : named.get("end")]


def _find_chain(x: Node, reader: Node, layers: Collection[Node]) -> list[Node] | None:
    """Return the ops from this reader of `x` to a convolution that mixes all channels, if the others mix none."""
    chain = [reader]
    while True:
        op = chain[-1]
        if op.op != "call_function" or op.args[:1] != (x,):
            return None
        if op in layers and ir.arguments(op)["groups"] == 1:
            return chain
        is_depthwise = op in layers and ir.arguments(op)["groups"] == shape_of(op)[1] == shape_of(x)[1]
        is_norm = op.target is aten._native_batch_norm_legit_no_training.default
        is_constant = all(ir.constant(operand) is not None for operand in op.all_input_nodes[1:])
        is_by_channel = (
            is_depthwise or is_norm or op_info.family(op) in _ACTIVATIONS or (ir.is_getitem(op) and not op.args[1])
        )
        if not is_by_channel or not is_constant or len(op.users) != 1:
            return None
        x = op
        chain += op.users


def _read_unshuffled(chain: Sequence[Node], channels: Sequence[_Channel]) -> None:
    """Give the first op its channels sorted by where they come from, and the constants of each op that order too."""
    first, shuffled = chain[0], chain[0].all_input_nodes[0]
    order = _sort_by_source(channels)
    parts: list[Node] = []
    with first.graph.inserting_before(first):
        for source, start, stop in _find_runs([channels[index] for index in order]):
            arguments, result = (source, 1, start, stop), with_channels(source, stop - start)
            parts.append(ir.add_op(aten.slice.Tensor, arguments, first, f"channels{len(parts)}", result=result))
        first.update_arg(0, ir.add_op(aten.cat.default, (parts, 1), first, "unshuffled", result=ir.value(shuffled)))
    for op in chain:
        dim, constants = (1, op.all_input_nodes[1:2]) if op is chain[-1] else (0, op.all_input_nodes[1:])
        with op.graph.inserting_before(op):
            for constant in constants:
                data = ir.constant_data(constant).index_select(dim, torch.tensor(order))
                op.replace_input_with(constant, ir.add_constant(op.graph, data, ir.value(shuffled).fake_mode))


def _sort_by_source(channels: Sequence[_Channel]) -> list[int]:
    """Return the order in which the channels make long runs. Those that appear a second time make runs of their own."""
    sources = list(dict.fromkeys(source for source, _ in channels))
    seen: Counter[_Channel] = Counter()
    keys = []
    for source, place in channels:
        keys.append((seen[source, place], sources.index(source), place))
        seen[source, place] += 1
    return sorted(range(len(channels)), key=keys.__getitem__)


def _find_runs(channels: Sequence[_Channel]) -> list[tuple[Node, int, int]]:
    """Return each run of neighbouring channels as its tensor, its start and its stop."""
    runs: list[tuple[Node, int, int]] = []
    for source, place in channels:
        continues = runs and (runs[-1][0], runs[-1][2]) == (source, place)
        runs.append((source, runs.pop()[1] if continues else place, place + 1))
    return runs
