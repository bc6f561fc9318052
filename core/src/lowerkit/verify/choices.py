"""Follows the choices that a program has made where several were right.

Among tied scores, a top-k, a sort or a suppression may take any, and all that follows then differs from PyTorch's.
So does what follows a pixel that was rounded to the next level. Such a program is run again with more results: the
scores that it has ranked, the places that it has picked, and the pixels that it has rounded. If those are right to
within rounding, the graph goes on from them, and its results can be held to the usual tolerance.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.emit.build import Build, emit_program
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.detection_ops import BATCHED_NMS
from lowerkit.ir.evaluate import Observer, Watcher
from lowerkit.placement.place import Placement
from lowerkit.verify.calls import Probe
from lowerkit.verify.probes import replay
from lowerkit.verify.reference import Reference
from lowerkit.verify.ties import Operand, is_decision, is_ranking

_ORDERING = frozenset({"argsort", "sort", "topk"})
_RESIZING = ("upsample_", "_upsample_")
_CASTS = frozenset({"_to_copy", "to", "type_as"})
_LEVELS = (torch.uint8, torch.int8, torch.int16)


class Choices:
    """What the program chose in a sequence of calls, as far as that is as right as PyTorch's choice.

    Attributes:
        expected: The graph's results for each call, once it chooses the same.
        unguided: Its results where it chooses for itself.
        scores: For each operand of a decision, the program's values and the graph's own. They are yet to be compared.
    """

    def __init__(self, probes: Sequence[Probe], seen: Mapping[Node, Sequence[Sequence[Tensor]]]) -> None:
        """`seen` has, for each time that an op of the graphs runs, the tensors that the program had around it."""
        self.probes, self._seen = probes, seen
        self.scores: dict[Operand, tuple[Tensor, Tensor]] = {}
        self._results: dict[tuple[Node, int], Tensor] = {}
        self.expected = dict(zip(probes, replay(probes, *self.follow(learns=True)), strict=True))
        self.unguided = dict(zip(probes, replay(probes), strict=True))

    def follow(self, *, learns: bool = False) -> tuple[Watcher, Observer]:
        """Return the hooks with which a run of the calls chooses the same. The first run `learns` what that is."""
        runs: Counter[Node] = Counter()
        args: list[Any] = []

        def watch(node: Node, arguments: Any) -> Any:
            if node not in self._seen:
                return arguments
            args[:] = arguments[0]
            if learns and is_decision(node):
                self._learn_scores(node, runs[node], args)
            for place in range(len(args)):
                if scores := self.scores.get((node, runs[node], place)):
                    args[place] = scores[0]
            return tuple(args), arguments[1]

        def observe(node: Node, result: Any) -> None:
            if node not in self._seen:
                return
            key = node, runs[node]
            runs[node] += 1
            if learns:
                self._learn_result(*key, args[0], result)
            if node.target is BATCHED_NMS:  # A program always puts the earlier of two tied boxes first.
                kept = result.sort().values
                result.copy_(kept[args[1][kept].argsort(descending=True, stable=True)])
            if key in self._results:
                *values, chosen = ir.tensors(result)
                chosen.copy_(self._results[key])
                if values:
                    values[0].copy_(args[0].gather(ir.arguments(node)["dim"], chosen))

        return watch, observe

    def _learn_scores(self, node: Node, run: int, args: Sequence[Any]) -> None:
        for place, x in enumerate(args):
            # A constant or an input is the same in the program, which is not asked for it.
            is_computed = isinstance(source := node.args[place], Node) and source.op == "call_function"
            if is_computed and x.is_floating_point() and (alike := self._list_alike(node, run, x)):
                distances = [float((other - x).nan_to_num(0, 0, 0).abs().max()) for other in alike]
                self.scores[node, run, place] = alike[distances.index(min(distances))], x

    def _learn_result(self, node: Node, run: int, x: Tensor, result: Any) -> None:
        if not _leaves_a_choice(node) or node.target is BATCHED_NMS:
            return
        own = ir.tensors(result)[-1]  # If the op gives values and their places, these are the places.
        for other in self._list_alike(node, run, own):
            if _is_within_a_level(other, own) if _rounds_to_levels(node) else _picks_as_well(other, own, x, node):
                self._results[node, run] = other

    def _list_alike(self, node: Node, run: int, x: Tensor) -> list[Tensor]:
        return [one for one in self._seen[node][run] if x.numel() and (one.shape, one.dtype) == (x.shape, x.dtype)]


class Inspector:
    """Looks into one program, and only once that is asked for."""

    def __init__(
        self, build: Build, methods: Sequence[Reference], run: Callable[[Build], Mapping[Probe, Sequence[Any]]]
    ) -> None:
        """`run` makes the calls on a program, and returns no answers if that fails."""
        self._build, self._run = build, run
        self._graphs = {method.name: method.graph for method in methods}
        self._signatures = {method.name: (method.quantization or method).signature for method in methods}
        self._seen: dict[Probe, dict[Node, list[Tensor]]] | None = None
        self._choices: dict[Probe, Choices | None] = {}

    def find_choices(self, probe: Probe, *, has_state: bool) -> Choices | None:
        """Return what the program chose in a call, and with state in all the others too, if it had any choice."""
        if self._seen is None:
            self._seen = self._look()
        if probe not in self._choices and self._seen.get(probe):
            probes = list(self._seen) if has_state else [probe]
            by_op: dict[Node, list[list[Tensor]]] = defaultdict(list)
            for call in probes:
                for node, tensors in self._seen[call].items():
                    by_op[node].append(tensors)
            self._choices |= dict.fromkeys(probes)
            with suppress(RuntimeError, IndexError):  # Wrong scores may select more than memory is planned for.
                self._choices |= dict.fromkeys(probes, Choices(probes, dict(by_op)))
        return self._choices.get(probe)

    def _look(self) -> dict[Probe, dict[Node, list[Tensor]]]:
        placements = {placement.method.name: placement for placement in self._build.placements}
        around = {
            name: _find_tensors_around(_list_choosing_ops(self._graphs[name]), one) for name, one in placements.items()
        }
        added = {
            name: list(dict.fromkeys(x for tensors in ops.values() for x in tensors)) for name, ops in around.items()
        }
        if not any(added.values()):
            return {}
        with ExitStack() as stack:
            for name, tensors in added.items():
                stack.enter_context(_returning_too(placements[name].method, tensors))
            try:
                build = emit_program(self._build.compilation, self._signatures)
            except LowerkitError:  # The program itself was emitted, and is judged without this help.
                return {}
        seen = {}
        for probe, results in self._run(build).items():
            name = probe.method.name
            values = dict(zip(added[name], results[len(probe.expected) :], strict=True))
            seen[probe] = {op: [values[x] for x in tensors] for op, tensors in around[name].items() if tensors}
        return seen


def _list_choosing_ops(method: MethodGraph) -> list[Node]:
    """Return the ops that have a choice, outside of branches and loops. A threshold counts only beside a ranking."""
    ops = ir.ops(method.graph)
    ranks = any(map(is_ranking, ops))
    return [op for op in ops if _leaves_a_choice(op) or (ranks and is_decision(op))]


def _leaves_a_choice(node: Node) -> bool:
    """Return whether kernels may differ on the very same operands. A stable sort and an `argmax` may not."""
    is_unstable = op_info.family(node) in _ORDERING and not ir.arguments(node).get("stable")
    return is_unstable or node.target is BATCHED_NMS or _rounds_to_levels(node)


def _rounds_to_levels(node: Node) -> bool:
    """Return whether the op resizes an image of integers, or makes one of floats."""
    result, family = ir.value(node), op_info.family(node)
    if not isinstance(result, Tensor) or result.dtype not in _LEVELS:
        return False
    if family in _CASTS:
        return result.dtype == torch.uint8 and bool(ir.value(node.all_input_nodes[0]).is_floating_point())
    return family.startswith(_RESIZING) and "nearest" not in family


def _is_within_a_level(got: Tensor, want: Tensor) -> bool:
    """A mask of 0 and 1 has no levels: there the next one is the opposite."""
    return int((got.int() - want.int()).abs().max()) <= 1 < int(want.int().abs().max())


def _picks_as_well(places: Tensor, own_places: Tensor, x: Tensor, node: Node) -> bool:
    """Return whether these are distinct places in `x`, with the same values as those that PyTorch has picked."""
    named = ir.arguments(node)
    dim = named["dim"]
    is_in_range = x.dim() and places.min() >= 0 and places.max() < x.shape[dim]
    if not is_in_range or (places.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    picked, own = x.gather(dim, places), x.gather(dim, own_places)
    if not named.get("sorted", True):
        picked, own = picked.sort(dim).values, own.sort(dim).values
    return torch.equal(picked, own)


def _find_tensors_around(ops: Sequence[Node], placement: Placement) -> dict[Node, list[Node]]:
    """Return for each op the tensors of the placed method that go into its pieces, and those that come out.

    Those inside a delegate are left out. To return one would take another payload, which might round otherwise.
    """
    graph = placement.method.graph
    visible = {x for step in placement.steps[graph] for x in (step.outputs if step.backend else step.nodes)}
    pieces: dict[OpId, list[Node]] = {ir.identity(op): [] for op in ops}
    for node in ir.ops(graph):
        op_id = ir.identity(node)  # The id of an op's piece starts with the op's.
        for whole in (op_id[:length] for length in range(2, len(op_id) + 1)):
            if whole in pieces:
                pieces[whole] += [node, *ir.getitems(node)]
    around = {}
    for op in ops:
        own = pieces[ir.identity(op)]
        inside = set(own)
        operands = [x for piece in own for x in piece.all_input_nodes if x not in inside] if is_decision(op) else []
        results = [piece for piece in own if not inside.issuperset(piece.users)] if _leaves_a_choice(op) else []
        tensors = dict.fromkeys([*operands, *results])
        around[op] = [x for x in tensors if x in visible and isinstance(ir.value(x), Tensor)]
    return around


@contextmanager
def _returning_too(method: MethodGraph, tensors: Sequence[Node]) -> Iterator[None]:
    """Give the method further results for a while. A copy would not do, since the payloads belong to these nodes."""
    output = method.graph.output_node()
    before = output.args
    output.args = ((*ir.outputs(method.graph), *tensors),)
    try:
        yield
    finally:
        output.args = before
