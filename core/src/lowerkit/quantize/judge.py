"""Runs choices of precisions in PyTorch, to measure what each loses and which layers lose it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.float16.rounding import Float16Rounding
from lowerkit.ir import MethodGraph, OpId
from lowerkit.ir.evaluate import Observer, run
from lowerkit.quantize.accuracy import NOISELESS, overall_sqnr, sqnr
from lowerkit.quantize.annotate import Annotator
from lowerkit.quantize.layers import Precisions
from lowerkit.settings import FLOAT
from lowerkit.signature import structure
from lowerkit.signature.signature import Signature

# Ranking takes a run for each layer, so it uses only this many batches.
_BATCHES_FOR_RANKING = 2
# A layer's own SQNR is measured on at most about this many of its values.
_SAMPLES = 1 << 16


class Harm(NamedTuple):
    """The SQNR that the outputs are left with if only this op is quantized."""

    node: Node
    sqnr: float


@dataclass
class Judge:
    """Compares quantized copies of one method with the float one, on the same batches of flat inputs."""

    annotator: Annotator
    signature: Signature
    batches: Sequence[Sequence[Any]]

    def measure_worst_sqnr(self, precisions: Precisions) -> float:
        """Return the least SQNR of any output on any batch. Unseen inputs are likelier to meet a bound on that."""
        return self._compare(self.annotator.apply(precisions), self.batches)

    def measure_each_result(self, precisions: Precisions) -> dict[int, float]:
        """Return the least SQNR of each float result on any batch, by its place among the runtime's results."""
        return self._compare_each(self.annotator.apply(precisions), self.batches)

    def rank_by_harm(self, precisions: Precisions) -> list[Harm]:
        """Return what each quantized layer, and each join between them, loses by itself, the most harmful first."""
        batches, joins = self.batches[:_BATCHES_FOR_RANKING], self.annotator.find_joins(precisions)
        harms = []
        for node in self.annotator.method.ops():
            op_id = ir.identity(node)
            if precisions.get(op_id, FLOAT) != FLOAT:
                alone = self.annotator.apply({op_id: precisions[op_id]})
            elif op_id in joins:
                alone = self.annotator.round_one_result(op_id, joins[op_id])
            else:
                continue
            harms.append(Harm(node, self._compare(alone, batches)))
        return sorted(harms, key=lambda harm: harm.sqnr)

    def measure_each_layer(self, precisions: Precisions) -> dict[OpId, float]:
        """Return the SQNR of each layer's result on the first batch, which includes what earlier layers lost."""
        exact: dict[OpId, torch.Tensor] = {}
        ratios: dict[OpId, float] = {}

        def observe(node: Node, result: Any) -> None:
            if (op_id := ir.identity(node)) in precisions and isinstance(result, torch.Tensor):
                odd_step = result.numel() // _SAMPLES * 2 + 1  # An even one could meet only a few of the channels.
                sample = result.flatten()[::odd_step].clone()
                ratios[op_id] = overall_sqnr(sample, exact.setdefault(op_id, sample))

        # The first run fills `exact`, and the second is compared with that.
        for method in (self.annotator.method, self.annotator.apply(precisions)):
            self._run(method, self.batches[0], {}, observe)
        return ratios

    def make_function(self, precisions: Precisions) -> Callable[..., Any]:
        """Return the quantized method as a function that is called like the model, for the user's metric."""
        method, signature = self.annotator.apply(precisions), self.signature
        state: dict[str, torch.Tensor] = {}

        def quantized_model(*args: Any, **kwargs: Any) -> Any:
            results = self._run(method, signature.checked(signature.flatten(args, kwargs)), state)
            return structure.build(signature.outputs, iter(results[len(signature.written) :]))

        return quantized_model

    def _compare(self, method: MethodGraph, batches: Sequence[Sequence[Any]]) -> float:
        """Return the least SQNR on `batches`, which are the first of the judge's own."""
        return min(self._compare_each(method, batches).values(), default=NOISELESS)

    def _compare_each(self, method: MethodGraph, batches: Sequence[Sequence[Any]]) -> dict[int, float]:
        worst: dict[int, float] = {}
        for results, exact_results in zip(self._run_all(method, batches), self._exact_results, strict=False):
            for index, (got, want) in enumerate(zip(results, exact_results, strict=True)):
                if (ratio := sqnr(got, want)) is not None:
                    worst[index] = min(ratio, worst.get(index, ratio))
        return worst

    @cached_property
    def _exact_results(self) -> list[list[Any]]:
        return self._run_all(self.annotator.method, self.batches)

    def _run_all(self, method: MethodGraph, batches: Sequence[Sequence[Any]]) -> list[list[Any]]:
        state: dict[str, torch.Tensor] = {}
        return [self._run(method, inputs, state) for inputs in batches]

    def _run(
        self,
        method: MethodGraph,
        inputs: Sequence[Any],
        state: dict[str, torch.Tensor],
        observe: Observer | None = None,
    ) -> list[Any]:
        """Make one call, in which the ops that are in float16 err as they will on a device."""
        rounding = Float16Rounding(self.annotator.roles.longest_float16_sum)

        def round_and_observe(node: Node, result: Any) -> None:
            rounding.round_result(node, result)
            if observe:
                observe(node, result)

        return run(method, inputs, state, rounding.round_operands, round_and_observe)
