"""Quantizes one method: choose the layers, learn from the calibration data, meet the user's bound, and round."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.float16.selection import select_float16_ops
from lowerkit.ir import MethodGraph, OpId
from lowerkit.quantize import int8_io
from lowerkit.quantize.algorithms.bias_correction import correct_biases
from lowerkit.quantize.algorithms.gptq import apply_gptq
from lowerkit.quantize.algorithms.smoothquant_awq import list_tensors_to_observe, smooth
from lowerkit.quantize.calibration.channels import ChannelObserver
from lowerkit.quantize.calibration.ranges import Ranges
from lowerkit.quantize.job import Job
from lowerkit.quantize.layers.groups import group_layers
from lowerkit.quantize.layers.precisions import (
    Layer,
    choose_layers,
    is_table,
    list_other_weights,
    list_precisions,
    read_requested,
)
from lowerkit.quantize.layers.roles import Roles, find_roles
from lowerkit.quantize.layers.weights import Int4Format, RoundedWeights
from lowerkit.quantize.mixed_precision import joins
from lowerkit.quantize.mixed_precision.bit_allocation import allocate_bits
from lowerkit.quantize.mixed_precision.search import (
    ChoiceLoader,
    PrecisionSearch,
    make_lm_head_dynamic,
    refine_box_heads,
    refine_sensitive_layers,
)
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.quantize.result import Quantization
from lowerkit.settings import AUTO, BEST, FLOAT, FP16, INT4, INT8, INT8_DYNAMIC, INTEGER_MODES, STATIC_MODES
from lowerkit.wording import counted

# A table that no backend takes stores its scales in this dtype, if that holds them. It halves their size.
_SCALES_OF_PORTABLE_TABLES = torch.bfloat16

# This returns a quantized method as a function that runs its program, or None if this host cannot.
Loader: TypeAlias = Callable[[MethodGraph], Callable[..., Any] | None]


def quantize(
    method: MethodGraph, job: Job, mode: str, *, most_growth: float = math.inf, load: Loader | None = None
) -> Quantization:
    """Return a quantized copy of the method. The channels of `method` itself may be scaled.

    Args:
        mode: The precision of the layers for which the user has named no other. It may be FLOAT.
        most_growth: The most bytes by which the weights may exceed their size in float32. It is negative to save some.
        load: Makes a program of a quantized copy, so that `max_drop` is measured on that and not on a simulation.
    """
    settings = job.settings
    requested = read_requested(method, job.model, settings, mode)
    plan = _start_plan(method, job, mode, requested)

    uses_data = job.uses_data and any(layer.precision in INTEGER_MODES for layer in plan.layers.values())
    headroom = _smooth_channels(plan) if uses_data else None
    if mode in STATIC_MODES or settings.static_mode:
        _calibrate_ranges(plan, headroom)
    if uses_data:
        _round_weights(plan)
    if not settings.int8_outputs:
        joins.keep_wide_joins_in_float(plan)
        if settings.rounding == BEST:
            make_lm_head_dynamic(plan)
            refine_box_heads(plan)
    apply = partial(_apply, plan, requested, has_float16=FP16 in (mode, *settings.modes))
    load_choice = (lambda changed: load(apply(changed))) if load and settings.max_drop else None
    promoted, score = _mix_precisions(plan, most_growth, load_choice)
    plan.layers |= promoted
    plan.layers = {op_id: plan.layers[op_id] for op_id in map(ir.identity, method.ops()) if op_id in plan.layers}

    quantized = apply({})
    signature, inputs = int8_io.take_int8(quantized, job.signature) if settings.int8_inputs else (job.signature, {})
    outputs = int8_io.return_int8(quantized, job.signature) if settings.int8_outputs else {}
    return Quantization(
        method=quantized,
        signature=signature,
        layers=plan.layers,
        int4=plan.weights.int4,
        inputs=inputs,
        outputs=outputs,
        output_roles=job.outputs,
        calibration=job.data.given,
        bound=job.bound,
        score=score,
        promoted=len(group_layers(replace(layer, precision=mode) for layer in promoted.values())),
        notes=plan.notes,
        # A bound has been measured to hold, whatever the joins lose.
        warnings=[*job.warnings, "" if job.bound else joins.warn_of_wide_joins(plan)],
        _plan=plan,
    )


def _start_plan(method: MethodGraph, job: Job, mode: str, requested: Sequence[Layer]) -> QuantizationPlan:
    """Give each layer the nearest precision to the requested one that it can have."""
    roles = find_roles(method, job.backends)
    layers = choose_layers(requested, roles, job.settings.group_size, job.uses_data_for)
    wanting_float16 = {one.node: one for one in requested if one.precision == FP16}
    obstacles, followers = select_float16_ops(method, wanting_float16, roles.why_not_float16)
    for node, obstacle in obstacles.items():
        layers[ir.identity(node)] = Layer(node, FLOAT, obstacle) if obstacle else wanting_float16[node]
    others = [one for one in requested if ir.identity(one.node) not in layers]
    layers |= list_other_weights(others, {*followers, *(roles.int8_only if mode == INT8 else ())})
    roles = roles.without({ir.identity(one.node) for one in requested if one.precision in (FLOAT, FP16)})

    # Verification may move a layer to another backend, so its scales must suit them all.
    quantizers = filter(None, (backend.quantizer() for backend in job.backends))
    scale_dtypes = [quantizer.int4_scale_dtype for quantizer in quantizers if INT4 in quantizer.modes]
    tables = [op_id for op_id, layer in layers.items() if layer.precision == INT4 and is_table(layer.node)]
    if any(op_id not in roles.backends for op_id in tables):
        scale_dtypes.append(_SCALES_OF_PORTABLE_TABLES)
    weights = RoundedWeights(Int4Format(job.settings.group_size, scale_dtypes))
    return QuantizationPlan(job, method, roles, layers, followers, weights)


def _smooth_channels(plan: QuantizationPlan) -> Mapping[OpId, float]:
    """Observe the channels around the layers, smooth them, and return the headroom that their ranges then need."""
    named, is_static = list_tensors_to_observe(plan.method, plan.precisions), bool(plan.static_layers)
    tensors = set(named.values())
    if is_static:
        tensors |= {(ir.identity(node), -1) for node in joins.list_residual_sums(plan.method, plan.roles)}
        plan.ranges = Ranges(_list_observed(plan), may_clip=False)  # These only tell which ops will be in int8.
    channels = ChannelObserver(tensors)

    def observe(node: Node, result: Any) -> None:
        plan.ranges.observe(node, result)
        channels.observe(node, result)

    def measure() -> dict[str, Any]:
        plan.observe(plan.job.data.calibration, "Measuring channels", observer=observe)
        return channels.store(named)

    if is_static:  # Its ranges belong to the ops that one backend runs in integers, so they are not kept.
        measure()
        _give_up_layers_without_ranges(plan)
        joins.keep_uneven_streams_in_float(plan, channels)
    else:
        channels.restore(named, plan.job.cache.provide(measure, "channels", sorted(named)))
    return smooth(plan, channels)


def _calibrate_ranges(plan: QuantizationPlan, headroom: Mapping[OpId, float] | None) -> None:
    """Find the ranges that the static modes need. `headroom` is as for `Ranges`."""
    batches, observed = plan.job.data.calibration, _list_observed(plan)
    if not batches:
        mode = plan.job.settings.static_mode
        other = INT8_DYNAMIC if mode == INT8 else FP16
        raise LowerkitError(
            f"quantize={mode!r} needs calibration=, an iterable of typical inputs. {other!r} needs none"
        )
    for place, inputs in zip(batches.places, batches, strict=True):
        for node, x in zip(plan.method.inputs, inputs, strict=True):
            if ir.identity(node) in observed and x.isneginf().any():
                raise LowerkitError(f"calibration batch {place} is not finite: {node.name!r} holds infinity")
    plan.ranges = Ranges(observed, headroom)
    plan.observe(batches, "Calibrating", observer=plan.ranges.observe)
    _give_up_layers_without_ranges(plan)


def _list_observed(plan: QuantizationPlan) -> set[OpId]:
    """Return the tensors of which a static mode may need a range."""
    return {ir.identity(x) for node in plan.method.ops() if plan.roles.of(node) for x in plan.roles.list_observed(node)}


def _give_up_layers_without_ranges(plan: QuantizationPlan) -> None:
    for node in plan.static_layers:
        if reason := next(filter(None, map(plan.ranges.why_missing, plan.roles.list_observed(node))), None):
            plan.layers[ir.identity(node)] = Layer(node, FLOAT, reason)


def _round_weights(plan: QuantizationPlan) -> None:
    """Round the weights so that they lose least on the calibration data, and choose which 4-bit ones get 8."""
    job, data = plan.job, plan.job.data.for_rounding.description
    if any(layer.precision in INTEGER_MODES and not job.uses_data_for(layer.node) for layer in plan.layers.values()):
        plan.notes.append("The weights that it shares with other methods were rounded to the nearest.")
    if compensated := apply_gptq(plan):
        count = len(group_layers(plan.layers[op_id] for op_id in compensated))
        plan.notes.append(f"GPTQ compensated the rounding errors in {counted(count, 'weight')}, on {data}.")
    correct_biases(plan)
    if count := len(plan.weights.bias_corrections):
        plan.notes.append(f"Biases were corrected in {counted(count, 'convolution')}, on {data}.")
    if job.settings.mode != AUTO:  # That gives 8 bits to as few layers as its bound allows.
        allocate_bits(plan, compensated)
    if job.cache.has_served:
        plan.notes.append("What an earlier lowering had learnt from the same data was read from the user's cache.")


def _mix_precisions(
    plan: QuantizationPlan, most_growth: float, load: ChoiceLoader | None
) -> tuple[Mapping[OpId, Layer], float | None]:
    """Return the layers that must have a higher precision, and the score for the bound if there is one."""
    settings, bound, data = plan.job.settings, plan.job.bound, plan.job.data
    if not bound:
        if settings.mode != INT8 or settings.rounding != BEST or settings.int8_inputs or settings.int8_outputs:
            return {}, None
        return refine_sensitive_layers(plan), None
    float_bytes = sum(group.count_bytes(FLOAT, plan.weights.int4) for group in group_layers(plan.layers.values()))
    search = PrecisionSearch(plan, data.validation, bound, settings.mode == AUTO, float_bytes + most_growth, load)
    promoted, score = search.meet_bound(data.given)
    if not score >= bound.least and settings.mode != AUTO:
        raise LowerkitError(f"{bound.label} cannot be met: with no layer quantized it has {bound.describe(score)}")
    return promoted, score


def _apply(
    plan: QuantizationPlan, requested: Sequence[Layer], changed: Mapping[OpId, Layer], *, has_float16: bool
) -> MethodGraph:
    """Return a quantized copy of the method as a backend gets it, with some layers other than in the plan."""
    layers = {**plan.layers, **changed}
    quantized = plan.apply(list_precisions(layers))
    _note_float_ops(quantized, plan.roles, [*requested, *layers.values()], has_float16=has_float16)
    return quantized


def _note_float_ops(method: MethodGraph, roles: Roles, choices: Sequence[Layer], *, has_float16: bool) -> None:
    """Note on each op why it was left in float, for a backend without float to give as its reason to decline."""
    chosen = {ir.identity(one.node): one.reason for one in choices if one.precision == FLOAT}
    reasons = roles.obstacles | chosen
    for node in method.ops():
        is_quantized_table = is_table(node) and any(map(ir.quantized_weight, node.all_input_nodes))
        ir.set_why_in_float(node, None if is_quantized_table else reasons.get(ir.identity(node)))
        if has_float16 and ir.identity(node) in chosen:  # A backend may compute in float16 unless it is told.
            ir.add_mark(node, ir.Mark.IN_FLOAT32)
