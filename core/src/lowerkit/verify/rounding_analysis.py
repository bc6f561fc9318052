"""Measures how far rounding alone can move the results of some calls, by running their graphs with noise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.evaluate import Observer, Watcher
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE
from lowerkit.verify.calls import Probe
from lowerkit.verify.choices import Choices
from lowerkit.verify.error_bound import ErrorBound
from lowerkit.verify.perturbation import Perturber, Precision
from lowerkit.verify.probes import replay
from lowerkit.verify.ties import Operand, Ties

# The gains of the noisy runs, in rounds. After each round the near ties are flipped. A sound program seldom needs more
# than the first run. The doubled noise also moves a quantized value that lies in the middle of its step.
_ROUNDS = ((1,), (1, 1, 1, 2, 2), (1, 1, 1, 1, 2, 2))


class RoundingAnalysis:
    """The error bound of each result of some calls. Each run takes time, so `widen` makes one only when asked."""

    def __init__(
        self,
        probes: Sequence[Probe],
        graphs: Mapping[str, MethodGraph],
        precision: Precision,
        choices: Choices | None = None,
    ) -> None:
        """With `choices`, every run makes those, so that their ties move nothing."""
        self._probes, self._graphs, self._precision, self._choices = probes, graphs, precision, choices
        self._ties = Ties()
        self._bounds: dict[tuple[Probe, int], ErrorBound] = {}
        for probe, results in zip(probes, self._replay(self._ties.watch_exact_run()), strict=True):
            for index, result in enumerate(results):
                if isinstance(result, torch.Tensor | float):
                    step = _step_of(graphs[probe.method.name], index - len(results))
                    self._bounds[probe, index] = ErrorBound(torch.as_tensor(result), step)
        self._runs = self._make_runs()
        self.widen()

    def bound_of(self, probe: Probe, index: int) -> ErrorBound | None:
        """Return what is known so far of one result, unless it is neither a tensor nor a float."""
        return self._bounds.get((probe, index))

    def bound_of_operand(self, operand: Operand) -> ErrorBound | None:
        """Return the same of an operand of a decision."""
        return self._ties.bound_of(operand)

    def widen(self) -> bool:
        """Make one more run, and return False if none is left."""
        return next(self._runs, False)

    def _make_runs(self) -> Iterator[bool]:
        seed = 0
        for gains in _ROUNDS:
            for gain in gains:
                seed += 1
                perturber = Perturber(seed, gain, self._precision)
                watcher = _chain(perturber.perturb_operands, self._ties.watch_noisy_run(gain))
                for bound, result in self._run(watcher, perturber.perturb_result):
                    bound.add_noisy_run(result, gain)
                yield True
            for sign in (1, -1) if self._ties else ():
                for bound, result in self._run(self._ties.flip(sign)):
                    bound.add_flipped_run(result)
                yield True

    def _run(self, watcher: Watcher, observer: Observer | None = None) -> Iterator[tuple[ErrorBound, torch.Tensor]]:
        # A perturbed value may become an index that is out of range. Such a run teaches nothing.
        with suppress(RuntimeError, IndexError):
            for probe, results in zip(self._probes, self._replay(watcher, observer), strict=True):
                for index, result in enumerate(results):
                    if bound := self.bound_of(probe, index):
                        yield bound, torch.as_tensor(result)

    def _replay(self, watcher: Watcher, observer: Observer | None = None) -> list[list[Any]]:
        if not self._choices:
            return replay(self._probes, self._graphs, watcher, observer)
        choose_operands, choose_result = self._choices.follow()

        def observe(node: Node, result: Any) -> None:
            if observer:
                observer(node, result)
            choose_result(node, result)

        return replay(self._probes, self._graphs, _chain(watcher, choose_operands), observe)


def _chain(first: Watcher, second: Watcher) -> Watcher:
    return lambda node, arguments: second(node, first(node, arguments))


def rounds_activations(method: MethodGraph) -> bool:
    """Return whether the method quantizes activations, so that a tiny difference can move a value by a whole step."""
    return any(op_info.family(node).startswith(("quantize_", "round_rows")) for node in method.ops())


def _step_of(method: MethodGraph, place: int) -> float:
    """Return the gap between the values that a result can have, if its last op leaves it on a grid, and else 0.

    A short result may meet no tie by chance, so noise alone would not show that it can move by a step. `place` counts
    from the end of the results, since the inputs that the method writes to come first.
    """
    node = method.results[place] if -place <= len(method.results) else None
    while isinstance(node, Node) and op_info.only_moves_data(node):
        node = node.args[0]
    if isinstance(node, Node) and node.target is DEQUANTIZE:
        return float(ir.arguments(node)["scale"])
    return 1.0 if isinstance(node, Node) and node.target is QUANTIZE else 0.0
