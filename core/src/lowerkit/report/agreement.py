"""The line that says how well the program, or one of its methods, agrees with PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lowerkit.report.reading import HOST, PORTABLE, Facts, count_flops
from lowerkit.wording import counted


def describe_agreement(facts: Facts, method: str | None = None) -> str:
    """Without a `method`, the line is about them all."""
    verification = facts["verification"]
    if method and not verification["outputs"]:  # Nothing was run, or the report does not tell methods apart.
        line = describe_agreement(facts)
        return line if verification["status"] == "skipped" else f"All methods together: {line}"

    methods = [method] if method else list(facts["methods"])
    outputs = [output for output in verification["outputs"] if output["method"] in methods]
    compared = [output for output in outputs if not output["reason"]]
    reason = _explain_uncompared(outputs) if method else verification["reason"]
    if verification["status"] == "skipped" or (outputs and not compared):
        return f"NOT VERIFIED: {reason}"

    calls = sum(call["method"] in methods for call in verification["inputs"])
    agreement = f"with {name_reference(facts, methods)} on {counted(calls, 'call')}"
    if demoted := sum(not method or op["method"] == method for op in verification["demoted"]):
        agreement += f", after demoting {counted(demoted, 'op')}"
    # Each output has a bound of its own, so the largest error must not stand beside another output's.
    worst = max(compared, key=lambda output: (output["error"], output["bound"]), default=None)
    agreement += f", max error {worst['error'] if worst else verification['max_error'] or 0:.1e}"
    if worst and worst["bound"]:
        agreement += f" where {worst['bound']:.1e} is allowed"
    agreement += f" ({_describe_runners(facts, method)})"
    if reason:
        return f"PARTLY VERIFIED: {reason}. The other outputs agree {agreement}"
    return f"Verified: agrees {agreement}"


def name_reference(facts: Facts, methods: Collection[str]) -> str:
    """Return what these methods were compared with."""
    quantized = [method for method in methods if method in facts["quantization"]]
    if not quantized:
        return "PyTorch"
    if any(method in methods and method not in quantized for method in count_flops(facts)):
        return f"PyTorch (the quantized model for {', '.join(quantized)})"
    return "the quantized model in PyTorch"


def was_compared(facts: Facts, method: str) -> bool:
    """Return whether the error of any of the method's outputs was measured."""
    verification = facts["verification"]
    reasons = [output["reason"] for output in verification["outputs"] if output["method"] == method]
    return not all(reasons) if reasons else bool(verification["status"] != "skipped")


def find_other_device(facts: Facts) -> str | None:
    """Return the device on which the program was verified, unless that was the host."""
    device: str | None = facts["verification"]["device"]
    return None if device == HOST else device


def _explain_uncompared(outputs: Sequence[Mapping[str, Any]]) -> str:
    return "; ".join(f"the values of {x['name']} were not compared ({x['reason']})" for x in outputs if x["reason"])


def _describe_runners(facts: Facts, method: str | None) -> str:
    runners = facts["verification"]["runners"]
    if method:
        backends = {partition["backend"] for partition in facts["partitions"] if partition["method"] == method}
        runners = {name: kind for name, kind in runners.items() if name in backends} or {PORTABLE: "real"}
    described = ", ".join(f"{name}: {kind}" for name, kind in runners.items())
    return f"{described}, on {device}" if (device := find_other_device(facts)) else described
