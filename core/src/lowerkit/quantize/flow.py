"""Quantizes one method: choose the layers, calibrate, meet the user's bound, and round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.quantized import QParams
from lowerkit.quantize import int8_io
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.calibrate import Ranges, calibrate
from lowerkit.quantize.half import choose_float16
from lowerkit.quantize.judge import Harm, Judge
from lowerkit.quantize.layers import Layer, choose_layers, is_table, list_precisions, read_requested
from lowerkit.quantize.roles import Roles, find_roles, require_modes
from lowerkit.quantize.search import raise_to_meet_bound
from lowerkit.settings import FLOAT, FP16, INT8, Request
from lowerkit.signature.signature import Signature


@dataclass(frozen=True)
class Quantization:
    """A quantized method, and how it came to be so."""

    mode: str
    # This is the quantized PyTorch model, against which the program is verified.
    method: MethodGraph
    signature: Signature
    layers: Mapping[OpId, Layer]
    judge: Judge
    # These have the qparams of the flat inputs and results that are int8.
    inputs: Mapping[int, QParams]
    outputs: Mapping[int, QParams]
    # This tells the user what is wrong with the calibration data, if anything is.
    calibration_warning: str

    def measure_each_layer(self) -> dict[OpId, float]:
        """Return the SQNR of each layer's result."""
        return self.judge.measure_each_layer(list_precisions(self.layers))

    def estimate_each_result(self) -> dict[int, float]:
        """Return the SQNR that each result will have on a CPU that adds in float16, if any layer is in float16."""
        precisions = list_precisions(self.layers)
        return self.judge.measure_each_result(precisions) if FP16 in precisions.values() else {}

    def rank_by_harm(self) -> list[Harm]:
        """Return the quantized ops, those that lose most by themselves first. This takes a run for each."""
        return self.judge.rank_by_harm(list_precisions(self.layers))


def quantize(method: MethodGraph, request: Request, signature: Signature, example: Sequence[Any]) -> Quantization:
    """Return a quantized copy of the method, as the request asks for it."""
    settings = request.quantize
    assert settings
    require_modes(settings.modes, request.backends)
    roles = find_roles(method, request.backends)
    requested = read_requested(method, request.model, settings)
    float16 = choose_float16(method, requested, roles)
    chosen = {**choose_layers(requested, roles, settings.group_size), **float16.layers}
    layers = {op_id: chosen[op_id] for op_id in map(ir.identity, method.ops()) if op_id in chosen}
    roles = roles.without({ir.identity(op.node) for op in requested if op.precision in (FLOAT, FP16)})

    batches, ranges = Batches(request.calibration, signature), Ranges()
    if INT8 in settings.modes:
        if request.calibration is None:
            raise LowerkitError(
                "quantize='int8' needs calibration=, an iterable of typical inputs. 'int8-dynamic' needs none"
            )
        observed = {tensor for node in method.ops() if roles.of(node) for tensor in roles.list_observed(node)}
        ranges = calibrate(method, batches.read(), observed)
        layers |= _find_layers_without_ranges(layers, roles, ranges)
    elif request.calibration is not None:
        batches.read_those_to_keep()

    annotator = Annotator(method, roles, ranges, settings.group_size, float16.followers)
    judge = Judge(annotator, signature, batches.kept or [list(example)])
    layers |= raise_to_meet_bound(settings, list_precisions(layers), judge)

    quantized = annotator.apply(list_precisions(layers))
    _explain_float_ops(quantized, roles, [*requested, *layers.values()])
    if FP16 in settings.modes:
        _keep_in_float32(quantized, [*requested, *layers.values()])
    stored_signature, inputs = int8_io.take_int8(quantized, signature) if settings.int8_inputs else (signature, {})
    outputs = int8_io.return_int8(quantized, signature) if settings.int8_outputs else {}
    warning = _warn_of_constant_inputs(batches, method, signature)
    return Quantization(settings.mode, quantized, stored_signature, layers, judge, inputs, outputs, warning)


def _warn_of_constant_inputs(batches: Batches, method: MethodGraph, signature: Signature) -> str:
    names = [repr(signature.inputs[x].name) for x in batches.find_constant_inputs() if method.inputs[x].users]
    if not names:
        return ""
    return (
        f"the calibration data of method {method.name!r} is constant: every batch has only one value in "
        f"{' and '.join(names)}. Neither the ranges nor the accuracy found on it hold for other values, so calibrate "
        "on typical inputs."
    )


def _find_layers_without_ranges(layers: Mapping[OpId, Layer], roles: Roles, ranges: Ranges) -> dict[OpId, Layer]:
    """Return the static layers that must stay in float after all, as calibration found no range for a tensor."""
    in_float = {}
    for op_id, layer in layers.items():
        if layer.precision == INT8 and not is_table(layer.node):
            reasons = [reason for x in roles.list_observed(layer.node) if (reason := ranges.why_missing(x))]
            if reasons:
                in_float[op_id] = Layer(layer.node, FLOAT, reasons[0])
    return in_float


def _explain_float_ops(method: MethodGraph, roles: Roles, choices: Sequence[Layer]) -> None:
    """Note on each op why it was left in float, for a backend without float to give as its reason to decline."""
    reasons = roles.obstacles | {ir.identity(one.node): one.reason for one in choices if one.precision == FLOAT}
    for node in method.ops():
        is_quantized_table = is_table(node) and any(map(ir.quantized_weight, node.all_input_nodes))
        ir.set_why_in_float(node, None if is_quantized_table else reasons.get(ir.identity(node)))


def _keep_in_float32(method: MethodGraph, choices: Sequence[Layer]) -> None:
    """Mark the ops that were chosen to stay in float32, for a backend that computes in float16 unless it is told."""
    in_float32 = {ir.identity(one.node) for one in choices if one.precision == FLOAT}
    for node in method.ops():
        if ir.identity(node) in in_float32:
            ir.add_mark(node, ir.Mark.IN_FLOAT32)
