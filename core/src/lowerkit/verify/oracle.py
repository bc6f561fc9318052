"""The test oracle: judges the answers to calls, within the tolerance or else within what rounding explains."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.report.verdict import DEPENDS_ON_RANDOM_NUMBERS
from lowerkit.verify.calls import Kind, Probe
from lowerkit.verify.choices import Choices, Inspector
from lowerkit.verify.compare import (
    DEFAULT_TOLERANCE,
    TOLERANCES,
    Comparison,
    ErrorLimits,
    compare,
    compare_within,
    count_differences,
    form_differs,
)
from lowerkit.verify.perturbation import Precision
from lowerkit.verify.rounding_analysis import RoundingAnalysis

# In float32, rounding explains no more error than this.
_FLOAT32_CAP = 0.02
# This is the most in half precision.
_HALF_CAP = 0.1
# This is the most where activations are quantized.
_QUANTIZED_CAP = 0.25
_FLOAT32 = Precision()
# An analysis takes several runs, so it is made only once a comparison needs it.
_LazyAnalysis: TypeAlias = Callable[[], RoundingAnalysis]


class Mismatch(Exception):
    """An answer to this call is wrong."""

    def __init__(self, reason: str, call: Probe) -> None:
        super().__init__(reason)
        self.call = call


class Oracle:
    """Knows the right answers to some calls, and the graphs from which it learns what rounding does to them."""

    def __init__(self, probes: list[Probe], fixed_tolerance: float | None) -> None:
        """`fixed_tolerance` is the user's own bound, which replaces both the tolerance and the error bound."""
        self.probes, self._fixed_tolerance = probes, fixed_tolerance
        graphs = {probe.method.name: probe.graph for probe in probes}
        self.has_state = any(probe.method.signature.stateful for probe in probes)
        self._limits = {name: _choose_limits(graph) for name, graph in graphs.items()}
        self.random_results = {name: _find_random_results(graph) for name, graph in graphs.items()}
        # One analysis serves all the calls of the methods that have state, and its key has no probe.
        self._analyses: dict[tuple[Probe | None, Precision], RoundingAnalysis] = {}
        # With state, all the calls have the same choices, too.
        self._accept_scores = lru_cache(maxsize=4)(self._check_scores)

    def calls_until(self, probe: Probe) -> list[Probe]:
        """Return the calls that it takes to get the answer to this one, which is the last of them."""
        return self.probes[: self.probes.index(probe) + 1] if self.has_state else [probe]

    def judge(
        self,
        probe: Probe,
        results: Sequence[Any],
        precision: Precision = _FLOAT32,
        *,
        can_widen: bool = False,
        inspector: Inspector | None = None,
    ) -> list[Comparison]:
        """Compare each result of a call, and raise a Mismatch at the first that is wrong.

        Args:
            precision: How coarsely the backends computed.
            can_widen: Whether ops remain that could be kept in float32.
            inspector: This tells what the program chose among ties, should its results leave a doubt.
        """
        if not len(results) == len(probe.expected) == len(probe.method.result_names):
            raise Mismatch(f"on {probe.label} it has {len(results)} results, not {len(probe.expected)}", probe)
        limits = self._limits[probe.method.name]
        if (narrow := TOLERANCES.get(precision.narrowest, 0)) > limits.tolerance:
            # On ordinary inputs, float16 must be as good as its tolerance says, or give way to float32.
            is_strict = can_widen and probe.kind is not Kind.EXTREME and limits.cap != _QUANTIZED_CAP
            cap = narrow if is_strict else max(limits.cap, _HALF_CAP)
            limits = replace(limits, tolerance=narrow, cap=cap, cap_is_strict=is_strict)
        analyze = partial(self._analyze, probe, precision)
        comparisons = self._compare_all(probe, results, probe.expected, limits, analyze)
        is_unclear = any(one.fault or one.doubt not in ("", DEPENDS_ON_RANDOM_NUMBERS) for one in comparisons)
        # An order that float16 has changed is no tie, as long as float32 can restore it.
        if is_unclear and inspector and not limits.cap_is_strict:
            comparisons = self._compare_as_chosen(probe, results, limits, precision, inspector) or comparisons
        for name, comparison in zip(probe.method.result_names, comparisons, strict=False):
            if comparison.fault:
                raise Mismatch(f"on {probe.label}, {name} {comparison.fault}", probe)
        return comparisons

    def _compare_as_chosen(
        self, probe: Probe, results: Sequence[Any], limits: ErrorLimits, precision: Precision, inspector: Inspector
    ) -> list[Comparison]:
        """Compare with a run that makes the program's choices. There is none unless those rest on the right scores."""
        if self.random_results[probe.method.name]:
            return []
        if not (choices := inspector.find_choices(probe, has_state=self.has_state)):
            return []
        if not (analyze := self._accept_scores(choices, limits, precision)):
            return []
        # From here on the graph stands for the model, so it must agree with it where each chooses for itself.
        own_results = choices.unguided[probe]
        own = self._compare_all(probe, own_results, probe.expected, limits, partial(self._analyze, probe, precision))
        if any(one.fault for one in own):
            return []
        comparisons = self._compare_all(probe, results, choices.expected[probe], limits, analyze)
        counts = map(partial(count_differences, tolerance=limits.tolerance), choices.expected[probe], probe.expected)
        return [replace(one, excused=one.excused + count) for one, count in zip(comparisons, counts, strict=False)]

    def _check_scores(self, choices: Choices, limits: ErrorLimits, precision: Precision) -> _LazyAnalysis | None:
        """If the scores that the program ranked are right, return what gives the analysis of runs that follow them."""
        analyze = cache(partial(RoundingAnalysis, choices.probes, precision, choices))
        for operand, (got, want) in choices.scores.items():
            scores = self._compare(got, want, limits, analyze, operand)
            if scores.fault or scores.doubt:
                return None
        return analyze

    def _compare_all(
        self, probe: Probe, results: Sequence[Any], expected: Sequence[Any], limits: ErrorLimits, analyze: _LazyAnalysis
    ) -> list[Comparison]:
        """Compare the results, up to the first that is wrong."""
        comparisons: list[Comparison] = []
        for index, (got, want) in enumerate(zip(results, expected, strict=True)):
            if index in self.random_results[probe.method.name]:
                result = probe.find_result(index)  # Only its form can be compared, unless its size is random too.
                has_random_size = result is not None and bool(ir.data_dependent_sizes(result))
                fault = "" if has_random_size else form_differs(got, want)
                comparison = Comparison(fault, doubt=DEPENDS_ON_RANDOM_NUMBERS)
            else:
                comparison = self._compare(got, want, limits, analyze, (probe, index))
            comparisons.append(comparison)
            if comparison.fault:
                break
        return comparisons

    def _compare(self, got: Any, want: Any, limits: ErrorLimits, analyze: _LazyAnalysis, key: Hashable) -> Comparison:
        if self._fixed_tolerance is not None:
            return compare(got, want, self._fixed_tolerance)
        comparison = compare_within(got, want, limits)
        if not comparison.fault:
            return comparison
        analysis = analyze()  # Rounding may yet explain it.
        while True:
            comparison = compare_within(got, want, limits, analysis.bounds.get(key))
            if not comparison.fault or not analysis.widen():
                return comparison

    def _analyze(self, probe: Probe, precision: Precision) -> RoundingAnalysis:
        is_stateful = probe.method.signature.stateful
        if (key := (None if is_stateful else probe, precision)) not in self._analyses:
            probes = [one for one in self.probes if one.method.signature.stateful] if is_stateful else [probe]
            self._analyses[key] = RoundingAnalysis(probes, precision)
        return self._analyses[key]


