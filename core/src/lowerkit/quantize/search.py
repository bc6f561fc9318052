"""Finds the fewest layers to keep in a higher precision, so that the model keeps the accuracy that it must."""

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lowerkit import ir
from lowerkit.ir import OpId, op_info
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.bounds import Bound
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import Layer, is_table, list_precisions
from lowerkit.quantize.measures import TypicalSqnr
from lowerkit.quantize.roles import Roles
from lowerkit.quantize.units import Unit, list_joins, list_units, read_precisions
from lowerkit.settings import FLOAT, INT4, INT8, INT8_DYNAMIC

# Going to float costs a layer about so many times the bytes and the time that going to int8-dynamic does.
_COST_OF_FLOAT = 8
# Under this SQNR in a typical call, static int8 gives some layers a range for each row. It does so only if that reaches
# the aim or gains the second number of dB. If the aim is out of reach, it stops within the third of the best.
_AIM_OF_STATIC, _LEAST_GAIN, _SLACK = 26.0, 3.0, 1.0
# If a bound fails on the rest of the data, so many of the worst batches join the judged ones, up to so many times.
_HARDEST_ADDED, _ROUNDS = 4, 2


class _Step(NamedTuple):
    """One unit goes to a higher precision."""

    unit: Unit
    precision: str
    # This is what the unit does by itself in the precision that it starts from.
    harm: float


class Outcome(NamedTuple):
    # These are the layers that were raised. A join such as `cat` is among them if it must stay in float.
    raised: Mapping[OpId, Layer]
    score: float


@dataclass
class Search:
    """Raises layers of one method, from the precisions that they have."""

    layers: Mapping[OpId, Layer]
    judge: Judge
    bound: Bound
    # Whether a layer's rank allows for its arithmetic and its bytes. Otherwise as few layers as can be are raised.
    weighs_costs: bool = False
    # The weights of the quantized layers may grow to this size.
    most_bytes: float = math.inf
    _scores: dict[frozenset[tuple[OpId, str]], float] = field(default_factory=dict, init=False)

    def meet_bound(self, everything: Batches) -> Outcome:
        """Return the least change that meets the bound on all the data, or else the most that can be made.

        Each step of a search runs the judge's batches, which are only a sample. So what it finds is tried on
        `everything`, and if it fails there, the search is repeated with the worst batches too, and at last with all.
        """
        search, bound = self, self.bound
        for rounds_left in range(_ROUNDS, -1, -1):
            outcome, judged = search._meet_bound_on_sample(), search.judge.batches
            precisions = list_precisions({**self.layers, **outcome.raised})
            is_whole = bound.metric or len(judged) >= len(everything) or set(precisions.values()) <= {FLOAT}
            if is_whole or not outcome.score >= bound.least:
                return outcome
            loss = replace(self.judge, batches=everything).measure(precisions)
            if (score := bound.measure.read_score(loss, with_margin=False)) >= bound.least:
                return Outcome(outcome.raised, min(score, outcome.score))
            hardest = [everything.places[call] for call in bound.measure.rank_calls(loss)[:_HARDEST_ADDED]]
            judged = (judged if rounds_left else everything).with_hardest(hardest)
            search = replace(self, judge=replace(self.judge, batches=judged))
        return search._meet_bound_on_sample()

    def _meet_bound_on_sample(self) -> Outcome:
        if self._score([]) >= self.bound.least:
            return Outcome({}, self._score([]))
        steps = self._keep_within_size(self._list_steps(to_float=True))
        steps = self._take_fewest(steps, self.bound.least)
        # A join in float gains nothing if a layer rounds its result again, so it is raised only where that is needed.
        for join in [step for step in steps if ir.identity(step.unit.nodes[0]) not in self.layers]:
            others = [step for step in steps if step is not join]
            if self._score(others) >= self.bound.least:
                steps = others
        return Outcome(self._make_layers(steps, self._explain_raise), self._score(steps))

    def make_dynamic_where_it_pays(self) -> Mapping[OpId, Layer]:
        """Return the static layers that are better off in int8-dynamic, which has the same size and about the speed."""
        free = [layer for layer in self.layers.values() if layer.precision == INT8 and not layer.is_pinned]
        if not any(map(self._can_be_dynamic, list_units(free))) or (start := self._score([])) >= self.bound.least:
            return {}
        pinned = {layer.node for layer in self.layers.values() if layer.is_pinned}
        steps = [step for step in self._list_steps(to_float=False) if pinned.isdisjoint(step.unit.nodes)]
        steps = [step for step in steps if step.unit.precision == INT8]
        best = self._score(steps)
        if best < min(start + _LEAST_GAIN, self.bound.least):
            return {}
        aim = self.bound.least if best >= self.bound.least else best - _SLACK
        reason = "one range for all rows loses too much here, so each row gets its own, and the result stays in float"
        return self._make_layers(self._take_fewest(steps, aim), lambda _step: reason)

    def _take_fewest(self, steps: Sequence[_Step], least: float) -> list[_Step]:
        count = bisect.bisect_left(range(len(steps)), True, lo=1, key=lambda count: self._score(steps[:count]) >= least)
        return list(steps[:count])

    def _list_steps(self, *, to_float: bool) -> list[_Step]:
        """Return every raise there is, with those first that take away most harm for their cost."""
        precisions = list_precisions(self.layers)
        units = list_units(self.layers.values())
        if to_float:
            units += list_joins(self.judge.annotator, precisions)
        between = list(filter(self._can_be_dynamic, units))
        changes = [read_precisions(unit, precisions) for unit in units]
        changes += [unit.in_precision(INT8_DYNAMIC) for unit in between]
        harms = self.judge.find_harms(changes, precisions, self.bound.measure)
        harm_if_dynamic = dict(zip(between, harms[len(units) :], strict=True))

        merits = {}
        for unit, harm, cost in zip(units, harms, self._weigh(units), strict=False):
            left = min(harm_if_dynamic.get(unit, harm), harm)
            if unit in harm_if_dynamic:
                merits[_Step(unit, INT8_DYNAMIC, harm)] = (harm - left) / cost
            if to_float:
                merits[_Step(unit, FLOAT, harm)] = left / (cost * _COST_OF_FLOAT)
        return sorted(merits, key=lambda step: -merits[step])

    def _weigh(self, units: Sequence[Unit]) -> list[float]:
        """Return what it costs to raise each unit, up to a common factor."""
        if not self.weighs_costs:
            return [1.0] * len(units)
        flops, sizes = [unit.flops for unit in units], [self._count_bytes(unit, FLOAT) for unit in units]
        # A call takes time for its arithmetic and for reading its weights, and even the smallest op takes some.
        all_flops, all_sizes, least = max(sum(flops), 1), max(sum(sizes), 1), 0.1 / max(len(units), 1)
        return [own / all_flops + size / all_sizes + least for own, size in zip(flops, sizes, strict=True)]

    def _keep_within_size(self, steps: Sequence[_Step]) -> list[_Step]:
        sizes = {unit: self._count_bytes(unit, unit.precision) for unit in {step.unit for step in steps}}
        room, kept = self.most_bytes - sum(sizes.values()), []
        for step in steps:
            growth = max(self._count_bytes(step.unit, step.precision) - sizes[step.unit], 0)
            if growth <= max(room, 0):
                kept.append(step)
                sizes[step.unit] += growth
                room -= growth
        return kept

    def _count_bytes(self, unit: Unit, precision: str) -> int:
        return unit.count_bytes(precision, self.judge.annotator.weights.group_size)

    def _can_be_dynamic(self, unit: Unit) -> bool:
        return _can_be_dynamic(unit, self.judge.annotator.roles)

    def _score(self, steps: Sequence[_Step]) -> float:
        raised = list_precisions(self._make_layers(steps, lambda _step: ""))
        if (key := frozenset(raised.items())) not in self._scores:
            self._scores[key] = self.bound.score(self.judge, {**list_precisions(self.layers), **raised})
        return self._scores[key]

    def _make_layers(self, steps: Sequence[_Step], explain: Callable[[_Step], str]) -> dict[OpId, Layer]:
        layers: dict[OpId, Layer] = {}
        for step in sorted(steps, key=lambda step: step.precision == FLOAT):  # The highest precision counts.
            layers |= step.unit.make_layers(step.precision, explain(step))
        return layers

    def _explain_raise(self, step: _Step) -> str:
        alone = self.bound.measure.describe_harm(step.harm)
        return f"raised to meet {self.bound.label}: quantized alone, it leaves {alone}"


