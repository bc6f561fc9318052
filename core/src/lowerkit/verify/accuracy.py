"""Measures how far a quantized program is from the float model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowerkit.ir.quantized import DEQUANTIZE
from lowerkit.quantize.accuracy import Agreement, Loss, pool
from lowerkit.verify.calls import Kind
from lowerkit.verify.judge import name_results
from lowerkit.verify.probes import Probe
from lowerkit.verify.reference import Reference


@dataclass(frozen=True)
class Accuracy:
    """What one method loses against the float model, by the name of each result."""

    # This is from the worst call.
    sqnr: dict[str, float]
    # This is over all the calls, for the results that are logits.
    logits: Mapping[str, Agreement]
    # The report calls the inputs this.
    inputs: str


def measure_accuracy(answers: Mapping[Probe, Sequence[Any]], random: Mapping[str, set[int]]) -> dict[str, Accuracy]:
    """Return `Verdict.accuracy`, from the calls that the user chose. `random` has the results to leave out."""
    accuracy = {}
    for method in dict.fromkeys(probe.method for probe in answers):
        if not (quantization := method.quantization):
            continue
        chosen = [probe for probe in answers if probe.method is method and probe.kind is Kind.CHOSEN]
        inputs = "the example inputs" if len(chosen) == 1 else "the example inputs and Verify.inputs"
        # A language model's example is only arbitrary tokens.
        if quantization.job.study.is_language_model and (len(chosen) > 1 or quantization.job.data.own_text.batches):
            chosen, inputs = chosen[1:], "Verify.inputs"
        if chosen:
            loss, study = Loss(), quantization.job.study
            for probe in chosen:
                results = list(answers[probe])
                for index, qparams in quantization.outputs.items():
                    results[index] = DEQUANTIZE(results[index], *qparams.arguments)
                got, want = (study.drop_padding(one, probe.inputs) for one in (results, probe.unquantized))
                loss.add_call(got, want, study.logits)
        else:
            loss = quantization.measure_on_own_text()
            inputs = f"{quantization.job.data.own_text.description}, by the quantized model in PyTorch"
        names = {index: name for index, name in enumerate(name_results(method)) if index not in random[method.name]}
        sqnr = {names[index]: min(calls) for index, calls in loss.sqnrs.items() if index in names}
        logits = {names[index]: pool(calls) for index, calls in loss.agreements.items() if index in names}
        accuracy[method.name] = Accuracy(sqnr, logits, inputs)
    return accuracy


def allow_for_float16_sums(accuracy: Mapping[str, Accuracy], methods: Iterable[Reference]) -> Iterator[str]:
    """Lower each SQNR to the estimate for a CPU that adds in float16, in place, and yield a note if there is one."""
    for method in methods:
        if method.quantization and (estimates := method.quantization.estimate_each_result()):
            measured, names = accuracy[method.name].sqnr, name_results(method)
            for index, estimate in estimates.items():
                if names[index] in measured:
                    measured[names[index]] = min(measured[names[index]], estimate)
            yield (
                "The CPU that verified computes float16 in float32, and errs less than a phone's. So the SQNR is an "
                'estimate for Arm. device="emulated:cortex-a76" verifies and measures with Arm\'s own kernels.'
            )
