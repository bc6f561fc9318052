"""Sensitivity analysis: finds the distortion that each layer would cause in the outputs if it alone were quantized.

A few layers are measured by a run each. Many are estimated from one backward pass for them all: a small error `e` in a
layer's result moves the outputs by `J e`. Backpropagating a random probe from the outputs gives a gradient `g` there,
for which the mean of `(g * e)²`, summed over the elements, is the distortion of that move. This takes the elements'
errors to be independent, as those of rounding nearly are.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Int8
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.quantized import round_rows
from lowerkit.ir.types import example, type_of
from lowerkit.logs import show_progress
from lowerkit.quantize.calibration.batches import Batches
from lowerkit.quantize.layers.groups import LayerGroup, group_layers
from lowerkit.quantize.layers.precisions import Precisions, is_table
from lowerkit.quantize.layers.static_region import StaticRegion
from lowerkit.quantize.metrics.measures import Measure
from lowerkit.quantize.mixed_precision.joins import find_joins, list_joins
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.settings import FLOAT, FP16, STATIC_MODES
from lowerkit.upstream.pytorch import pytree

# Up to this number of changes are each measured by a run of their own. More are estimated together.
_MOST_MEASURED = 16
# A measurement takes this number of batches, and so does the report's ranking unless the loss is grave.
_BATCHES_TO_MEASURE = 2
# An estimate takes this number of batches.
_BATCHES_TO_ESTIMATE = 8
# A backward pass keeps every result of the method. The report's ranking makes none if those take more bytes than this.
_MOST_BYTES = 2 << 30
# Nor does it measure each layer by a run, if those runs together would read more bytes of float weights than this.
_MOST_READ = 100 * 10**9


@dataclass(frozen=True)
class Ranking:
    """The groups with their sensitivities, the most sensitive first. If there are none, `why_not` may say why."""

    measure: Measure
    sensitivities: Sequence[tuple[LayerGroup, float]] = ()
    are_estimates: bool = False
    why_not: str = ""


def find_sensitivities(
    plan: QuantizationPlan, changes: Sequence[Precisions], batches: Batches, measure: Measure
) -> list[float]:
    """Return the distortion that each change causes by itself. A change quantizes a few layers, or one join."""
    return _estimate(plan, changes, batches, measure) or _measure(plan, changes, batches, measure)


def rank_by_sensitivity(plan: QuantizationPlan, batches: Batches, *, is_urgent: bool) -> Ranking:
    """Rank the layers and the joins for the report. Every lowering pays for that, so it is brief unless urgent."""
    measure, precisions = plan.job.outputs.measure, plan.precisions
    groups = [*group_layers(plan.layers.values()), *list_joins(plan)]
    if not groups:
        return Ranking(measure, why_not="every one of them is in float32")
    batches = batches if is_urgent else batches.sample(_BATCHES_TO_MEASURE)
    changes = [group.read_precisions(precisions) for group in groups]
    estimates = _estimate(plan, changes, batches, measure) if _count_result_bytes(plan.method) <= _MOST_BYTES else None
    if not estimates and len(groups) > _MOST_MEASURED and not is_urgent:
        return Ranking(measure, why_not="that would take a run for each, and the outputs are still of use")
    weight_bytes = sum(group.count_bytes(FLOAT, plan.weights.int4) for group in groups)
    if not estimates and len(groups) * weight_bytes > _MOST_READ:
        return Ranking(measure, why_not="that would take a run of this large model for each")
    ranked = zip(groups, estimates or _measure(plan, changes, batches, measure), strict=True)
    return Ranking(measure, sorted(ranked, key=lambda one: -one[1]), are_estimates=bool(estimates))


def _measure(plan: QuantizationPlan, changes: Sequence[Precisions], batches: Batches, measure: Measure) -> list[float]:
    joins, batches = find_joins(plan), batches.sample(_BATCHES_TO_MEASURE)
    exact = list(plan.job.run_all(plan.method, batches)) if changes else []

    def measure_alone(change: Precisions) -> float:
        op_id = next(iter(change))
        alone = plan.round_one_result(op_id, joins[op_id]) if op_id in joins else plan.apply(change)
        return measure.read_distortion(plan.measure_loss(alone, batches, exact))

    return list(map(measure_alone, show_progress(changes, "Ranking layers", "layer")))


def _estimate(
    plan: QuantizationPlan, changes: Sequence[Precisions], batches: Batches, measure: Measure
) -> list[float] | None:
    """Return the estimates, unless the changes are few enough to measure, or no gradient tells of them."""
    # The errors of float16 come from the ops that follow a layer too, so only a run shows them.
    if len(changes) <= _MOST_MEASURED or any(FP16 in change.values() for change in changes):
        return None
    batches = batches.sample(_BATCHES_TO_ESTIMATE)
    regions = {tensor: region for region in plan.find_regions() for tensor in region.qparams}
    nodes = {ir.identity(node): node for node in plan.method.ops() if isinstance(ir.value(node), Tensor)}
    wanted: dict[OpId, set[str]] = defaultdict(set)
    for op_id, precision in (one for change in changes for one in change.items() if one[0] in nodes):
        wanted[op_id].add(precision)
    found: dict[tuple[OpId, str], float] = defaultdict(float)
    arguments_of: dict[Node, Sequence[Any]] = {}

    def watch(node: Node, arguments: Any) -> Any:
        if ir.identity(node) in wanted:
            arguments_of[node] = arguments[0]
        # Autograd cannot keep a tensor that was made in inference mode, as the user's weights may have been.
        return pytree.tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, arguments)

    def add_up(op_id: OpId, errors: Mapping[str, Tensor], gradient: Tensor | None) -> None:
        if gradient is None:
            return
        for precision, error in errors.items():
            found[op_id, precision] += float((gradient * error).nan_to_num_(0, 0, 0).square_().sum()) / len(batches)

    def observe(node: Node, result: Any) -> None:
        if node in arguments_of and result.numel():
            op_id = ir.identity(node)
            simulate = partial(_simulate, plan, regions, nodes[op_id], arguments_of.pop(node), result)
            with torch.no_grad():
                errors = {precision: simulate(precision) - result for precision in wanted[op_id]}
            result.requires_grad_().register_hook(partial(add_up, op_id, errors))

    generator = torch.Generator().manual_seed(0)
    runs = plan.job.run_all(plan.method, batches, watch, observe, with_gradients=True)
    with show_progress(runs, "Ranking layers", "batch", len(batches)) as shown:
        for results in shown:
            probes = {x: one for x, one in measure.draw_probes(results, generator).items() if results[x].requires_grad}
            outputs = [results[index] for index in probes]
            try:
                torch.autograd.backward(outputs, [x.to(y.dtype) for x, y in zip(probes.values(), outputs, strict=True)])
            except RuntimeError:  # Not every op has a derivative.
                return None
    return [sum(found[one] for one in change.items()) for change in changes] if any(found.values()) else None


def _simulate(
    plan: QuantizationPlan,
    regions: Mapping[Node, StaticRegion],
    node: Node,
    args: Sequence[Any],
    result: Tensor,
    precision: str,
) -> Tensor:
    """Return what the op gives for these arguments if it is quantized, where `result` is what it gives in float."""
    dtype = STATIC_MODES.get(precision)
    is_weighted = is_table(node) or plan.roles.of(node) is Int8.WEIGHTED
    weight = op_info.weight_of(node) if is_weighted else None
    if weight:
        floats = plan.weights.get(node, precision).dequantize()
        args = [floats if given is weight.node else x for given, x in zip(node.args, args, strict=True)]
        if not is_table(node):
            place, x = op_info.activation_place(node), op_info.activation_of(node)
            round_activation = regions[x].choose_qparams(x, dtype).rounded if dtype else round_rows
            args[place] = round_activation(args[place])
        op: Any = node.target
        result = op(*args, **node.kwargs)
    if not dtype or is_table(node):
        return result
    # A fused activation has the qparams. What it clamps has no gradient, so it does no harm to clip that here.
    rounded = node if node in regions else next(iter(node.users))
    return regions[rounded].choose_qparams(rounded, dtype).rounded(result) if rounded in regions else result


def _count_result_bytes(method: MethodGraph) -> int:
    results = (result for node in method.ops() for result in ir.tensors(ir.value(node)))
    return sum(math.prod(map(example, type_of(result).shape)) * result.dtype.itemsize for result in results)
