"""Gives 8 bits to the 4-bit layers that gain most for their bytes."""

from collections.abc import Collection
from functools import partial

from lowerkit import ir
from lowerkit.ir import OpId
from lowerkit.quantize.layers.groups import LayerGroup, group_layers
from lowerkit.quantize.layers.precisions import is_table
from lowerkit.quantize.mixed_precision.sensitivity import find_sensitivities
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.settings import INT4, INT8_DYNAMIC

# The weights may be larger by this share than rounding to the nearest leaves them. A token takes as much longer.
_GROWTH = 0.08


def allocate_bits(plan: QuantizationPlan, compensated: Collection[OpId]) -> None:
    """Change the plan's layers. One has a chance if it is `compensated`, since calibration gave GPTQ enough rows."""
    layers, int4 = plan.layers, plan.weights.int4

    def count_extra_bytes(group: LayerGroup) -> int:
        return group.count_bytes(INT8_DYNAMIC, int4) - group.count_bytes(INT4, int4)

    groups = group_layers(layers.values())
    in_4_bits = [group for group in groups if group.precision == INT4]
    free = [group for group in in_4_bits if not any(layers[ir.identity(node)].is_pinned for node in group.nodes)]
    # Rounding to the nearest gives 8 bits to a table that is tied to a layer. Here it must earn them.
    tied = [group for group in free if len(set(map(is_table, group.nodes))) > 1]
    of_tied = sum(map(count_extra_bytes, tied))
    budget = of_tied + _GROWTH * (of_tied + sum(group.count_bytes(group.precision, int4) for group in groups))

    candidates = [
        group for group in free if group in tied or any(ir.identity(node) in compensated for node in group.nodes)
    ]
    candidates = [group for group in candidates if count_extra_bytes(group) <= budget]
    changes = [group.in_precision(INT4) for group in candidates]
    measure = plan.job.outputs.measure
    find = partial(find_sensitivities, plan, changes, plan.job.data.for_rounding, measure)
    sensitivities = plan.job.cache.provide(find, "sensitivities", changes, plan.precisions, int4, type(measure))
    merits = {
        group: sensitivity / count_extra_bytes(group)
        for group, sensitivity in zip(candidates, sensitivities, strict=True)
    }
    for group in sorted(merits, key=lambda group: -merits[group]):
        if count_extra_bytes(group) <= budget:
            budget -= count_extra_bytes(group)
            layers |= group.make_layers(INT8_DYNAMIC, "it is among those that gain most from 8 bits for their bytes")
