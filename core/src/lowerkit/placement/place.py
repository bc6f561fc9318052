"""Decides where each op runs: for each backend in turn, its formats, then its claims, and then the partitions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sympy
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends.backend import Backend
from lowerkit.backends.hookspecs import Decline, DeclineKind
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.types import Formats
from lowerkit.passes.decompose import Decomposer
from lowerkit.passes.tidy import tidy
from lowerkit.placement.claims import ClaimCollector
from lowerkit.placement.partition import CyclicClaim, Step, partition
from lowerkit.placement.restrictions import Restrictions
from lowerkit.placement.splitting import split_by_weights
from lowerkit.targets import portable

# This bounds how deeply decompositions may nest, since one that returns its own op would fill the memory.
_DEEPEST_PIECE = 100


@dataclass
class Placement:
    """Where each op of one method runs."""

    method: MethodGraph
    backends: Sequence[Backend] = ()
    # The user's name for each dynamic dim.
    dim_names: Mapping[sympy.Symbol, str] = field(default_factory=dict)
    # For the method's graph and for each body, its steps in the order in which they run.
    steps: dict[Graph, list[Step]] = field(default_factory=dict)
    # By the backend's name.
    formats: dict[str, Formats] = field(default_factory=lambda: defaultdict(dict))
    # For each op, by name, the answer of each backend before the one that runs it.
    declines: dict[Node, dict[str, Decline]] = field(default_factory=lambda: defaultdict(dict))
    # These ops were claimed together with another, which the claim names first.
    followers: set[Node] = field(default_factory=set)

    def all_steps(self) -> list[Step]:
        return [step for steps in self.steps.values() for step in steps]

    def partitions(self) -> list[Step]:
        """Return the steps that are delegate calls."""
        return [step for step in self.all_steps() if step.backend]

    def reasons(self, node: Node) -> dict[str, str]:
        """Return, by name, why each backend before the one that runs the op does not."""
        return {backend: decline.reason for backend, decline in self.declines[node].items()}


@dataclass(frozen=True)
class _Composite:
    """An op that was taken apart, with the backends' answers to it while it was whole."""

    name: str
    declines: Mapping[str, Decline]


def place(
    method: MethodGraph, backends: Sequence[Backend], decomposer: Decomposer, restrictions: Restrictions
) -> Placement:
    """Place a copy of `method`. What no backend takes whole is taken apart, and its pieces are offered again."""
    method, restrictions = method.copy(), restrictions.copy()
    collectors = [ClaimCollector(backend, restrictions) for backend in backends]
    composites: dict[OpId, _Composite] = {}
    while True:
        placement = Placement(method, backends, decomposer.dims.names)
        is_settled = True
        for graph in method.graphs():
            is_settled &= _place_graph(graph, collectors, placement, restrictions)

        fallbacks = [node for node in method.ops() if len(placement.declines[node]) == len(backends)]
        has_new_pieces = False
        for node in fallbacks:
            op_id, composite = ir.identity(node), _Composite(ir.op_name(node), placement.declines[node])
            assert len(op_id) < _DEEPEST_PIECE, "its decomposition does not end"
            has_backend = any(_may_take_pieces(one, composite.declines[one.name]) for one in backends)
            if decomposer.expand(method, node, force=restrictions.must_decompose(op_id), has_backend=has_backend):
                composites[op_id], has_new_pieces = composite, True

        if has_new_pieces:
            tidy(method)
        elif is_settled:
            for node in fallbacks:
                portable.require_kernel(node, placement.reasons(node), decomposer.runtime)
                _add_reasons_of_composite(node, placement.declines[node], composites)
            _split_large_partitions(placement)
            return placement


def _may_take_pieces(backend: Backend, decline: Decline) -> bool:
    """Return whether the backend runs on the CPU, as one that takes sizes from data does, and only lacks the op."""
    return backend.info.takes_sizes_from_data and decline.kind in ("missing_op", "limit")


def _place_graph(
    graph: Graph, collectors: Sequence[ClaimCollector], placement: Placement, restrictions: Restrictions
) -> bool:
    """Fill in the placement of one graph. Return False if claims had to be withdrawn, so that it must be done again."""
    claims: list[tuple[str, Sequence[Node]]] = []
    taken: set[Node] = set()
    for collector in collectors:
        name = collector.backend.name
        formats, answers = collector.collect(graph, taken)
        placement.formats[name].update(formats)
        for node, answer in answers.items():
            if isinstance(answer, Decline):
                placement.declines[node][name] = answer
            elif node not in taken:
                claims.append((name, answer.nodes))
                taken.update(answer.nodes)
                placement.followers.update(answer.nodes[1:])

    def withdraw(backend: str, nodes: Sequence[Node], reason: str, kind: DeclineKind) -> None:
        for node in nodes:
            restrictions.keep_off(backend, ir.identity(node), reason, kind)

    one_claim_each = [backend.name for backend in placement.backends if not backend.info.joins_claims]
    try:
        placement.steps[graph] = partition(graph, claims, one_claim_each)
    except CyclicClaim as cycle:
        reason = "it was claimed with other ops, and something else must run between them"
        withdraw(cycle.backend, cycle.nodes, reason, "neighbour")
        return False
    idle = [step for step in placement.steps[graph] if step.backend and step.is_idle]
    for step in idle:
        reason = "its partition would only move data, which is not worth a delegate call"
        withdraw(str(step.backend), step.nodes, reason, "no_gain")
    return not idle


def _split_large_partitions(placement: Placement) -> None:
    copying = {backend.name for backend in placement.backends if backend.info.copies_weights}

    def split(step: Step) -> list[Step]:
        if step.backend not in copying:
            return [step]
        return split_by_weights(step, placement.formats[str(step.backend)], placement.followers)

    placement.steps = {
        graph: [part for step in steps for part in split(step)] for graph, steps in placement.steps.items()
    }


def _add_reasons_of_composite(piece: Node, declines: dict[str, Decline], composites: Mapping[OpId, _Composite]) -> None:
    """Tell why the op that the user wrote was declined, which says more than why a piece of it fell back."""
    op_id = ir.identity(piece)
    outermost_first = (op_id[:length] for length in range(2, len(op_id)))
    composite = next((composites[prefix] for prefix in outermost_first if prefix in composites), None)
    if composite is None:
        return
    for backend, whole in composite.declines.items():
        own = declines[backend]
        # That the backend lacks the whole op is not worth telling of each piece.
        if whole.kind != "missing_op" and whole.reason != own.reason:
            kind = own.kind if own.kind in ("demoted", "bug") else whole.kind
            declines[backend] = Decline(f"{own.reason}; it is part of {composite.name}: {whole.reason}", kind=kind)
