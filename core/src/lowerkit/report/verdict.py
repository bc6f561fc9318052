"""Says whether a program is ready to ship. docs/report.md lists what counts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lowerkit.report.evaluation import describe_missed_bound, find_allowed_drop, format_amount, read_drops
from lowerkit.report.fallbacks import list_fallbacks
from lowerkit.report.reading import PORTABLE, Facts, count_flops, name_users_op
from lowerkit.wording import counted, in_percent, list_places, name_modules

# With less, the noise is over 3% of the signal, and only the user's own data can tell whether that is acceptable.
SQNR_WITHOUT_CAVEAT = 30.0
# This is the same limit for the error of a float method.
_ERROR_WITHOUT_CAVEAT = 0.03
# A language model's logits may share a large offset, which hides their noise from the SQNR.
KL_WITHOUT_CAVEAT = 0.05
# With less, the noise is over a third of the signal.
USELESS_SQNR = 9.0
# Logits that have moved so far give an answer about 0.6 of the probability that it had.
USELESS_KL = 0.5
# This is one of the reasons for which an output is not verified.
DEPENDS_ON_RANDOM_NUMBERS = "it depends on random numbers"
# Fallbacks with this share of a method's time or arithmetic make it slow.
_SLOW_SHARE = 0.1
# A method with less than this share of another's arithmetic takes little of the time, even on the portable kernels.
_SHARE_OF_A_MINOR_METHOD = 1e-4
# A layer with more than this share of the quantization loss is named in the advice.
_SHARE_OF_A_CULPRIT = 0.5
_NAMES_SHOWN = 3
# For each way of standing in for a device, this is what has then not run the file.
_NOT_RUN = {"simulated": "its real delegate", "emulated": "its real chip"}


@dataclass(frozen=True)
class Finding:
    """One thing that speaks against shipping, as a sentence, and what to do about it."""

    what: str
    next_step: str = ""
    blocks: bool = False
    # Whether the results were seen to be wrong. A program may also be blocked because nothing was seen of them.
    is_wrong: bool = False
    # Whether it infers a loss of accuracy from the outputs' numbers, which the task's own measure shows directly.
    is_proxy: bool = False

    def __str__(self) -> str:
        return f"{self.what} {self.next_step}".rstrip()


@dataclass(frozen=True)
class Verdict:
    # Those that block come first.
    findings: Sequence[Finding]

    @property
    def status(self) -> str:
        if any(finding.blocks for finding in self.findings):
            return "not ready"
        return "ready with caveats" if self.findings else "ready"

    @property
    def headline(self) -> str:
        if self.status == "ready with caveats":
            return f"Ready, with {counted(len(self.findings), 'caveat')}"
        return "Ready to ship" if self.status == "ready" else "Not ready"

    def to_json(self) -> dict[str, Any]:
        return {"status": self.status, "reasons": [str(finding) for finding in self.findings]}


def judge(facts: Facts) -> Verdict:
    findings = dict.fromkeys(_weigh_proxies(facts, [finding for check in _CHECKS for finding in check(facts)]))
    return Verdict(sorted(findings, key=lambda finding: not finding.blocks))


def find_certain_logits(quantization: Mapping[str, Any], output: str) -> Mapping[str, Any] | None:
    """Return the output's figures as logits, unless it only might be such, as any linear layer's result might."""
    logits = quantization["logits"].get(output)
    return logits if logits and logits["is_certain"] else None


def is_caveat(quantization: Mapping[str, Any], output: str) -> bool:
    logits = find_certain_logits(quantization, output)
    have_moved = logits and (logits["kl"] > KL_WITHOUT_CAVEAT or (logits["worst_kl"] or 0) > USELESS_KL)
    return bool(quantization["sqnr_db"][output] < SQNR_WITHOUT_CAVEAT or have_moved)


def _weigh_proxies(facts: Facts, findings: Sequence[Finding]) -> Sequence[Finding]:
    """Let the task's own measure overrule the signs of a loss.

    They go if the whole interval of its drop is acceptable. If only the drop itself is within the user's bound, they
    are caveats. On this host float16 may lose less than on a phone, and only a bound has been held against that too.
    """
    if not (evaluation := facts["evaluation"]):
        return findings
    has_float16 = any(layer["precision"] == "fp16" for one in facts["quantization"].values() for layer in one["layers"])
    if has_float16 and evaluation["max_drop"] is None:
        return findings
    (drop, largest), allowed = read_drops(evaluation), find_allowed_drop(evaluation)
    if largest is not None and max(drop, largest) <= allowed:
        return [one for one in findings if not one.is_proxy]
    if evaluation["max_drop"] is not None and drop <= allowed:
        return [replace(one, blocks=False, is_wrong=False) if one.is_proxy else one for one in findings]
    return findings


def _quote_warning(text: str) -> str:
    return f"WARNING: {text.rstrip('.')}."


def _on_a_device(facts: Facts, step: str) -> str:
    """Return a step that takes a device, unless none can run the file."""
    return "" if facts["simulation_only"] else step


def _verification(facts: Facts) -> Iterator[Finding]:
    verification = facts["verification"]
    reason = verification["reason"].rstrip(".")
    unverified = [output["reason"] for output in verification["outputs"] if output["reason"]]
    if unverified and set(unverified) == {DEPENDS_ON_RANDOM_NUMBERS}:
        step = "To have them compared, pass the random numbers in as an input."
    elif unverified or verification["status"] == "partial":
        step = "Give typical inputs in Verify(inputs=...)."
    elif reason == "verify=False":
        step = "Lower it without verify=False."
    else:
        step = _on_a_device(facts, "Compare it with PyTorch on the device.")
    if verification["status"] == "skipped":
        yield Finding(f"It was not verified: {reason}.", step, blocks=True)
    elif verification["status"] == "partial":
        yield Finding(f"It was only partly verified: {reason}.", step)
    for warning in verification["warnings"]:
        yield Finding(_quote_warning(warning), "Check whether such inputs can occur.")


def _large_errors(facts: Facts) -> Iterator[Finding]:
    """A float method passes with a large error if the user's tolerance allows that, or rounding explains it."""
    for output in facts["verification"]["outputs"]:
        if output["method"] not in facts["quantization"] and (output["error"] or 0) > _ERROR_WITHOUT_CAVEAT:
            yield Finding(
                f"{output['name']} of {output['method']} differs from PyTorch's by up to "
                f"{in_percent(output['error'])}, where {in_percent(output['bound'])} was allowed.",
                "Try it on your own data.",
            )


