"""Measures how far rounding alone can move the results of some calls, by running their graphs with noise."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.ir.evaluate import Observer, Watcher
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE
from lowerkit.verify.calls import Probe
from lowerkit.verify.choices import Choices
from lowerkit.verify.error_bound import ErrorBound
from lowerkit.verify.perturbation import Perturber, Precision
from lowerkit.verify.probes import replay
from lowerkit.verify.ties import Operand, at_each_decision, flip_ties, is_decision

# The gains of the noisy runs, in rounds. After each round the near ties are flipped. A sound program seldom needs more
# than the first run. The doubled noise also moves a quantized value that lies in the middle of its step.
_ROUNDS = ((1,), (1, 1, 1, 2, 2), (1, 1, 1, 1, 2, 2))


class RoundingAnalysis:
    """Learns the error bounds of some calls. Each run takes time, so `widen` makes one only when asked."""

    def __init__(self, probes: Sequence[Probe], precision: Precision, choices: Choices | None = None) -> None:
        """With `choices`, every run makes those, so that their ties move nothing."""
        self._probes, self._precision, self._choices = probes, precision, choices
        # This is what is known so far of each result, by its probe and its index, and of each `Operand` of a decision.
        self.bounds: dict[Hashable, ErrorBound] = {}
        # The answers for a quantized method come from its graph, so only its decisions would be worth another run.
        graphs = {probe.graph for probe in probes}
        is_known = all(probe.unquantized for probe in probes) and not choices
        if is_known and not any(is_decision(op) for graph in graphs for op in graph.ops()):
            exact = [probe.expected for probe in probes]
        else:
            exact = list(self._replay(at_each_decision(self._add_operand)))
        self._has_decisions = bool(self.bounds)
        for probe, results in zip(probes, exact, strict=True):
            for index, result in enumerate(results):
                if isinstance(result, torch.Tensor | float):
                    self.bounds[probe, index] = ErrorBound(torch.as_tensor(result), _step_of(probe.find_result(index)))
        self._runs = self._make_runs()
        self.widen()

    def widen(self) -> bool:
        """Make one more run, and return False if none is left."""
        return next(self._runs, False)

    def _make_runs(self) -> Iterator[bool]:
        seed = 0
        for gains in _ROUNDS:
            for gain in gains:
                seed += 1
                perturber = Perturber(seed, gain, self._precision)
                watcher = _chain(perturber.perturb_operands, at_each_decision(partial(self._measure_operand, gain)))
                for bound, result in self._run(watcher, perturber.perturb_result):
                    bound.add_noisy_run(result, gain)
                yield True
            for sign in (1, -1) if self._has_decisions else ():
                for bound, result in self._run(flip_ties(self.bounds, sign)):
                    bound.add_flipped_run(result)
                yield True

    def _add_operand(self, operand: Operand, x: torch.Tensor) -> torch.Tensor:
        self.bounds[operand] = ErrorBound(x)
        return x

    def _measure_operand(self, gain: float, operand: Operand, x: torch.Tensor) -> torch.Tensor:
        if operand in self.bounds:
            self.bounds[operand].add_noisy_run(x, gain)
        return x

    def _run(self, watcher: Watcher, observer: Observer | None = None) -> Iterator[tuple[ErrorBound, torch.Tensor]]:
        # A perturbed value may become an index that is out of range. Such a run teaches nothing.
        with suppress(RuntimeError, IndexError):
            for probe, results in zip(self._probes, self._replay(watcher, observer), strict=True):
                for index, result in enumerate(results):
                    if bound := self.bounds.get((probe, index)):
                        yield bound, torch.as_tensor(result)

    def _replay(self, watcher: Watcher, observer: Observer | None = None) -> list[list[Any]]:
        if not self._choices:
            return replay(self._probes, watcher, observer)
        choose_operands, choose_result = self._choices.follow()

        def observe(node: Node, result: Any) -> None:
            if observer:
                observer(node, result)
            choose_result(node, result)

        return replay(self._probes, _chain(watcher, choose_operands), observe)


def _chain(first: Watcher, second: Watcher) -> Watcher:
    return lambda node, arguments: second(node, first(node, arguments))


def _step_of(node: object) -> float:
    """Return the gap between the values that a result can have, if its last op leaves it on a grid, and else 0.

    A short result may meet no tie by chance, so noise alone would not show that it can move by a step.
    """
    while isinstance(node, Node) and op_info.only_moves_data(node):
        node = node.args[0]
    if isinstance(node, Node) and node.target is DEQUANTIZE:
        return float(ir.arguments(node)["scale"])
    return 1.0 if isinstance(node, Node) and node.target is QUANTIZE else 0.0
