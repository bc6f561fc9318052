"""What quantizing a method gives, and what can be measured of it afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.quantized import QParams
from lowerkit.quantize.accuracy import Loss, overall_sqnr
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.job import Job
from lowerkit.quantize.judge import Judge
from lowerkit.quantize.layers import Layer, list_precisions
from lowerkit.quantize.measures import Sqnr
from lowerkit.quantize.ranking import Ranking, rank_by_harm
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import FLOAT, FP16


@dataclass(frozen=True)
class Quantization:
    """A quantized method, and how it came to be so."""

    # This is the quantized PyTorch model, against which the program is verified.
    method: MethodGraph
    signature: Signature
    layers: Mapping[OpId, Layer]
    job: Job
    annotator: Annotator
    # If the annotator has the method as it was before smoothing, this has what the layers gave in float after that.
    float_samples: Mapping[OpId, Tensor]
    # These have the qparams of the flat inputs and results that are int8.
    inputs: Mapping[int, QParams]
    outputs: Mapping[int, QParams]
    # This is what it reached for the job's bound, if that has one, and how many layers were raised for that.
    score: float | None
    raised: int
    # These sentences tell what was done, and what the user must hear of. A warning may be empty.
    notes: Sequence[str]
    warnings: Sequence[str]

    @property
    def is_lossy(self) -> bool:
        return any(layer.precision != FLOAT for layer in self.layers.values())

    @cached_property
    def loss_on_data(self) -> Loss:
        """What the method loses in each batch of the user's calibration data."""
        if not (batches := self.job.data.given.batches) or not self.is_lossy:
            return Loss()
        return Judge(self.annotator, self.job.study, batches).compare(self._in_and_out_in_float)

    @property
    def hardest_place(self) -> int | None:
        """The place of the batch that loses most in that data, if any was measured."""
        return next(iter(Sqnr().rank_calls(self.loss_on_data)), None)

    def measure_each_layer(self) -> dict[OpId, float]:
        """Return the SQNR of each layer's result on one batch, which includes what earlier layers lost."""
        judge = Judge(self.annotator, self.job.study, self.job.data.one_batch)
        exact = self.float_samples or judge.sample_each_layer(self.annotator.method, self.layers)
        samples = judge.sample_each_layer(self._in_and_out_in_float, self.layers)
        return {op_id: overall_sqnr(sample, exact[op_id]) for op_id, sample in samples.items() if op_id in exact}

    def measure_on_own_text(self) -> Loss:
        """Return what a language model loses on text that it wrote, and that it was not calibrated on."""
        return Judge(self.annotator, self.job.study, self.job.data.own_text.batches).compare(self._in_and_out_in_float)

    def estimate_each_result(self) -> dict[int, float]:
        """Return the SQNR that each result will have on a CPU that adds in float16, if any layer is in float16."""
        if FP16 not in list_precisions(self.layers).values():
            return {}
        return {index: min(calls) for index, calls in self._judge.compare(self._in_and_out_in_float).sqnrs.items()}

    def rank_by_harm(self, *, is_urgent: bool) -> Ranking:
        """Rank the quantized layers and the joins by what each loses alone. `is_urgent` allows that to take long."""
        batches, given = self.job.data.judged.batches, self.job.data.given.batches
        if is_urgent and (place := self.hardest_place) is not None and batches.source is given.source:
            batches = batches.with_hardest([place])
        return rank_by_harm(self.annotator, self.job, self.layers, batches, is_urgent=is_urgent)

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.annotator, self.job.study, self.job.data.judged.batches)

    @property
    def _in_and_out_in_float(self) -> MethodGraph:
        return self.annotator.apply(list_precisions(self.layers)) if self.inputs or self.outputs else self.method