def _evaluation(facts: Facts) -> Iterator[Finding]:
    if not (evaluation := facts["evaluation"]):
        return
    (drop, largest), allowed = read_drops(evaluation), find_allowed_drop(evaluation)
    name, data = evaluation["measures"][0]["name"], counted(evaluation["samples"], evaluation["noun"])
    if missed := describe_missed_bound(evaluation):
        yield Finding(_quote_warning(missed), "Lower it with a smaller max_drop.", blocks=True, is_wrong=True)
    elif drop > allowed:
        worse = f"On {data}, {name} is {format_amount(evaluation, drop)} worse than the float model's."
        yield Finding(worse, "To lose less, set a bound with Quantize(max_drop=...).")
    elif evaluation["max_drop"] is not None and (largest is None or largest > allowed):
        doubt = "" if largest is None else f": {name} may be up to {format_amount(evaluation, largest)} worse"
        held = f"max_drop={allowed:g} holds on {data}, which does not show that it holds on other data{doubt}."
        yield Finding(held, "Give more validation data.")


def _task(facts: Facts) -> Iterator[Finding]:
    task = facts["task"]
    if task and not task["checks"] and facts["verification"]["status"] != "skipped":
        yield Finding(
            f"The task's result was not compared with that of {task['reference']}.",
            _on_a_device(facts, "Try it on the device."),
        )
    if task and task["app"] and (reason := task["app"]["why_no_run"]):
        yield Finding(
            f"The file has no method run, since {reason}.",
            "An app must prepare the input and read the result itself, as lowerkit.pipeline does.",
        )
    if task and task["warning"]:
        step = "Use more bits, or quantize='auto'." if facts["quantization"] else ""
        yield Finding(_quote_warning(task["warning"]), step, blocks=True, is_wrong=True, is_proxy=True)
    # No bound applies where one other token or a tie changes the rest. A language model's logits are judged instead.
    unjudged = [check for check in (task["checks"] if task else ()) if check["bound"] is None and check["difference"]]
    if task and unjudged and not _are_all_outputs_logits(facts):
        worst = max(unjudged, key=lambda check: check["difference"])
        yield Finding(
            f"On {worst['input']}, the task's result differs from that of {task['reference']}: "
            f"the {task['measure']} is {worst['difference']:.2g}.",
            "Try it on your own data, or use more bits." if facts["quantization"] else "Try it on your own data.",
            is_proxy=True,
        )


