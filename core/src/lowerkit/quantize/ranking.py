"""Ranks the layers of a quantized method by what each alone costs its outputs, for the report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.types import example, type_of
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.bounds import choose_measure
from lowerkit.quantize.job import Job
from lowerkit.quantize.judge import MOST_MEASURED, Judge
from lowerkit.quantize.layers import Layer, list_precisions
from lowerkit.quantize.measures import Measure
from lowerkit.quantize.units import Unit, list_joins, list_units, read_precisions

# Every quantized lowering pays for the ranking, so it gets only so many batches unless the loss is grave.
_BATCHES = 2
# A backward pass keeps every result of the method. It is not made if those take more than this.
_MOST_BYTES = 2 << 30


@dataclass(frozen=True)
class Ranking:
    """The units with their harms, the most harmful first. If there are none, `why_not` may say why."""

    measure: Measure
    harms: Sequence[tuple[Unit, float]] = ()
    are_estimates: bool = False
    why_not: str = ""


def rank_by_harm(
    annotator: Annotator, job: Job, layers: Mapping[OpId, Layer], batches: Batches, *, is_urgent: bool
) -> Ranking:
    precisions, measure = list_precisions(layers), choose_measure(job.study)
    units = [*list_units(layers.values()), *list_joins(annotator, precisions)]
    if not units:
        return Ranking(measure, why_not="every one of them is in float32")
    judge = Judge(annotator, job.study, batches if is_urgent else batches.sample(_BATCHES))
    changes = [read_precisions(unit, precisions) for unit in units]
    fits = _count_result_bytes(annotator.method) <= _MOST_BYTES
    estimates = judge.estimate_harms(changes, precisions, measure) if fits else None
    if estimates is None and len(units) > MOST_MEASURED and not is_urgent:
        return Ranking(measure, why_not="that would take a run for each, and the outputs are still of use")
    harms = judge.measure_harms(changes, precisions, measure) if estimates is None else estimates
    ranked = sorted(zip(units, harms, strict=True), key=lambda one: -one[1])
    return Ranking(measure, ranked, are_estimates=estimates is not None)


def _count_result_bytes(method: MethodGraph) -> int:
    results = (result for node in method.ops() for result in ir.tensors(ir.value(node)))
    return sum(math.prod(map(example, type_of(result).shape)) * result.dtype.itemsize for result in results)
