"""What verification has found of a program that did not fail."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lowerkit import ir
from lowerkit.verify.accuracy import Accuracy
from lowerkit.verify.calls import Probe
from lowerkit.verify.compare import Comparison


@dataclass(frozen=True)
class VerifiedOutput:
    """How one output of one method compared, over all the calls."""

    method: str
    name: str
    # These are the largest error, and the largest bound that was applied. An output that is not verified has neither.
    error: float | None
    bound: float | None
    # This is the number of elements that differed beyond the bound, each because a near tie or rounding decides it.
    excused: int
    # This says why its values were never compared, if they were not.
    reason: str


@dataclass(frozen=True)
class Verification:
    # This says why the program was not run, if it was not.
    skipped: str = ""
    # This is the name of the device on which it ran.
    device: str | None = None
    # This is the version of ExecuTorch on which it ran, if the device tells.
    runtime: str | None = None
    probes: Sequence[Probe] = ()
    outputs: Sequence[VerifiedOutput] = ()
    # By the name of each quantized method, this is what it loses against the float model.
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)
    # These tell the user what was not checked.
    notes: Sequence[str] = ()
    # These tell of derived inputs on which the program differs from the model, and for which there is no cure.
    warnings: Sequence[str] = ()
    # The model changes these Python attributes in each call, though no call showed that it matters.
    drifting_attributes: Sequence[str] = ()


def sum_up_outputs(comparisons: Mapping[Probe, Sequence[Comparison]]) -> Iterator[VerifiedOutput]:
    for method in dict.fromkeys(probe.method for probe in comparisons):
        probes = [probe for probe in comparisons if probe.method is method]
        for index, name in enumerate(method.result_names):
            filled = [comparisons[probe][index] for probe in probes if not _is_empty(probe.expected[index])]
            telling = [comparison for comparison in filled if not comparison.doubt]
            if telling or (not filled and _is_always_empty(probes[0], index)):
                error = max((comparison.error for comparison in telling), default=0.0)
                bound = max((comparison.bound for comparison in telling), default=0.0)
                yield VerifiedOutput(method.name, name, error, bound, sum(one.excused for one in telling), "")
            else:
                reason = filled[0].doubt if filled else "it was empty in every call"
                yield VerifiedOutput(method.name, name, None, None, 0, reason)


def list_doubts(comparisons: Mapping[Probe, Sequence[Comparison]], outputs: Sequence[VerifiedOutput]) -> Iterator[str]:
    """Yield a note for each call that could not tell of an output, if other calls could."""
    verified = {(output.method, output.name) for output in outputs if not output.reason}
    for probe, by_result in comparisons.items():
        for name, comparison in zip(probe.method.result_names, by_result, strict=True):
            if comparison.doubt and (probe.method.name, name) in verified:
                yield f"On {probe.label}, {name} is not verified, since {comparison.doubt}."


def _is_empty(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and not result.numel()


def _is_always_empty(probe: Probe, index: int) -> bool:
    """Return whether a result has a fixed size of 0, unlike a list of detections that happened to be empty."""
    result = probe.find_result(index)
    return result is None or any(type(size) is int and size == 0 for size in ir.value(result).shape)
