"""What verification has found of a program that did not fail."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lowerkit import ir
from lowerkit.ir.quantized import DEQUANTIZE
from lowerkit.quantize.accuracy import sqnr
from lowerkit.verify.calls import Kind
from lowerkit.verify.compare import Comparison
from lowerkit.verify.judge import name_results
from lowerkit.verify.probes import Probe
from lowerkit.verify.reference import Reference


@dataclass(frozen=True)
class OutputVerdict:
    """How one output of one method compared, over all the calls."""

    method: str
    name: str
    # These are the largest error, and the largest bound that was applied. An output that is not verified has neither.
    error: float | None
    bound: float | None
    # So many elements differed beyond the bound, each because of a near tie or because rounding decides it.
    excused: int
    # This says why its values were never compared, if they were not.
    reason: str


@dataclass(frozen=True)
class Verdict:
    # This says why the program was not run, if it was not.
    skipped: str = ""
    # This is the name of the device on which it ran.
    device: str | None = None
    probes: Sequence[Probe] = ()
    outputs: Sequence[OutputVerdict] = ()
    # Against the float model, in the worst call: by method, and then by result.
    sqnr: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # These tell the user what was not checked.
    notes: Sequence[str] = ()
    # These tell of derived inputs on which the program differs from the model, and for which there is no cure.
    warnings: Sequence[str] = ()


def sum_up_outputs(comparisons: Mapping[Probe, Sequence[Comparison]]) -> Iterator[OutputVerdict]:
    for method in dict.fromkeys(probe.method for probe in comparisons):
        probes = [probe for probe in comparisons if probe.method is method]
        for index, name in enumerate(name_results(method)):
            filled = [comparisons[probe][index] for probe in probes if not _is_empty(probe.expected[index])]
            telling = [comparison for comparison in filled if not comparison.doubt]
            if telling or (not filled and _is_always_empty(probes[0], index)):
                error = max((comparison.error for comparison in telling), default=0.0)
                bound = max((comparison.bound for comparison in telling), default=0.0)
                yield OutputVerdict(method.name, name, error, bound, sum(one.excused for one in telling), "")
            else:
                reason = filled[0].doubt if filled else "it was empty in every call"
                yield OutputVerdict(method.name, name, None, None, 0, reason)


def list_doubts(comparisons: Mapping[Probe, Sequence[Comparison]], outputs: Sequence[OutputVerdict]) -> Iterator[str]:
    """Yield a note for each call that could not tell of an output, if other calls could."""
    verified = {(output.method, output.name) for output in outputs if not output.reason}
    for probe, by_result in comparisons.items():
        for name, comparison in zip(name_results(probe.method), by_result, strict=True):
            if comparison.doubt and (probe.method.name, name) in verified:
                yield f"On {probe.label}, {name} is not verified, since {comparison.doubt}."


def allow_for_float16_sums(sqnr: Mapping[str, dict[str, float]], methods: Iterable[Reference]) -> Iterator[str]:
    """Lower each SQNR to the estimate for a CPU that adds in float16, in place, and yield a note if there is one."""
    for method in methods:
        if method.quantization and (estimates := method.quantization.estimate_each_result()):
            measured, names = sqnr.get(method.name, {}), name_results(method)
            for index, estimate in estimates.items():
                if names[index] in measured:
                    measured[names[index]] = min(measured[names[index]], estimate)
            yield (
                "The CPU that verified computes float16 in float32, and errs less than a phone's. So the SQNR is an "
                'estimate for Arm. device="emulated:cortex-a76" verifies and measures with Arm\'s own kernels.'
            )


def measure_sqnr(answers: Mapping[Probe, Sequence[Any]], random: Mapping[str, set[int]]) -> dict[str, Any]:
    """Return `Verdict.sqnr`, from the calls that the user chose. `random` has the results to leave out, by method."""
    worst: dict[str, dict[str, float]] = {}
    for probe, results in answers.items():
        method = probe.method
        if not (method.quantization and probe.kind is Kind.CHOSEN):
            continue
        for index, (name, got) in enumerate(zip(name_results(method), results, strict=True)):
            if qparams := method.quantization.outputs.get(index):
                got = DEQUANTIZE(got, *qparams.arguments)
            ratio = sqnr(got, probe.unquantized[index])
            if ratio is not None and index not in random[method.name]:
                by_result = worst.setdefault(method.name, {})
                by_result[name] = min(ratio, by_result.get(name, ratio))
    return worst


def _is_empty(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and not result.numel()


def _is_always_empty(probe: Probe, index: int) -> bool:
    """Return whether a result has a fixed size of 0, unlike a list of detections that happened to be empty."""
    results = probe.method.graph.results
    place = index - len(probe.expected)
    if -place > len(results):  # It is an input that the method writes to.
        return True
    return any(type(size) is int and size == 0 for size in ir.value(results[place]).shape)