def _choose_limits(method: MethodGraph) -> ErrorLimits:
    """Return the limits of the coarsest precision that the method computes in."""
    dtypes = {tensor.dtype for node in method.ops() for tensor in ir.tensors(ir.value(node))}
    tolerance = max((TOLERANCES.get(dtype, DEFAULT_TOLERANCE) for dtype in dtypes), default=DEFAULT_TOLERANCE)
    # Where activations are quantized, a tiny difference can move a value by a whole step.
    if any(op_info.family(node).startswith(("quantize_", "round_rows")) for node in method.ops()):
        return ErrorLimits(tolerance, _QUANTIZED_CAP, has_outliers=True)
    return ErrorLimits(tolerance, _FLOAT32_CAP if tolerance == DEFAULT_TOLERANCE else _HALF_CAP)


def _find_random_results(method: MethodGraph) -> set[int]:
    """Return the results, as the runtime numbers them, whose values depend on random numbers."""
    random: set[Node] = set()
    writes, finders = method.writes, ir.find_size_sources(method.graph)
    if not any(map(ir.is_random, method.ops())):
        return set()
    for _ in range(2):  # The second round follows random numbers through the state.
        for node in method.graph.nodes:
            inner_ops = [op for body in ir.bodies(node) for graph in ir.nested(body) for op in ir.ops(graph)]
            if op_info.family(node) == "mul" and any(type(x) in (int, float) and x == 0 for x in node.args):
                continue  # This is how a model's noise is switched off.
            sources = [*node.all_input_nodes, *(finders[size] for size in ir.symbols(node) if size in finders)]
            if any(map(ir.is_random, (node, *inner_ops))) or not random.isdisjoint(sources):
                random.add(node)
        random |= {placeholder for placeholder, new in writes.items() if new in random}
    written_inputs = [new for placeholder, new in writes.items() if not ir.state(placeholder)]
    results = [*written_inputs, *method.results]
    return {index for index, result in enumerate(results) if isinstance(result, Node) and result in random}