def _are_all_outputs_logits(facts: Facts) -> bool:
    outputs = [find_certain_logits(one, name) for one in facts["quantization"].values() for name in one["sqnr_db"]]
    return bool(outputs) and all(outputs)


def _loss(facts: Facts) -> Iterator[Finding]:
    for method, quantization in facts["quantization"].items():
        of_method = f" of {method}" if len(count_flops(facts)) > 1 else ""
        ratios = quantization["sqnr_db"]
        if not ratios and facts["verification"]["status"] != "skipped":
            yield Finding(f"What quantization costs the outputs{of_method} was not measured.", "Try it on your data.")
        elif doubtful := [output for output in sorted(ratios, key=ratios.get) if is_caveat(quantization, output)]:
            described = _describe_loss(quantization, doubtful[0], f"{doubtful[0]}{of_method}")
            is_useless = quantization["is_noise"]
            yield Finding(
                described, _advise_on_loss(quantization), blocks=is_useless, is_wrong=is_useless, is_proxy=True
            )
        if ratios and (data := quantization["too_little_data"]):
            yield Finding(
                f"What quantization costs the outputs{of_method} was measured only on {data}.",
                "Give several typical batches as calibration, or in Verify(inputs=...).",
                is_proxy=True,
            )
        # The warning that an output is noise has been put in other words above.
        others = re.sub(r"quantization leaves .*", "", quantization["warning"]).strip()
        if others:
            yield Finding(_quote_warning(others))


def _describe_loss(quantization: Mapping[str, Any], output: str, name: str) -> str:
    ratio, logits = quantization["sqnr_db"][output], find_certain_logits(quantization, output)
    sentences = []
    if ratio < SQNR_WITHOUT_CAVEAT:
        where = f" on {call}" if (call := quantization["worst_on"].get(output)) else ""
        sentences.append(
            f"Against the float model, quantization adds noise of {in_percent(10 ** (-ratio / 20))} to {name}: its "
            f"SQNR is {ratio:.1f} dB{where}, where {SQNR_WITHOUT_CAVEAT:g} dB would need no caveat."
        )
    if logits:
        sentences.append(
            f"As logits, {name} has a KL divergence of {logits['kl']:.2g} from the float model, where "
            f"{KL_WITHOUT_CAVEAT:g} would need no caveat, and the same top choice in {logits['same_top_choice']:.0%} "
            f"of {counted(logits['rows'], 'row')}."
        )
        if (logits["worst_kl"] or 0) > max(USELESS_KL, logits["kl"]):
            sentences.append(f"In the worst call the divergence is {logits['worst_kl']:.2g}.")
    return " ".join(sentences)


