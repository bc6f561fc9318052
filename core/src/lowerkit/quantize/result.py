"""What quantizing a method gives, and what can be measured of it afterwards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.quantized import QParams
from lowerkit.quantize.calibration.batches import Batches
from lowerkit.quantize.layers.precisions import Layer
from lowerkit.quantize.layers.weights import Int4Format
from lowerkit.quantize.metrics.bounds import Bound
from lowerkit.quantize.metrics.loss import Loss, overall_sqnr
from lowerkit.quantize.metrics.measures import Sqnr
from lowerkit.quantize.metrics.outputs import OutputRoles
from lowerkit.quantize.mixed_precision.sensitivity import Ranking, rank_by_sensitivity
from lowerkit.quantize.plan import QuantizationPlan
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import FLOAT, FP16


@dataclass(frozen=True)
class Quantization:
    """A quantized method, and how it came to be so."""

    # This is the quantized PyTorch model, against which the program is verified.
    method: MethodGraph
    signature: Signature
    layers: Mapping[OpId, Layer]
    int4: Int4Format
    # These have the qparams of the flat inputs and results that are int8.
    inputs: Mapping[int, QParams]
    outputs: Mapping[int, QParams]
    output_roles: OutputRoles
    # This is all the calibration data that the user gave.
    calibration: Batches
    # This is the accuracy that it had to keep, if any, and the score that it reached for that.
    bound: Bound | None
    score: float | None
    # This is the number of layers that the search gave a higher precision.
    promoted: int
    # These sentences tell what was done, and what the user must hear of. A warning may be empty.
    notes: Sequence[str]
    warnings: Sequence[str]
    _plan: QuantizationPlan

    @property
    def is_lossy(self) -> bool:
        return any(layer.precision != FLOAT for layer in self.layers.values())

    @property
    def validation(self) -> Batches:
        """The data on which precisions are chosen."""
        return self._plan.job.data.validation

    @property
    def written(self) -> Batches:
        """Data that the method has written and was not calibrated on. It is written when it is first asked for."""
        return self._plan.job.data.written

    def make_function(self) -> Callable[..., Any]:
        """Return the quantized model in PyTorch, as a function that is called like the float one."""
        return self._plan.make_function(self._plan.precisions)

    def measure_loss(self, batches: Batches) -> Loss:
        """Return what the quantized model loses in each batch, in PyTorch."""
        return self._plan.measure_loss(self._with_float_borders, batches)

    @cached_property
    def loss_on_calibration(self) -> Loss:
        return self.measure_loss(self.calibration) if self.calibration and self.is_lossy else Loss()

    @property
    def hardest_place(self) -> int | None:
        """The place of the calibration batch that loses most, if any was measured."""
        return next(iter(Sqnr().rank_calls(self.loss_on_calibration)), None)

    def measure_each_layer(self) -> dict[OpId, float]:
        """Return the SQNR of each layer's result on one batch, which includes what earlier layers lost."""
        exact = self._plan.sample_each_layer(self._plan.method)
        samples = self._plan.sample_each_layer(self._with_float_borders)
        return {op_id: overall_sqnr(sample, exact[op_id]) for op_id, sample in samples.items() if op_id in exact}

    def estimate_each_result(self) -> dict[int, float]:
        """Return the SQNR that each result will have on a CPU that adds in float16, if any layer is in float16."""
        if not any(layer.precision == FP16 for layer in self.layers.values()):
            return {}
        return {index: min(calls) for index, calls in self.measure_loss(self.validation).sqnrs.items()}

    def rank_by_sensitivity(self, *, is_urgent: bool) -> Ranking:
        """Rank the quantized layers and the joins by what each loses alone. `is_urgent` allows that to take long."""
        batches = self.validation
        if is_urgent and (place := self.hardest_place) is not None and batches.source is self.calibration.source:
            batches = batches.with_hardest([place])
        return rank_by_sensitivity(self._plan, batches, is_urgent=is_urgent)

    @property
    def _with_float_borders(self) -> MethodGraph:
        return self._plan.apply(self._plan.precisions) if self.inputs or self.outputs else self.method
