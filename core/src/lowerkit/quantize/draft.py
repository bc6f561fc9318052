"""A method on its way to being quantized, and the steps in which it learns from calibration data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, OpId
from lowerkit.quantize import joins
from lowerkit.quantize.allot_bits import allot_bits
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.bounds import choose_measure
from lowerkit.quantize.calibrate import Ranges, calibrate
from lowerkit.quantize.channels import survey
from lowerkit.quantize.gptq import compensate, correct_biases
from lowerkit.quantize.job import Job
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import Layer, is_table, list_precisions
from lowerkit.quantize.roles import Roles
from lowerkit.quantize.smoothing import list_tensors_to_survey, smooth
from lowerkit.quantize.units import list_units
from lowerkit.settings import AUTO, FLOAT, INT8, INTEGER_MODES
from lowerkit.wording import counted


@dataclass
class Draft:
    """Its graph is still in float. Each step may give some layers another precision."""

    method: MethodGraph
    job: Job
    roles: Roles
    layers: dict[OpId, Layer]
    # These sentences tell the user what was done.
    notes: list[str] = field(default_factory=list)

    @property
    def precisions(self) -> dict[OpId, str]:
        return list_precisions(self.layers)

    @property
    def has_static_layers(self) -> bool:
        return any(layer.precision == INT8 and not is_table(layer.node) for layer in self.layers.values())

    @property
    def learns_from_data(self) -> bool:
        return self.job.uses_data and any(layer.precision in INTEGER_MODES for layer in self.layers.values())

    def smooth_channels(self) -> Mapping[OpId, float]:
        """Even out the channels that the layers read and write, and return the headroom that their ranges then need."""
        method, job, roles, is_static = self.method, self.job, self.roles, self.has_static_layers
        by_channel = list_tensors_to_survey(method, self.precisions)
        if is_static:
            by_channel |= {(ir.identity(node), -1) for node in joins.list_residual_sums(method, roles)}
        as_a_whole = self._list_observed() if is_static else set()
        found = survey(job.study, method, job.data.calibration.batches, by_channel, as_a_whole)
        if is_static:
            self._give_up_layers_without(found.ranges)
            self.layers |= joins.keep_uneven_streams_in_float(method, roles, found)

        has_int8_borders = job.settings.int8_inputs or job.settings.int8_outputs
        smoothed = smooth(method, self.precisions, roles, found, job.learns, has_int8_borders=has_int8_borders)
        roles.obstacles.update(dict.fromkeys(smoothed.added, "it evens out channels before or after they are in int8"))
        if smoothed.layers:
            note = f"Channels were evened out around {counted(len(smoothed.layers), 'layer')}"
            if smoothed.added:
                note += f", which adds {counted(len(smoothed.added), 'multiplication')} in float"
            self.notes.append(f"{note}.")
        return smoothed.headroom

    def find_ranges(self, headroom: Mapping[OpId, float] | None) -> Ranges:
        """Return the ranges that static int8 needs. `headroom` is as for `Ranges`."""
        data = self.job.data
        if not data.calibration.batches:
            raise LowerkitError(
                "quantize='int8' needs calibration=, an iterable of typical inputs. 'int8-dynamic' needs none"
            )
        ranges = calibrate(self.job.study, self.method, data.calibration.batches, self._list_observed(), headroom)
        self._give_up_layers_without(ranges)
        return ranges

    def round_weights(self, annotator: Annotator) -> None:
        """Round the weights so that they lose least on the calibration data, and choose which 4-bit ones get 8."""
        job, weights = self.job, annotator.weights
        batches, description = job.data.for_rounding.batches, job.data.for_rounding.description
        own = {op_id: layer.precision for op_id, layer in self.layers.items() if job.learns(layer.node)}
        if any(layer.precision in INTEGER_MODES for op_id, layer in self.layers.items() if op_id not in own):
            self.notes.append("The weights that it shares with other methods were rounded to the nearest.")
        if compensated := compensate(job.study, self.method, batches, own, weights):
            count = len(list_units(self.layers[op_id] for op_id in compensated))
            self.notes.append(f"Rounding errors were compensated in {counted(count, 'weight')}, on {description}.")
        correct_biases(job.study, self.method, batches, self.precisions, weights)
        if count := len(weights.bias_corrections):
            self.notes.append(f"Biases were corrected in {counted(count, 'convolution')}, on {description}.")
        if job.settings.mode != AUTO:  # That gives 8 bits to as few layers as its bound allows.
            judge = Judge(annotator, job.study, batches)
            self.layers |= allot_bits(self.layers, compensated, judge, choose_measure(job.study))

    def _list_observed(self) -> set[OpId]:
        """Return the tensors of which static int8 may need a range."""
        ops = [node for node in self.method.ops() if self.roles.of(node)]
        return {ir.identity(tensor) for node in ops for tensor in self.roles.list_observed(node)}

    def _give_up_layers_without(self, ranges: Ranges) -> None:
        """Leave in float the static layers that have a tensor for which calibration found no range."""
        for op_id, layer in self.layers.items():
            if layer.precision == INT8 and not is_table(layer.node):
                reasons = [reason for x in self.roles.list_observed(layer.node) if (reason := ranges.why_missing(x))]
                if reasons:
                    self.layers[op_id] = Layer(layer.node, FLOAT, reasons[0])
