"""Takes partitions from their ops to their payloads.

A payload holds graphs of fixed shapes, which may share their weights. The delegate runs the one that has the name of
the calling method. So several methods can have one payload, but each size of a dynamic dim needs its own.
"""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from lowerkit.plugin import (
    Compiled,
    Decline,
    Partition,
    Stored,
    Symbolic,
    find_symbols,
    in_order,
    list_partition_sizes,
    share_weights,
)
from lowerkit_qnn.compiler import Compiler, open_compiler
from lowerkit_qnn.describe import PlainGraph, describe_graph
from lowerkit_qnn.graph import DELEGATE_ID, NOT_ENUMERATED, QnnGraph
from lowerkit_qnn.integers import use_integer_ops
from lowerkit_qnn.ops import rule
from lowerkit_qnn.options import SETTINGS_KEY, QnnOptions, name_npu, write_settings
from lowerkit_qnn.payload import sign_by_content

# The compiler tells how many bytes do not fit in the NPU's own memory, and go out to main memory in each call.
_SPILLED = re.compile(r"spill_bytes=(\d+)")


class _Graph(NamedTuple):
    """A partition at one combination of sizes."""

    sizes: Mapping[Any, int]
    description: PlainGraph
    transposes: int


def compile_partitions(
    partitions: Mapping[str, Sequence[Partition]], options: QnnOptions
) -> dict[str, list[Compiled | Decline]]:
    """Compile the partitions of all methods. The nth of each get one payload, if that saves a copy of weights."""
    answers: dict[str, list[Compiled | Decline]] = {method: [] for method in partitions}
    for row in zip_longest(*partitions.values()):
        nth = {method: partition for method, partition in zip(partitions, row, strict=True) if partition}
        graphs = {}
        for method, partition in nth.items():
            if isinstance(built := _build_graphs(partition, options), Decline):
                answers[method].append(built)
            else:
                graphs[method] = built
        are_separate = any(nth[method].linked_from or len(graphs[method]) > 1 for method in graphs)
        together = options.share_weights and not are_separate and share_weights([nth[method] for method in graphs])
        for methods in [list(graphs)] if together else [[method] for method in graphs]:
            compiled = _compile({method: graphs[method] for method in methods}, nth[methods[0]].linked_from, options)
            for method in methods:
                answers[method].append(compiled[method])
    return answers


def _build_graphs(partition: Partition, options: QnnOptions) -> list[_Graph] | Decline:
    if wide := tuple(node for node in partition.nodes if node in partition.in_float32):
        return Decline("it needs float32, and the NPU computes in float16", wide, kind="dtype")
    if (combinations := list_partition_sizes(partition, options.enumerated_shapes)) is None:
        listed = {name for names in options.enumerated_shapes for name in names}
        symbols = {symbol for symbol, name in partition.dim_names.items() if name in listed}
        at_fault = tuple(node for node in partition.nodes if not find_symbols(node) <= symbols)
        return Decline(NOT_ENUMERATED, at_fault, kind="dynamic_size")
    graphs = []
    for sizes in combinations:
        if isinstance(graph := _build_graph(partition, sizes, open_compiler(options.soc)), Decline):
            return graph
        graphs.append(graph)
    return graphs


def _build_graph(partition: Partition, sizes: Mapping[Any, int], compiler: Compiler) -> _Graph | Decline:
    def resolve(size: Symbolic) -> int:
        return int(size.expr.subs(sizes))

    for node in partition.nodes if sizes else ():  # So far each op has only been tried at the example's size.
        if node.target is not operator.getitem:
            answer = rule.support(node, partition.formats, lambda: QnnGraph(compiler.find_objection, resolve))
            if isinstance(answer, Decline):
                return replace(answer, nodes=(node,))
    graph = QnnGraph(resolve=resolve)
    # Each output gets an op of its own, since QNN lets no op read one.
    outputs = [Stored(graph.RESHAPE, x.node.shape, x.dtype, (x.node,)) for x in rule.emit(partition, graph)]
    outputs = use_integer_ops(outputs, compiler.find_objection)
    nodes = set(in_order(outputs))
    if unread := [given for given, node in zip(partition.inputs, graph.inputs, strict=True) if node not in nodes]:
        # The compiler would drop that input, and the delegate would then take each later argument for another.
        readers = tuple(node for node in partition.nodes if not set(unread).isdisjoint(node.all_input_nodes))
        return Decline("its result does not depend on its operand", readers, kind="no_gain")
    return _Graph(sizes, describe_graph(graph.inputs, outputs), sum(node.kind == graph.TRANSPOSE for node in nodes))


def _compile(
    graphs: Mapping[str, Sequence[_Graph]], linked_from: Sequence[str], options: QnnOptions
) -> dict[str, Compiled]:
    """Compile methods into the same payloads. If they share weights, verification runs stand-ins that do not."""
    plain = _compile_payloads(graphs, linked_from, options.soc, shares_weights=False)
    if not options.share_weights or len(graphs) + len(linked_from) == 1:
        return plain
    shared = _compile_payloads(graphs, linked_from, options.soc, shares_weights=True)
    return {method: replace(one, stand_in=plain[method]) for method, one in shared.items()}


def _compile_payloads(
    graphs: Mapping[str, Sequence[_Graph]], linked_from: Sequence[str], soc: str, *, shares_weights: bool
) -> dict[str, Compiled]:
    """Compile a payload for each size. Only a method that is compiled alone has several, or is linked from others."""
    compiler, settings = open_compiler(soc), write_settings(soc, shares_weights=shares_weights)
    payloads, spilled = [], 0
    for row in zip(*graphs.values(), strict=True):
        named = {method: graph.description for method, graph in zip(graphs, row, strict=True)}
        payload, log = compiler.compile(named | dict.fromkeys(linked_from, row[0].description), settings)
        payloads.append(sign_by_content(payload))
        spilled = max([spilled, *map(int, _SPILLED.findall(log))])
    requirement = (
        f"It is compiled for the {soc}, whose NPU is the {name_npu(soc)}, and the app needs QNN {compiler.version} or "
        "newer."
    )
    return {
        method: Compiled(
            payloads[0],
            {SETTINGS_KEY: settings},
            delegate_id=DELEGATE_ID,
            transposes=max(graph.transposes for graph in its_graphs),
            computes_in=torch.float16,
            notes=_write_notes(method, payloads, spilled, () if shares_weights else linked_from),
            requirements=[requirement],
            payloads_by_sizes=[(one.sizes, own) for one, own in zip(its_graphs, payloads, strict=True) if one.sizes],
        )
        for method, its_graphs in graphs.items()
    }


def _write_notes(method: str, payloads: Sequence[bytes], spilled: int, with_own_weights: Sequence[str]) -> list[str]:
    notes = [f"In a partition of {method}, the NPU spills {spilled:,} bytes to main memory."] if spilled else []
    if len(payloads) > 1:
        notes.append(
            f"A partition of {method} is stored with its weights for each of {len(payloads)} sizes, in "
            f"{sum(map(len, payloads)):,} bytes, since the delegate has only one graph for a method."
        )
    for other in with_own_weights:
        notes.append(f"The NPU's weights of {method} are stored again for {other}. share_weights=True saves that copy.")
    return notes
