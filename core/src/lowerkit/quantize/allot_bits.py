"""Gives 8 bits to the 4-bit layers that gain most for their bytes."""

from collections.abc import Collection, Mapping

from lowerkit import ir
from lowerkit.ir import OpId
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import Layer, is_table, list_precisions
from lowerkit.quantize.measures import Measure
from lowerkit.quantize.units import Unit, list_units
from lowerkit.settings import INT4, INT8_DYNAMIC

# The weights may be larger by this share than rounding to the nearest leaves them. A token takes as much longer.
_GROWTH = 0.08


def allot_bits(
    layers: Mapping[OpId, Layer], compensated: Collection[OpId], judge: Judge, measure: Measure
) -> dict[OpId, Layer]:
    """Return the layers that go to 8 bits. A layer has a chance if calibration gave enough rows to `compensate` it."""
    group_size = judge.annotator.weights.group_size

    def count_extra_bytes(unit: Unit) -> int:
        return unit.count_bytes(INT8_DYNAMIC, group_size) - unit.count_bytes(INT4, group_size)

    units = list_units(layers.values())
    in_4_bits = [unit for unit in units if unit.precision == INT4]
    free = [unit for unit in in_4_bits if not any(layers[ir.identity(node)].is_pinned for node in unit.nodes)]
    # Rounding to the nearest gives 8 bits to a table that is tied to a layer. Here it must earn them.
    tied = [unit for unit in free if len(set(map(is_table, unit.nodes))) > 1]
    of_tied = sum(map(count_extra_bytes, tied))
    budget = of_tied + _GROWTH * (of_tied + sum(unit.count_bytes(unit.precision, group_size) for unit in units))

    candidates = [unit for unit in free if unit in tied or any(ir.identity(node) in compensated for node in unit.nodes)]
    candidates = [unit for unit in candidates if count_extra_bytes(unit) <= budget]
    harms = judge.find_harms([unit.in_precision(INT4) for unit in candidates], list_precisions(layers), measure)
    merits = {unit: harm / count_extra_bytes(unit) for unit, harm in zip(candidates, harms, strict=True)}
    raised: dict[OpId, Layer] = {}
    for unit in sorted(merits, key=lambda unit: -merits[unit]):
        if count_extra_bytes(unit) <= budget:
            budget -= count_extra_bytes(unit)
            raised |= unit.make_layers(INT8_DYNAMIC, "it is among those that gain most from 8 bits for their bytes")
    return raised
