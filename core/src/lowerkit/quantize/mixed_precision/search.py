"""Finds the fewest layers to keep in a higher precision, so that the model keeps the accuracy that it must."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import blamed_on
from lowerkit.ir import OpId, op_info
from lowerkit.quantize.calibration.batches import Batches
from lowerkit.quantize.calibration.ranges import leads_to_a_layer
from lowerkit.quantize.layers.groups import LayerGroup, group_layers
from lowerkit.quantize.layers.precisions import Layer, is_table, list_precisions
from lowerkit.quantize.layers.roles import Roles
from lowerkit.quantize.metrics.bounds import Bound
from lowerkit.quantize.metrics.measures import TypicalSqnr
from lowerkit.quantize.mixed_precision.joins import list_joins
from lowerkit.quantize.mixed_precision.sensitivity import find_sensitivities
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.settings import FLOAT, FP16, INT4, INT8, INT8_DYNAMIC, W8A16

# Going to float costs a layer about this multiple of the bytes and the time that finer activations do.
_COST_OF_FLOAT = 8
# Under this SQNR in a typical call, static int8 gives some layers finer activations.
_TARGET_OF_STATIC = 26.0
# If that does not reach the target, it must gain this number of dB.
_LEAST_GAIN = 3.0
# It then stops within this number of dB of the best that can be had.
_NEAR_THE_BEST = 1.0
# If a bound fails on the rest of the data, this number of the worst batches is added to those of validation.
_HARDEST_ADDED = 4
# After this number of such rounds, all the data is used.
_ROUNDS = 2
# The float results of up to this number of batches are kept. Those of more are computed again for each comparison.
_MOST_KEPT = 32
# For each mode with int8 weights and finer activations, this says why plain "int8" puts a layer in it.
_WHY_FINER = {
    INT8_DYNAMIC: "one range for all rows loses too much here, so each row gets its own, and the result stays in float",
    W8A16: "activations of 8 bits lose too much here, so they have 16",
}

# This takes the layers that differ from the plan, and returns a function that runs their program, if this host can.
ChoiceLoader: TypeAlias = Callable[[Mapping[OpId, Layer]], Callable[..., Any] | None]


class _Promotion(NamedTuple):
    """One group goes to a higher precision."""

    group: LayerGroup
    precision: str
    # This is in the precision that the group starts from.
    sensitivity: float


@dataclass
class PrecisionSearch:
    """Looks for layers to give a higher precision than they have in the plan, which it leaves as it is."""

    plan: QuantizationPlan
    batches: Batches
    bound: Bound
    # Whether a layer's rank allows for its arithmetic and its bytes. Otherwise as few layers as can be are changed.
    weighs_costs: bool = False
    # The weights of the quantized layers may grow to this size.
    most_bytes: float = math.inf
    # A metric that counts right answers tells apart the last bits in which a delegate and its simulation differ. So
    # with this, the metric is given each choice's own program.
    load: ChoiceLoader | None = None
    _scores: dict[frozenset[tuple[OpId, str]], float] = field(default_factory=dict, init=False)

    def meet_bound(self, everything: Batches) -> tuple[dict[OpId, Layer], float]:
        """Return the least change that meets the bound on all the data, or else the most there is, with its score.

        Each step of a search runs only a sample. So what it finds is tried on `everything`, and if it fails there, the
        search is repeated with the worst batches too, and at last with all.
        """
        search, plan, bound = self, self.plan, self.bound
        for rounds_left in range(_ROUNDS, -1, -1):
            changed, score = search._meet_bound_on_sample()
            precisions = list_precisions(plan.layers | changed)
            is_whole = bound.metric or len(search.batches) >= len(everything) or set(precisions.values()) <= {FLOAT}
            if is_whole or not score >= bound.least:
                return changed, score
            loss = plan.measure_loss(plan.apply(precisions), everything)
            if (score_on_all := bound.measure.read_score(loss, with_margin=False)) >= bound.least:
                return changed, min(score_on_all, score)
            hardest = [everything.places[call] for call in bound.measure.rank_calls(loss)[:_HARDEST_ADDED]]
            search = replace(self, batches=(search.batches if rounds_left else everything).with_hardest(hardest))
        return search._meet_bound_on_sample()

    def _meet_bound_on_sample(self) -> tuple[dict[OpId, Layer], float]:
        if self._score([]) >= self.bound.least:
            return {}, self._score([])
        steps = self._keep_within_size(self._list_steps(to_float=True))
        steps = self._take_fewest(steps, self.bound.least)
        # A join in float gains nothing if a layer rounds its result again, so it is changed only where that is needed.
        for join in [step for step in steps if ir.identity(step.group.nodes[0]) not in self.plan.layers]:
            others = [step for step in steps if step is not join]
            if self._score(others) >= self.bound.least:
                steps = others
        return self._make_layers(steps, self._explain), self._score(steps)

    def refine_where_it_pays(self) -> Mapping[OpId, Layer]:
        """Return the layers in static int8 that are better off with finer activations, which take no more bytes."""
        free = _group_free_static_layers(self.plan)
        if not any(map(self._find_finer_mode, free)) or (start := self._score([])) >= self.bound.least:
            return {}
        pinned = {layer.node for layer in self.plan.layers.values() if layer.is_pinned}
        steps = [step for step in self._list_steps(to_float=False) if pinned.isdisjoint(step.group.nodes)]
        steps = [step for step in steps if step.group.precision == INT8]
        best = self._score(steps)
        if best < min(start + _LEAST_GAIN, self.bound.least):
            return {}
        target = self.bound.least if best >= self.bound.least else best - _NEAR_THE_BEST
        return self._make_layers(self._take_fewest(steps, target), lambda step: _WHY_FINER[step.precision])

    def _take_fewest(self, steps: Sequence[_Promotion], least: float) -> list[_Promotion]:
        count = bisect.bisect_left(range(len(steps)), True, lo=1, key=lambda count: self._score(steps[:count]) >= least)
        return list(steps[:count])

    def _list_steps(self, *, to_float: bool) -> list[_Promotion]:
        """Return every step there is, with those first that take away most distortion for their cost."""
        precisions = self.plan.precisions
        groups = group_layers(self.plan.layers.values())
        if to_float:
            groups += list_joins(self.plan)
        between = {group: mode for group in groups if (mode := self._find_finer_mode(group))}
        changes = [group.read_precisions(precisions) for group in groups]
        changes += [group.in_precision(mode) for group, mode in between.items()]
        sensitivities = find_sensitivities(self.plan, changes, self.batches, self.bound.measure)
        if_finer = dict(zip(between, sensitivities[len(groups) :], strict=True))

        merits = {}
        for group, sensitivity, cost in zip(groups, sensitivities, self._weigh(groups), strict=False):
            left = min(if_finer.get(group, sensitivity), sensitivity)
            if group in if_finer:
                merits[_Promotion(group, between[group], sensitivity)] = (sensitivity - left) / cost
            if to_float:
                merits[_Promotion(group, FLOAT, sensitivity)] = left / (cost * _COST_OF_FLOAT)
        return sorted(merits, key=lambda step: -merits[step])

    def _weigh(self, groups: Sequence[LayerGroup]) -> list[float]:
        """Return what it costs to give each group a higher precision, up to a common factor."""
        if not self.weighs_costs:
            return [1.0] * len(groups)
        flops, sizes = [group.flops for group in groups], [self._count_bytes(group, FLOAT) for group in groups]
        # A call takes time for its arithmetic and for reading its weights, and even the smallest op takes some.
        all_flops, all_sizes, least = max(sum(flops), 1), max(sum(sizes), 1), 0.1 / max(len(groups), 1)
        return [own / all_flops + size / all_sizes + least for own, size in zip(flops, sizes, strict=True)]

    def _keep_within_size(self, steps: Sequence[_Promotion]) -> list[_Promotion]:
        sizes = {group: self._count_bytes(group, group.precision) for group in {step.group for step in steps}}
        room, kept = self.most_bytes - sum(sizes.values()), []
        for step in steps:
            growth = max(self._count_bytes(step.group, step.precision) - sizes[step.group], 0)
            if growth <= max(room, 0):
                kept.append(step)
                sizes[step.group] += growth
                room -= growth
        return kept

    def _count_bytes(self, group: LayerGroup, precision: str) -> int:
        return group.count_bytes(precision, self.plan.weights.int4)

    def _find_finer_mode(self, group: LayerGroup) -> str | None:
        return _find_finer_mode(group, self.plan.roles)

    def _score(self, steps: Sequence[_Promotion]) -> float:
        changed = self._make_layers(steps, self._explain if self.load else lambda _step: "")
        if (key := frozenset(list_precisions(changed).items())) not in self._scores:
            self._scores[key] = self._measure_score(changed)
        return self._scores[key]

    def _measure_score(self, changed: Mapping[OpId, Layer]) -> float:
        plan, precisions = self.plan, self.plan.precisions | list_precisions(changed)
        if not self.bound.metric:
            return self.bound.read_score(plan.measure_loss(plan.apply(precisions), self.batches, self._exact_results))
        models = [program] if self.load and (program := self.load(changed)) else []
        # The simulation of float16 errs as a phone does, which may be far more than on this host.
        if not models or FP16 in precisions.values():
            models.append(plan.make_function(precisions))
        with blamed_on("the metric"):
            return min(float(self.bound.metric(model)) for model in models)

    @cached_property
    def _exact_results(self) -> list[list[Any]] | None:
        return list(self.plan.job.run_all(self.plan.method, self.batches)) if len(self.batches) <= _MOST_KEPT else None

    def _make_layers(self, steps: Sequence[_Promotion], explain: Callable[[_Promotion], str]) -> dict[OpId, Layer]:
        layers: dict[OpId, Layer] = {}
        for step in sorted(steps, key=lambda step: step.precision == FLOAT):  # The highest precision counts.
            layers |= step.group.make_layers(step.precision, explain(step))
        return layers

    def _explain(self, step: _Promotion) -> str:
        alone = self.bound.measure.describe_distortion(step.sensitivity)
        return f"it has a higher precision to meet {self.bound.label}: quantized alone, it leaves {alone}"


def refine_sensitive_layers(plan: QuantizationPlan) -> Mapping[OpId, Layer]:
    """Return the layers to which plain "int8" gives finer activations, as the model would else lose too much."""
    target = Bound("", _TARGET_OF_STATIC, TypicalSqnr())
    return PrecisionSearch(plan, plan.job.data.validation, target).refine_where_it_pays()


def make_lm_head_dynamic(plan: QuantizationPlan) -> None:
    """Put the head of a language model in int8-dynamic, whose result is not rounded.

    All the logits of a token may lie above a range that was measured on others. They would then be equal, and the first
    token of the vocabulary would win.
    """
    reason = "logits beyond a fixed range would be equal, so the head's result stays in float"
    for group in _group_free_static_layers(plan):
        is_head = any(ir.identity(x) == plan.job.outputs.lm_head for x in group.nodes)
        if is_head and _find_finer_mode(group, plan.roles) == INT8_DYNAMIC:
            plan.layers |= group.make_layers(INT8_DYNAMIC, reason)


def refine_box_heads(plan: QuantizationPlan) -> None:
    """Give finer activations to a last product that has four numbers for each candidate, as that for DETR's boxes.

    A step of int8 would there be about a hundredth of the image.
    """
    for group in _group_free_static_layers(plan):
        if (mode := _find_finer_mode(group, plan.roles)) and any(map(_gives_boxes, group.nodes)):
            result = "has 16 bits" if mode == W8A16 else "stays in float"
            reason = f"int8 is too coarse for the edges of boxes, so the head's result {result}"
            plan.layers |= group.make_layers(mode, reason)


def _gives_boxes(layer: Node) -> bool:
    result = ir.value(layer)
    has_four_edges = result.dim() > 2 and isinstance(result.shape[-1], int) and result.shape[-1] == 4
    return has_four_edges and not leads_to_a_layer(layer)


def _group_free_static_layers(plan: QuantizationPlan) -> list[LayerGroup]:
    return group_layers(layer for layer in plan.layers.values() if layer.precision == INT8 and not layer.is_pinned)


def _find_finer_mode(group: LayerGroup, roles: Roles) -> str | None:
    """Return the mode that lies between the group's precision and float, if its backend has one."""
    if group.precision == INT4:
        return INT8_DYNAMIC
    layers = [node for node in group.nodes if not is_table(node)]
    if group.precision != INT8 or not layers:
        return None
    if all(node.target in op_info.PRODUCTS_WITH_WEIGHTS and roles.has_mode(node, INT8_DYNAMIC) for node in layers):
        return INT8_DYNAMIC
    return W8A16 if all(node.target in op_info.WEIGHTED and roles.has_mode(node, W8A16) for node in layers) else None