def improve_static_layers(layers: Mapping[OpId, Layer], judge: Judge) -> Mapping[OpId, Layer]:
    """Return the layers that plain "int8" gives a range for each row, as the model would otherwise lose too much."""
    return Search(layers, judge, Bound("", _AIM_OF_STATIC, TypicalSqnr())).make_dynamic_where_it_pays()


def free_the_logits(layers: Mapping[OpId, Layer], heads: Collection[OpId], roles: Roles) -> Mapping[OpId, Layer]:
    """Return the head of a language model in int8-dynamic, whose result is not rounded.

    All the logits of a token may lie above a range that was measured on others. They would then be equal, and the first
    token of the vocabulary would win.
    """
    reason = "logits beyond a fixed range would be equal, so the head's result stays in float"
    freed: dict[OpId, Layer] = {}
    for unit in list_units(layer for layer in layers.values() if layer.precision == INT8 and not layer.is_pinned):
        if any(ir.identity(node) in heads for node in unit.nodes) and _can_be_dynamic(unit, roles):
            freed |= unit.make_layers(INT8_DYNAMIC, reason)
    return freed


def _can_be_dynamic(unit: Unit, roles: Roles) -> bool:
    if unit.precision == INT4:
        return True
    layers = [node for node in unit.nodes if not is_table(node)]
    are_products = all(node.target in op_info.PRODUCTS_WITH_WEIGHTS for node in layers)
    has_mode = all(roles.has_mode(node, INT8_DYNAMIC) for node in layers)
    return unit.precision == INT8 and bool(layers) and are_products and has_mode