def _advise_on_loss(quantization: Mapping[str, Any]) -> str:
    has_logits = any(find_certain_logits(quantization, name) for name in quantization["sqnr_db"])
    remedy = f"set a bound with Quantize({'max_kl' if has_logits else 'min_sqnr'}=...)."
    if quantization["bound"]:
        advice = f"You asked for {quantization['bound']}. Try it on your own data."
    elif quantization["is_noise"]:
        advice = f"Check that the example and all the calibration data are typical, or {remedy}"
    else:
        advice = f"Try it on your own data, or {remedy}"
    ranked = quantization["harms"]
    if len(ranked) > 1 and ranked[0]["share"] > _SHARE_OF_A_CULPRIT:
        return f"Most of it comes from the layer {name_modules(ranked[0]['modules'])}. {advice}"
    return advice


def _simulation(facts: Facts) -> Iterator[Finding]:
    for reason in facts["simulation_only"]:
        yield Finding(f"FOR SIMULATION ONLY: {reason.rstrip('.')}.", blocks=True)
    for backend, kind in facts["verification"]["runners"].items():
        if kind in _NOT_RUN:
            step = _on_a_device(facts, "Try it on a device.")
            yield Finding(f"{backend} was only {kind}, and {_NOT_RUN[kind]} has not run this file.", step)


def _demotions(facts: Facts) -> Iterator[Finding]:
    demoted = facts["verification"]["demoted"]
    for backend in dict.fromkeys(op["backend"] for op in demoted):
        ops = [op for op in demoted if op["backend"] == backend]
        names = ", ".join(dict.fromkeys(map(name_users_op, ops)))
        culprit, fate, authors = backend, "taken off it", "the backend's authors"
        if backend == PORTABLE:
            culprit, fate, authors = "ExecuTorch's portable kernels", "rewritten in other ops", "ExecuTorch"
        yield Finding(
            f"{culprit} got {names} wrong {list_places(ops)}, so verification demoted {counted(len(ops), 'op')}: "
            f"{'it was' if len(ops) == 1 else 'they were'} {fate}.",
            f"That cured the fault, but the program may be slower. Report it to {authors}.",
        )


def _state(facts: Facts) -> Iterator[Finding]:
    if (names := facts["share_state"]) and facts["checks_shared_state"]:
        yield Finding(
            f"WARNING: the methods {', '.join(names)} share state, so they run only from C++, with "
            "share_memory_arenas. From Kotlin or Swift, and in ExecuTorch's LLM runners, each call is refused.",
            "For those, make them one method.",
        )
    elif names:
        yield Finding(
            f"WARNING: the methods {', '.join(names)} share state, which cannot work from Kotlin or Swift, nor in "
            "ExecuTorch's LLM runners. There each method has its own copy, and gives wrong results with no error.",
            "For those, make them one method.",
        )


def _requirements(facts: Facts) -> Iterator[Finding]:
    return map(Finding, facts["requirements"])


def _warnings(facts: Facts) -> Iterator[Finding]:
    return (Finding(_quote_warning(warning)) for warning in facts["warnings"])


def _speed(facts: Facts) -> Iterator[Finding]:
    fallbacks = [one for one in list_fallbacks(facts) if one.backend == PORTABLE]
    for method in (methods := count_flops(facts)):
        own = [one for one in fallbacks if one.method == method]
        is_minor = 0 < methods[method] < _SHARE_OF_A_MINOR_METHOD * max(methods.values())
        if (share := sum(one.share for one in own)) >= _SLOW_SHARE and not is_minor:
            costliest: dict[str, str] = {}
            for one in sorted(own, key=lambda one: -one.share):
                costliest.setdefault(one.name, f"{one.name} ({one.cost})" if one.is_timed else one.name)
            names = list(costliest.values())
            cost = ("time" if own[0].is_timed else "arithmetic") + (f" of {method}" if len(methods) > 1 else "")
            yield Finding(
                f"{in_percent(share)} of the {cost} is in fallbacks, on kernels that are not tuned: "
                f"{', '.join(names[:_NAMES_SHOWN])}{' and others' if len(names) > _NAMES_SHOWN else ''}.",
                max(own, key=lambda one: one.share).next_step,
            )


_CHECKS = (
    _verification,
    _evaluation,
    _large_errors,
    _task,
    _loss,
    _simulation,
    _demotions,
    _state,
    _requirements,
    _warnings,
    _speed,
)
