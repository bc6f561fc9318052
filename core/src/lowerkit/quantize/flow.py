"""Quantizes one method: choose the layers, learn from the calibration data, meet the user's bound, and round."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.quantize import int8_io, joins
from lowerkit.quantize.allot_bits import allot_bits
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.bounds import choose_measure
from lowerkit.quantize.calibrate import Ranges, calibrate
from lowerkit.quantize.channels import survey
from lowerkit.quantize.compensate import compensate, correct_biases
from lowerkit.quantize.half import choose_float16
from lowerkit.quantize.job import Job
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import (
    Layer,
    choose_layers,
    is_table,
    list_other_weights,
    list_precisions,
    read_requested,
)
from lowerkit.quantize.result import Quantization
from lowerkit.quantize.roles import Roles, find_roles
from lowerkit.quantize.search import Search, improve_static_layers
from lowerkit.quantize.smoothing import list_tensors_to_survey, smooth
from lowerkit.quantize.units import list_units
from lowerkit.quantize.weights import RoundedWeights, find_spare_weights
from lowerkit.settings import AUTO, BEST, FLOAT, FP16, INT4, INT8, INT8_DYNAMIC
from lowerkit.wording import counted

_INTEGER_MODES = (INT8, INT8_DYNAMIC, INT4)


@dataclass
class _Draft:
    """A method on its way to being quantized. Its graph is still in float."""

    method: MethodGraph
    roles: Roles
    layers: dict[OpId, Layer]
    # These sentences tell the user what was done.
    notes: list[str] = field(default_factory=list)

    @property
    def precisions(self) -> dict[OpId, str]:
        return list_precisions(self.layers)


def find_ops_for_products(method: MethodGraph, job: Job, mode: str) -> set[OpId]:
    """Return the ops that can be quantized only if they are first written as plain matrix products."""
    wanted = [one for one in read_requested(method, job.model, job.settings, mode) if one.needs_rewriting]
    if not wanted:
        return set()
    roles = find_roles(method, job.backends)
    # A table needs no backend.
    possible = [
        one.node for one in wanted if op_info.picks_matrices(one.node) or roles.has_mode(one.node, INT8_DYNAMIC)
    ]
    return set(map(ir.identity, possible))


def quantize(method: MethodGraph, job: Job, mode: str, *, most_growth: float = math.inf) -> Quantization:
    """Return a quantized copy of the method. The channels of `method` itself may be scaled.

    Args:
        mode: The precision of the layers for which the user has named no other. It may be FLOAT.
        most_growth: The most bytes by which the weights may exceed their size in float32. It is negative to save some.
    """
    settings = job.settings
    roles = find_roles(method, job.backends)
    requested = read_requested(method, job.model, settings, mode)
    float16 = choose_float16(method, requested, roles)
    layers = {**choose_layers(requested, roles, settings.group_size, job.learns), **float16.layers}
    others = [one for one in requested if ir.identity(one.node) not in layers]
    layers |= list_other_weights(others, {*float16.followers, *(roles.int8_only if mode == INT8 else ())})
    roles = roles.without({ir.identity(op.node) for op in requested if op.precision in (FLOAT, FP16)})
    draft, original = _Draft(method, roles, layers), method.copy()

    uses_data = job.uses_data and any(precision in _INTEGER_MODES for precision in draft.precisions.values())
    headroom = _smooth(draft, job) if uses_data else None
    ranges = _calibrate(draft, job, headroom) if INT8 in (mode, *settings.modes) else Ranges()
    annotator = Annotator(method, roles, ranges, RoundedWeights(settings.group_size), float16.followers)
    if uses_data:
        _round_on_data(draft, job, annotator)
    in_float, _ = joins.find_wide_joins(annotator, draft.precisions, may_use_float=not settings.int8_outputs)
    draft.layers |= in_float
    raised, score = _raise_layers(draft, job, annotator, most_growth)
    draft.layers |= raised

    # Smoothing has copied most weights, and rounding would copy them again. So the first copies are rounded in place,
    # and what is measured later is held against the original. But static ranges fit only the smoothed method.
    spare = set() if _has_static_layers(draft) else find_spare_weights(method, original, draft.precisions)
    samples = Judge(annotator, job.study, job.data.first_batch).sample_each_layer(method, draft.layers) if spare else {}
    quantized = annotator.apply(draft.precisions, spare)
    if spare:
        annotator = Annotator(original, roles, ranges, RoundedWeights(settings.group_size), float16.followers)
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
        mode=mode,
        method=quantized,
        signature=stored_signature,
        layers=in_order,
        job=job,
        annotator=annotator,
        float_samples=samples,
        inputs=inputs,
        outputs=outputs,
        score=score,
        raised=len(list_units(replace(layer, precision=mode) for layer in raised.values())),
        notes=draft.notes,
        warnings=warnings,
    )


def _has_static_layers(draft: _Draft) -> bool:
    return any(layer.precision == INT8 and not is_table(layer.node) for layer in draft.layers.values())


def _list_observed(draft: _Draft) -> set[OpId]:
    """Return the tensors of which static int8 may need a range."""
    ops = [node for node in draft.method.ops() if draft.roles.of(node)]
    return {ir.identity(tensor) for node in ops for tensor in draft.roles.list_observed(node)}


def _smooth(draft: _Draft, job: Job) -> Mapping[OpId, float]:
    """Even out the channels that the layers read and write, and return the headroom that their ranges then need."""
    method, roles, settings = draft.method, draft.roles, job.settings
    is_static = _has_static_layers(draft)
    by_channel = list_tensors_to_survey(method, draft.precisions)
    if is_static:
        by_channel |= {(ir.identity(node), -1) for node in joins.list_residual_sums(method, roles)}
    as_a_whole = _list_observed(draft) if is_static else set()
    found = survey(job.study, method, job.data.calibration.batches, by_channel, as_a_whole)
    if is_static:
        draft.layers |= _find_layers_without_ranges(draft, found.ranges)
        draft.layers |= joins.keep_uneven_streams_in_float(method, roles, found)

    has_int8_borders = settings.int8_inputs or settings.int8_outputs
    smoothed = smooth(method, draft.precisions, roles, found, job.learns, has_int8_borders=has_int8_borders)
    roles.obstacles.update(dict.fromkeys(smoothed.added, "it evens out channels before or after they are in int8"))
    if smoothed.layers:
        added = f", for which {counted(len(smoothed.added), 'multiplication')} in float" if smoothed.added else ""
        verb = {0: "", 1: " was added"}.get(len(smoothed.added), " were added")
        draft.notes.append(f"Channels were evened out around {counted(len(smoothed.layers), 'layer')}{added}{verb}.")
    return smoothed.headroom


def _calibrate(draft: _Draft, job: Job, headroom: Mapping[OpId, float] | None) -> Ranges:
    if not job.data.calibration.batches:
        raise LowerkitError(
            "quantize='int8' needs calibration=, an iterable of typical inputs. 'int8-dynamic' needs none"
        )
    ranges = calibrate(job.study, draft.method, job.data.read_all_calibration(), _list_observed(draft), headroom)
    draft.layers |= _find_layers_without_ranges(draft, ranges)
    return ranges


def _round_on_data(draft: _Draft, job: Job, annotator: Annotator) -> None:
    """Round the weights so that they lose least on the calibration data, and choose which 4-bit ones get 8."""
    sample, weights = job.data.calibration, annotator.weights
    own = {op_id: layer.precision for op_id, layer in draft.layers.items() if job.learns(layer.node)}
    if any(layer.precision in _INTEGER_MODES for op_id, layer in draft.layers.items() if op_id not in own):
        draft.notes.append(
            "The weights that it shares with other methods were rounded to the nearest, to be stored once."
        )
    compensated = compensate(job.study, draft.method, sample.batches, own, weights)
    correct_biases(job.study, draft.method, sample.batches, draft.precisions, weights)
    if compensated:
        count = len(list_units(draft.layers[op_id] for op_id in compensated))
        draft.notes.append(f"Rounding errors were compensated in {counted(count, 'weight')}, on {sample.description}.")
    if weights.bias_corrections:
        count = len(weights.bias_corrections)
        draft.notes.append(f"Biases were corrected in {counted(count, 'convolution')}, on {sample.description}.")
    if job.settings.mode != AUTO:  # That gives 8 bits to as few layers as its bound allows.
        judge = Judge(annotator, job.study, sample.batches)
        draft.layers |= allot_bits(draft.layers, compensated, judge, choose_measure(job.study))


def _raise_layers(
    draft: _Draft, job: Job, annotator: Annotator, most_growth: float
) -> tuple[Mapping[OpId, Layer], float | None]:
    """Return the layers that must have a higher precision, and the score for the bound if there is one."""
    settings, bound = job.settings, job.bound
    if not bound:
        if settings.mode != INT8 or settings.rounding != BEST or settings.int8_inputs or settings.int8_outputs:
            return {}, None
        return improve_static_layers(draft.layers, Judge(annotator, job.study, job.data.judged.batches)), None
    float_bytes = sum(unit.count_bytes(FLOAT, settings.group_size) for unit in list_units(draft.layers.values()))
    judge = Judge(annotator, job.study, job.data.judged.batches)
    raised, score = Search(draft.layers, judge, bound, settings.mode == AUTO, float_bytes + most_growth).meet_bound()
    if not score >= bound.least and settings.mode != AUTO:
        raise LowerkitError(f"{bound.label} cannot be met: with no layer quantized it has {bound.describe(score)}")
    return raised, score


def _warn_of_constant_inputs(job: Job, method: MethodGraph) -> str:
    slots = job.study.signature.inputs
    names = [repr(slots[x].name) for x in job.data.given.find_constant_inputs() if method.inputs[x].users]
    if not names:
        return ""
    return (
        f"the calibration data of method {method.name!r} is constant: every batch has only one value in "
        f"{' and '.join(names)}. Neither the ranges nor the accuracy found on it hold for other values, so calibrate "
        "on typical inputs."
    )


def _find_layers_without_ranges(draft: _Draft, ranges: Ranges) -> dict[OpId, Layer]:
    """Return the static layers that must stay in float after all, as calibration found no range for a tensor."""
    in_float = {}
    for op_id, layer in draft.layers.items():
        if layer.precision == INT8 and not is_table(layer.node):
            reasons = [reason for x in draft.roles.list_observed(layer.node) if (reason := ranges.why_missing(x))]
            if reasons:
                in_float[op_id] = Layer(layer.node, FLOAT, reasons[0])
    return in_float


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
