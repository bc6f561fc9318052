"""Measures how far a quantized program is from the float model."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowerkit.ir.quantized import DEQUANTIZE
from lowerkit.quantize.calibration.variety import describe_if_too_few, is_constant
from lowerkit.quantize.metrics.loss import Agreement, Loss, pool
from lowerkit.quantize.metrics.outputs import OutputRoles
from lowerkit.quantize.result import Quantization
from lowerkit.report.verdict import USELESS_SQNR
from lowerkit.verify.calls import Kind, Probe
from lowerkit.verify.reference import Reference

# Noise in logits is harmless if it leaves the top choice alone in this share of the rows.
_ENOUGH_SAME_CHOICES = 0.5
# Fewer values than this may all lie near 0 by chance, where any error is large beside them.
_ENOUGH_VALUES = 32


@dataclass(frozen=True)
class Accuracy:
    """What one method loses against the float model, by the name of each result."""

    # This is from the worst call, which the report calls by the name in `worst_calls`.
    sqnr: dict[str, float]
    worst_calls: Mapping[str, str]
    # These results are mostly noise, in more than a chance call.
    noisy: Collection[str]
    # For the results that are logits, this is over the calls of the worst kind, and `worst_kl` is of the worst call.
    logits: Mapping[str, Agreement]
    worst_kl: Mapping[str, float]
    # See `OutputRoles`.
    certain_logits: Collection[str]
    # The report calls the inputs this.
    inputs: str
    # If they are too few to tell of other inputs, this says what they amount to.
    too_few: str


class _LossOnData(NamedTuple):
    """The loss on one kind of data."""

    loss: Loss
    description: str
    # This has a name for each call.
    labels: Sequence[str]


def measure_accuracy(answers: Mapping[Probe, Sequence[Any]], random: Mapping[str, set[int]]) -> dict[str, Accuracy]:
    """Return `Verification.accuracy`, from all the data that the user gave. `random` has the results to leave out."""
    accuracy = {}
    for method in dict.fromkeys(probe.method for probe in answers):
        if quantization := method.quantization:
            chosen = {
                probe: got for probe, got in answers.items() if probe.method is method and probe.kind is Kind.CHOSEN
            }
            measurements, too_few = _measure(quantization, chosen)
            names = {index: name for index, name in enumerate(method.result_names) if index not in random[method.name]}
            accuracy[method.name] = _sum_up(measurements, names, quantization.output_roles, too_few)
    return accuracy


def _measure(quantization: Quantization, answers: Mapping[Probe, Sequence[Any]]) -> tuple[list[_LossOnData], str]:
    """Return the loss on each kind of data, and `Accuracy.too_few`. The first of the answers is to the example."""
    is_language_model, given = quantization.output_roles.is_language_model, quantization.calibration
    example, *further = answers
    typical = further if is_language_model else [example, *further]
    too_few = describe_if_too_few(itertools.chain((probe.inputs for probe in typical), given))
    in_pytorch = ", by the quantized model in PyTorch"
    measurements = []
    if quantization.loss_on_calibration.sqnrs:
        labels = [f"calibration batch {place}" for place in given.places]
        measurements.append(_LossOnData(quantization.loss_on_calibration, given.description + in_pytorch, labels))
    if is_language_model and (too_few or not further) and (text := quantization.written):
        labels = ["text that the model wrote"] * len(text)
        measurements.append(_LossOnData(quantization.measure_loss(text), text.description + in_pytorch, labels))
        too_few = ""

    # A language model's example is arbitrary tokens, and one of zeros only gives the shapes. Other data says more.
    calls = {probe: answers[probe] for probe in further}
    description = "Verify.inputs"
    if not (further or measurements):
        calls, description = dict(answers), "the example inputs"
        too_few = describe_if_too_few([example.inputs])
    elif not (is_language_model or is_constant(example.inputs)):
        calls, description = dict(answers), "the example inputs and Verify.inputs" if further else "the example inputs"
    if calls:
        labels = [probe.label for probe in calls]
        measurements.insert(0, _LossOnData(_measure_answers(quantization, calls), description, labels))
    return measurements, too_few if quantization.is_lossy else ""


def _measure_answers(quantization: Quantization, answers: Mapping[Probe, Sequence[Any]]) -> Loss:
    loss, roles = Loss(), quantization.output_roles
    for probe, answer in answers.items():
        results = list(answer)
        for index, qparams in quantization.outputs.items():
            results[index] = DEQUANTIZE(results[index], *qparams.arguments)
        got, want = (roles.drop_padding(one, probe.inputs) for one in (results, probe.unquantized))
        loss.add_call(got, want, roles.logits)
    return loss


def _sum_up(
    measurements: Sequence[_LossOnData], names: Mapping[int, str], roles: OutputRoles, too_few: str
) -> Accuracy:
    sqnr, worst_calls, noisy, logits, worst_kl = {}, {}, set(), {}, {}
    for index, name in names.items():
        if not (measured := [one for one in measurements if index in one.loss.sqnrs]):
            continue
        calls = (call for one in measured for call in zip(one.loss.sqnrs[index], one.labels, strict=True))
        sqnr[name], worst_calls[name] = min(calls, key=lambda call: call[0])
        if any(_is_noise(one.loss, index, roles) for one in measured):
            noisy.add(name)
        if index in roles.logits:
            agreements = [one.loss.agreements[index] for one in measured]
            logits[name] = max(map(pool, agreements), key=lambda agreement: agreement.kl)
            worst_kl[name] = max(call.kl for call in itertools.chain(*agreements))
    inputs = " and on ".join(one.description for one in measurements)
    certain = {name for index, name in names.items() if index in roles.certain_logits}
    return Accuracy(sqnr, worst_calls, noisy, logits, worst_kl, certain, inputs, too_few)


def _is_noise(loss: Loss, index: int, roles: OutputRoles) -> bool:
    """Return whether a result is noise in half of the calls, or in neighbouring ones that have enough values.

    One call is enough for a result of some size, unless the method selects. Near ties then reorder its detections, or
    add a few, so only their sorted values tell.
    """
    is_a_selection = roles.selects and index not in roles.logits
    are_noise = [ratio < USELESS_SQNR for ratio in (loss.sqnrs_in_any_order if is_a_selection else loss.sqnrs)[index]]
    if index in roles.certain_logits:
        pairs = zip(are_noise, loss.agreements[index], strict=True)
        are_noise = [is_noise and logits.same_top_choice < _ENOUGH_SAME_CHOICES for is_noise, logits in pairs]
    values = most_values = 0
    for is_noise, size in zip(are_noise, loss.sizes[index], strict=True):
        values = values + size if is_noise else 0
        most_values = max(most_values, values)
    return 2 * sum(are_noise) >= len(are_noise) or (most_values >= _ENOUGH_VALUES and not roles.selects)


def allow_for_float16_sums(accuracy: Mapping[str, Accuracy], methods: Iterable[Reference]) -> Iterator[str]:
    """Lower each SQNR to the estimate for a CPU that adds in float16, in place, and yield a note if there is one."""
    for method in methods:
        if method.quantization and (estimates := method.quantization.estimate_each_result()):
            measured, names = accuracy[method.name].sqnr, method.result_names
            for index, estimate in estimates.items():
                if names[index] in measured:
                    measured[names[index]] = min(measured[names[index]], estimate)
            yield (
                "The CPU that verified computes float16 in float32, and errs less than a phone's. So the SQNR is an "
                'estimate for Arm. device="emulated:cortex-a76" verifies and measures with Arm\'s own kernels.'
            )
