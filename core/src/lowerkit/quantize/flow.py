"""Quantizes one method: choose the layers, learn from the calibration data, meet the user's bound, and round."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, OpId
from lowerkit.quantize import int8_io, joins
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.calibrate import Ranges
from lowerkit.quantize.draft import Draft
from lowerkit.quantize.half import choose_float16
from lowerkit.quantize.job import Job
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import Layer, choose_layers, is_table, read_requested
from lowerkit.quantize.other_weights import list_other_weights
from lowerkit.quantize.result import Quantization
from lowerkit.quantize.roles import Roles, find_roles
from lowerkit.quantize.search import Search, free_the_logits, improve_static_layers
from lowerkit.quantize.units import list_units
from lowerkit.quantize.variety import find_constant_inputs
from lowerkit.quantize.weights import RoundedWeights, find_spare_weights
from lowerkit.settings import AUTO, BEST, FLOAT, FP16, INT8


def quantize(method: MethodGraph, job: Job, mode: str, *, most_growth: float = math.inf) -> Quantization:
    """Return a quantized copy of the method. The channels of `method` itself may be scaled.

    Args:
        mode: The precision of the layers for which the user has named no other. It may be FLOAT.
        most_growth: The most bytes by which the weights may exceed their size in float32. It is negative to save some.
    """
    settings, original = job.settings, method.copy()
    roles = find_roles(method, job.backends)
    requested = read_requested(method, job.model, settings, mode)
    float16 = choose_float16(method, requested, roles)
    layers = {**choose_layers(requested, roles, settings.group_size, job.learns), **float16.layers}
    others = [one for one in requested if ir.identity(one.node) not in layers]
    layers |= list_other_weights(others, {*float16.followers, *(roles.int8_only if mode == INT8 else ())})
    roles = roles.without({ir.identity(op.node) for op in requested if op.precision in (FLOAT, FP16)})

    draft = Draft(method, job, roles, layers)
    headroom = draft.smooth_channels() if draft.learns_from_data else None
    ranges = draft.find_ranges(headroom) if INT8 in (mode, *settings.modes) else Ranges()
    annotator = Annotator(method, roles, ranges, RoundedWeights(settings.group_size), float16.followers)
    if draft.learns_from_data:
        draft.round_weights(annotator)
    draft.layers |= joins.find_wide_joins(annotator, draft.precisions, may_use_float=not settings.int8_outputs).in_float
    if settings.rounding == BEST and not settings.int8_outputs:
        draft.layers |= free_the_logits(draft.layers, job.study.heads, roles)
    raised, score = _raise_layers(draft, job, annotator, most_growth)
    draft.layers |= raised

    quantized, annotator, float_samples = _apply(draft, annotator, original)
    _explain_float_ops(quantized, roles, [*requested, *draft.layers.values()])
    if FP16 in (mode, *settings.modes):
        _keep_in_float32(quantized, [*requested, *draft.layers.values()])
    signature = job.study.signature
    stored_signature, inputs = int8_io.take_int8(quantized, signature) if settings.int8_inputs else (signature, {})
    outputs = int8_io.return_int8(quantized, signature) if settings.int8_outputs else {}
    warnings = [
        job.data.warning,
        _warn_of_constant_inputs(job, method),
        # A bound has been measured to hold, whatever the joins lose.
        "" if job.bound else joins.find_wide_joins(annotator, draft.precisions, may_use_float=False).warning,
    ]
    in_order = {op_id: draft.layers[op_id] for op_id in map(ir.identity, method.ops()) if op_id in draft.layers}
    return Quantization(
        method=quantized,
        signature=stored_signature,
        layers=in_order,
        job=job,
        annotator=annotator,
        float_samples=float_samples,
        inputs=inputs,
        outputs=outputs,
        score=score,
        raised=len(list_units(replace(layer, precision=mode) for layer in raised.values())),
        notes=draft.notes,
        warnings=warnings,
    )


def _apply(
    draft: Draft, annotator: Annotator, original: MethodGraph
) -> tuple[MethodGraph, Annotator, Mapping[OpId, Tensor]]:
    """Return the quantized method, with the `annotator` and the `float_samples` of its `Quantization`.

    Smoothing has copied most weights, and rounding would copy them again. So the first copies are rounded in place,
    and what is measured later is held against the `original` method. But static ranges fit only the smoothed one.
    """
    spare = set() if draft.has_static_layers else find_spare_weights(draft.method, original, draft.precisions)
    if not spare:
        return annotator.apply(draft.precisions), annotator, {}
    judge = Judge(annotator, draft.job.study, draft.job.data.one_batch)
    samples = judge.sample_each_layer(draft.method, draft.layers)
    weights = RoundedWeights(annotator.weights.group_size)
    of_original = Annotator(original, annotator.roles, annotator.ranges, weights, annotator.float16_followers)
    return annotator.apply(draft.precisions, spare), of_original, samples


def _raise_layers(
    draft: Draft, job: Job, annotator: Annotator, most_growth: float
) -> tuple[Mapping[OpId, Layer], float | None]:
    """Return the layers that must have a higher precision, and the score for the bound if there is one."""
    settings, bound = job.settings, job.bound
    if not bound:
        if settings.mode != INT8 or settings.rounding != BEST or settings.int8_inputs or settings.int8_outputs:
            return {}, None
        return improve_static_layers(draft.layers, Judge(annotator, job.study, job.data.judged.batches)), None
    float_bytes = sum(unit.count_bytes(FLOAT, settings.group_size) for unit in list_units(draft.layers.values()))
    judge = Judge(annotator, job.study, job.data.judged.batches)
    search = Search(draft.layers, judge, bound, settings.mode == AUTO, float_bytes + most_growth)
    raised, score = search.meet_bound(job.data.given.batches)
    if not score >= bound.least and settings.mode != AUTO:
        raise LowerkitError(f"{bound.label} cannot be met: with no layer quantized it has {bound.describe(score)}")
    return raised, score


def _warn_of_constant_inputs(job: Job, method: MethodGraph) -> str:
    signature = job.study.signature
    constant = find_constant_inputs(job.data.given.batches, signature)
    names = [repr(signature.inputs[place].name) for place in constant if method.inputs[place].users]
    if not names:
        return ""
    return (
        f"the calibration data of method {method.name!r} is constant: every batch has only one value in "
        f"{' and '.join(names)}. Neither the ranges nor the accuracy found on it hold for other values, so calibrate "
        "on typical inputs."
    )


def _explain_float_ops(method: MethodGraph, roles: Roles, choices: Sequence[Layer]) -> None:
    """Note on each op why it was left in float, for a backend without float to give as its reason to decline."""
    reasons = roles.obstacles | {ir.identity(one.node): one.reason for one in choices if one.precision == FLOAT}
    for node in method.ops():
        is_quantized_table = is_table(node) and any(map(ir.quantized_weight, node.all_input_nodes))
        ir.set_why_in_float(node, None if is_quantized_table else reasons.get(ir.identity(node)))


def _keep_in_float32(method: MethodGraph, choices: Collection[Layer]) -> None:
    """Mark the ops that were chosen to stay in float32, for a backend that computes in float16 unless it is told."""
    in_float32 = {ir.identity(one.node) for one in choices if one.precision == FLOAT}
    for node in method.ops():
        if ir.identity(node) in in_float32:
            ir.add_mark(node, ir.Mark.IN_FLOAT32)
