"""Finds the ops of a partition that NXP's converter does not take, so that the others can stay on Neutron."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from lowerkit.plugin import DEQUANTIZE, QUANTIZE, Int8, Partition, Stored, in_order, qparams_of
from lowerkit_nxp import sdk, tflite
from lowerkit_nxp.graph import TfliteGraph
from lowerkit_nxp.ops import rule


def find(
    refusal: sdk.NotConverted,
    partition: Partition,
    graph: TfliteGraph,
    outputs: Sequence[Stored],
    convert: Callable[[bytes, int], object],
) -> tuple[Node, ...]:
    """Return the ops at fault, or none if they cannot be told from the others.

    `convert` takes a TensorFlow Lite model and the number of its inputs, and raises `NotConverted` to refuse it.
    """
    if isinstance(refusal, sdk.TimedOut):
        return ()  # Each further try could take as long.
    owners = _find_owners(partition, graph, outputs)
    names = tflite.name_tensors(graph.inputs, outputs)
    left = [node for node in owners if names[node] in refusal.left_tensors]
    if left:
        # A move may have been left only because the operator beside it was.
        computing = [node for node in left if node.kind not in (TfliteGraph.RESHAPE, TfliteGraph.TRANSPOSE)]
        return tuple(dict.fromkeys(owners[node] for node in computing or left))

    def is_refused(ops: Sequence[Node]) -> bool:
        chosen = {node for node, owner in owners.items() if owner in ops}
        if all(node.kind == TfliteGraph.RESHAPE for node in chosen):
            return False  # The converter rejects every model that computes nothing.
        part_inputs, part_outputs = _cut_out(chosen, outputs)
        try:
            convert(tflite.serialize(part_inputs, part_outputs), len(part_inputs))
        except sdk.TimedOut:
            raise
        except sdk.NotConverted:
            return True
        return False

    emitting = set(owners.values())
    try:
        return tuple(_search([op for op in partition.nodes if op in emitting], is_refused))
    except sdk.TimedOut:
        return ()


def add_fused_activations(ops: Sequence[Node]) -> tuple[Node, ...]:
    """An activation with no quantize before it cannot stay without its op, so it falls back for the same reason."""
    activations = [user for op in ops for user in op.users if rule.int8_role(user) is Int8.ACTIVATION]
    return (*ops, *activations)


def _search(ops: Sequence[Node], is_refused: Callable[[Sequence[Node]], bool]) -> list[Node]:
    """Narrow down a run of ops that the converter refuses, by giving it each half."""
    if len(ops) < 2:
        return list(ops)
    middle = len(ops) // 2
    refused = [half for half in (ops[:middle], ops[middle:]) if is_refused(half)]
    if not refused:
        return [ops[middle]]  # The halves fail only together, and this op's fallback parts them.
    return [op for half in refused for op in _search(half, is_refused)]


def _find_owners(partition: Partition, graph: TfliteGraph, outputs: Sequence[Stored]) -> Mapping[Stored, Node]:
    """Map each TensorFlow Lite operator to the op of the model that needs it."""
    operators = [node for node in in_order(outputs) if node.inputs]
    owners = {node: _op_behind(graph.emitted_by[node], partition) for node in operators if node in graph.emitted_by}
    # The moves that the core adds between rules belong to the op before them, or else to the op after them.
    for node in operators:
        if node not in owners and node.inputs[0] in owners:
            owners[node] = owners[node.inputs[0]]
    for node in reversed(operators):
        owner = owners.setdefault(node, partition.nodes[0])
        for operand in node.inputs:
            if operand.inputs:
                owners.setdefault(operand, owner)
    return {node: owners[node] for node in operators}


def _op_behind(node: Node, partition: Partition) -> Node:
    """A quantize is claimed with the op whose result it converts, so that op answers for it."""
    while node.target in (QUANTIZE, operator.getitem):
        source = node.all_input_nodes[0]
        if source.target is DEQUANTIZE or source not in partition.nodes:
            break
        node = source
    return node


def _cut_out(chosen: Collection[Stored], outputs: Sequence[Stored]) -> tuple[list[Stored], list[Stored]]:
    """Copy the chosen operators into a graph of their own, and return its inputs and outputs."""
    copies: dict[Stored, Stored] = {}
    inputs: list[Stored] = []
    read_outside = set(outputs)
    for node in in_order(outputs):
        if node not in chosen:
            read_outside.update(node.inputs)
            continue
        for operand in node.inputs:
            if operand.data is None and operand not in copies:
                copies[operand] = Stored("Input", operand.shape, operand.dtype, qparams=qparams_of(operand))
                inputs.append(copies[operand])
        copies[node] = replace(node, inputs=tuple(copies.get(operand, operand) for operand in node.inputs))
    return inputs, [copy for node, copy in copies.items() if node in chosen and node in read_outside]
