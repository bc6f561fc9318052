"""Runs choices of precisions in PyTorch, to measure what each loses and which layers lose it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.float16.rounding import Float16Rounding
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.evaluate import Observer, Watcher, run
from lowerkit.logs import show_progress
from lowerkit.quantize.accuracy import Loss
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.layers import Precisions
from lowerkit.quantize.measures import Measure
from lowerkit.quantize.sensitivity import estimate_harms
from lowerkit.quantize.study import Study
from lowerkit.runtime.signature import structure
from lowerkit.settings import FP16

# Up to so many changes are each measured by a run of their own, on the first number of batches. More are estimated
# together, on the second.
MOST_MEASURED = 16
_BATCHES_TO_MEASURE, _BATCHES_TO_ESTIMATE = 2, 8
# A layer's own SQNR is measured on at most about this many of its values.
_SAMPLES = 1 << 16
# The float results of up to so many batches are kept. Those of more are computed again for each comparison.
_MOST_KEPT = 32


@dataclass
class Judge:
    """Compares quantized copies of one method with the float one, on the same batches of flat inputs."""

    annotator: Annotator
    study: Study
    batches: Batches

    def measure(self, precisions: Precisions) -> Loss:
        return self.compare(self.annotator.apply(precisions))

    def compare(self, method: MethodGraph) -> Loss:
        """Return what a quantized copy of the method loses in each of the batches."""
        pairs: Iterable[tuple[list[Any], list[Any]]]
        if len(self.batches) <= _MOST_KEPT:
            pairs = zip(self._run_all(method), self.exact_results, strict=True)
        else:
            pairs = zip(self._run_all(method), self._run_all(self.annotator.method), strict=True)
            pairs = show_progress(pairs, "Measuring the loss", "batch", len(self.batches))
        loss = Loss()
        for results, exact_results in pairs:
            loss.add_call(results, exact_results, self.study.logits)
        return loss

    @cached_property
    def exact_results(self) -> list[list[Any]]:
        return list(self._run_all(self.annotator.method))

    def find_harms(self, changes: Sequence[Precisions], precisions: Precisions, measure: Measure) -> list[float]:
        """Return the harm that each change does to the float method by itself.

        A change quantizes a few layers, or one join. A join has the scale that it gets under `precisions`.
        """
        estimates = self.estimate_harms(changes, precisions, measure)
        return self.measure_harms(changes, precisions, measure) if estimates is None else estimates

    def estimate_harms(
        self, changes: Sequence[Precisions], precisions: Precisions, measure: Measure
    ) -> list[float] | None:
        """Return the harms from one backward pass, unless they are few enough to measure, or that cannot tell them."""
        # The errors of float16 come from the ops that follow a layer too, so only a run shows them.
        if len(changes) > MOST_MEASURED and not any(FP16 in change.values() for change in changes):
            simulations = self.annotator.list_simulations(changes, precisions)
            batches = self.batches.sample(_BATCHES_TO_ESTIMATE)
            if harms := estimate_harms(self.study, self.annotator.method, batches, measure, simulations):
                return [sum(harms[one] for one in change.items()) for change in changes]
        return None

    def measure_harms(self, changes: Sequence[Precisions], precisions: Precisions, measure: Measure) -> list[float]:
        """Return the harms from a run for each change."""
        joins = self.annotator.find_joins(precisions)
        on_few = replace(self, batches=self.batches.sample(_BATCHES_TO_MEASURE))

        def measure_alone(change: Precisions) -> float:
            op_id = next(iter(change))
            alone = (
                self.annotator.round_one_result(op_id, joins[op_id]) if op_id in joins else self.annotator.apply(change)
            )
            return measure.read_harm(on_few.compare(alone))

        return list(map(measure_alone, show_progress(changes, "Ranking layers", "layer")))

    def sample_each_layer(self, method: MethodGraph, layers: Collection[OpId]) -> dict[OpId, torch.Tensor]:
        """Return some of the values that each layer gives on the first batch."""
        samples: dict[OpId, torch.Tensor] = {}

        def observe(node: Node, result: Any) -> None:
            if (op_id := ir.identity(node)) in layers and isinstance(result, torch.Tensor) and op_id not in samples:
                odd_step = result.numel() // _SAMPLES * 2 + 1  # An even one could meet only a few of the channels.
                samples[op_id] = result.flatten()[::odd_step].clone()

        next(self._run_all(method, observe))
        return samples

    def make_function(self, precisions: Precisions) -> Callable[..., Any]:
        """Return the quantized method as a function that is called like the model, for the user's metric."""
        method, signature = self.annotator.apply(precisions), self.study.signature
        state: dict[str, torch.Tensor] = {}

        def quantized_model(*args: Any, **kwargs: Any) -> Any:
            results = run(method, signature.checked(signature.flatten(args, kwargs)), state, *self._err_in_float16())
            return structure.build(signature.outputs, iter(results[len(signature.written) :]))

        return quantized_model

    def _run_all(self, method: MethodGraph, observe: Observer | None = None) -> Iterator[list[Any]]:
        return self.study.run_all(method, self.batches, *self._err_in_float16(observe))

    def _err_in_float16(self, observe: Observer | None = None) -> tuple[Watcher, Observer]:
        """Return the hooks with which the ops that are in float16 err as they will on a device."""
        rounding = Float16Rounding(self.annotator.roles.longest_float16_sum)

        def round_and_observe(node: Node, result: Any) -> None:
            rounding.round_result(node, result)
            if observe:
                observe(node, result)

        return rounding.round_operands, round_and_observe
