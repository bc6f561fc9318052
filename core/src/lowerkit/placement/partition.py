"""Groups claimed nodes into as few delegate calls as their dependencies allow."""

import heapq
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import sympy
import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir.op_info import family, only_moves_data
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE

# The portable kernel takes about a quarter of a millisecond to transpose this number of elements.
_LEAST_WORTH_MOVING = 2**15


@dataclass(frozen=True, eq=False)
class Step:
    """A run of nodes for one backend, or for the portable kernels if `backend` is None."""

    backend: str | None
    nodes: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes outside the step that it reads, apart from constants."""
        inside = set(self.nodes)
        operands = (operand for node in self.nodes for operand in node.all_input_nodes)
        return tuple(dict.fromkeys(x for x in operands if x not in inside and ir.constant(x) is None))

    @property
    def outputs(self) -> tuple[Node, ...]:
        """The nodes of the step that something outside it reads."""
        inside = set(self.nodes)
        return tuple(node for node in self.nodes if not inside.issuperset(node.users))

    @cached_property
    def empty_when(self) -> ir.Emptiness:
        """If one of these sizes is 0, the delegate call is skipped. All the ops of a partition have the same."""
        return ir.empty_when(self.nodes[0]) if self.backend else frozenset()

    @property
    def is_idle(self) -> bool:
        """Whether a delegate call for it would have nothing to compute, or nothing to compute from."""
        inputs = self.inputs
        ops = [node for node in self.nodes if not ir.is_getitem(node)]
        borders = ir.tensors([ir.value(node) for node in (*inputs, *self.outputs)])
        if all(tensor.dtype == torch.int8 for tensor in borders):  # The conversions inside then cancel out.
            ops = [node for node in ops if node.target not in (QUANTIZE, DEQUANTIZE)]
        return not inputs or all(only_moves_data(node) and not _moves_many_one_by_one(node) for node in ops)


def _moves_many_one_by_one(node: Node) -> bool:
    """Return whether the op may move too many elements for a portable kernel that takes each alone."""
    name = family(node)
    if name not in ("permute", "expand", "repeat", "flip", "roll"):
        return False
    sizes = ir.largest_shape(node)
    if math.prod(sizes) < _LEAST_WORTH_MOVING:
        return False
    if name == "permute":
        order = [dim % len(sizes) for dim, size in zip(ir.arguments(node)["dims"], sizes, strict=True) if size > 1]
        return order != sorted(order)
    # These two kernels copy the last dim as a whole, unless it is the one that they repeat.
    return name not in ("expand", "repeat") or ir.largest_shape(node.all_input_nodes[0])[-1:] in ([], [1])


class CyclicClaim(Exception):
    """A claim of several nodes cannot run, as it holds both ends of a path that leaves it."""

    def __init__(self, backend: str, nodes: Sequence[Node]) -> None:
        self.backend, self.nodes = backend, nodes


def partition(
    graph: Graph, claims: Sequence[tuple[str, Sequence[Node]]], one_claim_each: Collection[str] = ()
) -> list[Step]:
    """Return steps that hold every op of the graph, in an order in which they can run.

    The portable kernels and the backends take turns, and each does all that it can in its turn. Since a
    step needs only earlier steps there is no cycle, and the time is linear in the size of the graph.

    Ops that a size of 0 would leave with nothing to do get a partition of their own, which can then be skipped. Memory
    for such a size is planned at its largest, so a turn computes only one such size. The experts of a layer then run
    one after another, and share their memory.

    Args:
        claims: The name of a backend, and the nodes that it runs together.
        one_claim_each: The backends that run only one claim in a turn.
    """
    positions = {node: index for index, node in enumerate(graph.nodes)}
    unit_of = _make_units(graph, claims, positions)
    waiting = _find_dependencies(unit_of, ir.find_size_sources(graph))
    dependents = defaultdict(list)
    for unit, needs in waiting.items():
        for need in needs:
            dependents[need].append(unit)

    # For each backend and kind of partition, the units whose operands are all there, with the earliest first.
    kinds = [(None, frozenset()), *((name, unit_of[nodes[0]].empty_when) for name, nodes in claims)]
    ready: dict[tuple[str | None, ir.Emptiness], list[tuple[int, Step]]] = {kind: [] for kind in kinds}
    skipping_symbols = {symbol for _, sizes in ready for size in sizes for symbol in size.free_symbols}

    def release_if_ready(unit: Step) -> None:
        if not waiting[unit]:
            heapq.heappush(ready[unit.backend, unit.empty_when], (positions[unit.nodes[0]], unit))

    def take_turn(backend: str | None, queue: list[tuple[int, Step]]) -> list[Node]:
        nodes: list[Node] = []
        has_found_a_size, put_off = False, []
        while queue and not (nodes and backend in one_claim_each):
            _, unit = heapq.heappop(queue)
            if skipping_symbols & ir.found_sizes(unit.nodes[0]):
                if has_found_a_size:
                    put_off.append(unit)
                    continue
                has_found_a_size = True
            nodes += unit.nodes
            del waiting[unit]
            for dependent in dependents[unit]:
                waiting[dependent].remove(unit)
                release_if_ready(dependent)
        for unit in put_off:
            release_if_ready(unit)
        return nodes

    for unit in waiting:
        release_if_ready(unit)
    steps: list[Step] = []
    while any(ready.values()):
        for (backend, _), queue in ready.items():
            if queue:
                steps.append(Step(backend, tuple(take_turn(backend, queue))))
    if waiting:
        raise next(
            CyclicClaim(name, nodes) for name, nodes in claims if len(nodes) > 1 and unit_of[nodes[0]] in waiting
        )
    return steps if one_claim_each else _delay_moves(steps)


def _make_units(
    graph: Graph, claims: Sequence[tuple[str, Sequence[Node]]], positions: Mapping[Node, int]
) -> dict[Node, Step]:
    """Return the unit of each node. A unit is a claim or an unclaimed op, with its getitems, and is never split."""
    unit_of = {}
    unclaimed = [(None, [node]) for node in ir.ops(graph)]
    for backend, nodes in [*unclaimed, *claims]:  # A claim replaces the units that its ops had alone.
        members = {member for node in nodes for member in (node, *ir.getitems(node))}
        unit = Step(backend, tuple(sorted(members, key=positions.__getitem__)))
        unit_of.update(dict.fromkeys(members, unit))
    return unit_of


def _find_dependencies(unit_of: Mapping[Node, Step], finders: Mapping[sympy.Symbol, Node]) -> dict[Step, set[Step]]:
    """Return the units that each unit needs: those that compute its operands, and those that find its sizes.

    An op that may write to state in place also waits for the checks before it, so that a refused call writes nothing.
    """
    size_sources = {symbol: unit_of[node] for symbol, node in finders.items()}
    needs: dict[Step, set[Step]] = {unit: set() for unit in unit_of.values()}
    checks: list[Step] = []
    for node, unit in sorted(unit_of.items(), key=operator.itemgetter(0)):
        if ir.is_check(node):
            checks.append(unit)
        elif node.target is torch.ops.aten.index_put.default and ir.state(node.all_input_nodes[0]):
            needs[unit].update(checks)
        needs[unit].update(unit_of[operand] for operand in node.all_input_nodes if operand in unit_of)
        if size_sources:  # Listing the symbols of every node is slow, and most graphs do not need it.
            needs[unit].update(size_sources[symbol] for symbol in ir.symbols(node) if symbol in size_sources)
        needs[unit].discard(unit)
    return needs


def _delay_moves(steps: list[Step]) -> list[Step]:
    """Put the ops of a partition that only moves data into the backend's next one, unless they are needed sooner."""
    for index in range(len(steps)):
        step = steps[index]
        if step.backend is None or not step.is_idle:
            continue
        kind = step.backend, step.empty_when
        later = next((i for i in range(index + 1, len(steps)) if (steps[i].backend, steps[i].empty_when) == kind), None)
        if later is None:
            continue
        needed_sooner = {node for between in steps[index + 1 : later] for node in between.nodes}
        for node in reversed(step.nodes):
            if not needed_sooner.isdisjoint(node.users):
                needed_sooner.add(node)
        needed_sooner.update([getitem for node in step.nodes if node in needed_sooner for getitem in ir.getitems(node)])
        delayed = [node for node in step.nodes if node not in needed_sooner]
        steps[index] = Step(step.backend, tuple(node for node in step.nodes if node in needed_sooner))
        steps[later] = Step(step.backend, (*delayed, *steps[later].nodes))
    return [step for step in steps if step.nodes]
