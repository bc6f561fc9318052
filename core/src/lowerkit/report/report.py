"""Where each op went and why, as text and as JSON."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.files import AnyPath, write
from lowerkit.report import quantization
from lowerkit.report.gate import list_breaches
from lowerkit.report.page import page
from lowerkit.wording import cost, counted, in_bytes, list_places, why_not

_PORTABLE = "portable"
_HOST = "host"
_CALLS_SHOWN = 16


class Report:
    """What `lower` did. Print it, or take `to_dict()`, from which `Report(...)` makes it again."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as JSON. docs/report.md describes the fields."""
        return copy.deepcopy(self._facts)

    def to_html(self, path: AnyPath | None = None) -> str:
        """Return one page that needs no network. With `path`, it is also saved."""
        html = page(self._facts, [line for section in _HEADLINES for line in section(self._facts)], str(self))
        if path is not None:
            write({path: html.encode()})
        return html

    def check(
        self,
        *,
        allowed_fallbacks: Iterable[Any] | None = None,
        max_bytes: float | None = None,
        max_error: float | None = None,
        min_sqnr: float | None = None,
    ) -> None:
        """Serve as a gate for CI: raise a LowerkitError that lists each bound that the program breaks.

        Args:
            allowed_fallbacks: Names of ops and modules, or globs. Any other op outside the delegates breaks it.
            max_bytes: The largest size of the .pte.
            max_error: Against PyTorch, as a share of the largest value in a region of an output. A program with an
                output that was not verified breaks this bound and the next.
            min_sqnr: In dB against the float model, for each output of a quantized program.
        """
        bounds = {"max_bytes": max_bytes, "max_error": max_error, "min_sqnr": min_sqnr}
        if breaches := list(list_breaches(self._facts, allowed_fallbacks, bounds)):
            raise LowerkitError("; ".join(breaches))

    def _repr_html_(self) -> str:
        """Return the page in a frame, so that it does not meet a notebook's own styles and scripts."""
        style = "width:100%;height:640px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'

    def __str__(self) -> str:
        return "\n".join(line for section in (*_HEADLINES, *_DETAILS) for line in section(self._facts))

    __repr__ = __str__


def _verdict(facts: dict[str, Any]) -> Iterator[str]:
    verification = facts["verification"]
    if verification["status"] == "skipped":
        yield f"NOT VERIFIED: {verification['reason']}"
        return
    model = "the quantized model in PyTorch" if facts["quantization"] else "PyTorch"
    agreement = f"with {model} on {counted(len(verification['inputs']), 'call')}"
    if verification["demoted"]:
        agreement += f", after demoting {counted(len(verification['demoted']), 'op')}"
    agreement += f", max error {verification['max_error']:.1e}"
    if bound := verification.get("bound"):
        agreement += f" where {bound:.1e} is allowed"
    runners = ", ".join(f"{name}: {kind}" for name, kind in verification["runners"].items())
    if (device := verification.get("device") or _HOST) != _HOST:  # The first release verified only there.
        runners += f", on {device}"
    if verification["status"] == "partial":
        yield f"PARTLY VERIFIED: {verification['reason']}. The other outputs agree {agreement} ({runners})"
    else:
        yield f"Verified: agrees {agreement} ({runners})"
    for warning in verification.get("warnings", ()):
        yield f"WARNING: {warning}"


def _task(facts: dict[str, Any]) -> Iterator[str]:
    if not (task := facts.get("task")):
        return
    line = f"Task: {task['name']} with {task['model']}"
    if not (checks := task["checks"]):
        yield f"{line}. Its result was NOT compared with transformers"
        return
    worst = max(checks, key=lambda check: check["difference"])
    line += f". Against transformers on {counted(len(checks), 'input')}, "
    if not worst["difference"]:
        yield f"{line}the results are the same"
    else:
        allowed = "" if worst["bound"] is None else f", where {worst['bound']:.2g} is allowed"
        yield f"{line}the {task['measure']} is at most {worst['difference']:.2g}{allowed}"
    if task["warning"]:
        yield f"WARNING: {task['warning']}"


def _calls(facts: dict[str, Any]) -> Iterator[str]:
    verification = facts["verification"]
    labels = list(dict.fromkeys(call["label"] for call in verification["inputs"]))
    if len(labels) > _CALLS_SHOWN:
        labels[_CALLS_SHOWN - 1 : -1] = [f"{len(labels) - _CALLS_SHOWN} more"]
    if labels:
        yield f"Tried: {'; '.join(labels)}"
    for output in verification.get("outputs", ()):
        if output["excused"]:
            values = counted(output["excused"], "value")
            yield f"Excused: {values} of {output['name']}, which rounding or a near tie decides"


def _simulation(facts: dict[str, Any]) -> Iterator[str]:
    return (f"FOR SIMULATION ONLY: {reason}" for reason in facts["simulation_only"])


def _shared_state(facts: dict[str, Any]) -> Iterator[str]:
    if names := facts.get("share_state"):
        yield (
            f"WARNING: the methods {', '.join(names)} share state, which cannot work from Kotlin or Swift, nor in "
            "ExecuTorch's LLM runners. There each method has its own copy, and gives wrong results with no error. "
            "For those, make them one method."
        )


def _delegation(facts: dict[str, Any]) -> Iterator[str]:
    calls = Counter(partition["backend"] for partition in facts["partitions"])
    where = " and ".join(f"{counted(count, 'partition')} on {name}" for name, count in calls.items())
    delegated = sum(op["backend"] != _PORTABLE for op in facts["ops"])
    share = math.floor(facts["delegated_share"] * 1000) / 10  # Rounded down, so that 100% means all.
    line = f"Delegated: {share:g}% of the arithmetic, {delegated} of {len(facts['ops'])} ops"
    yield f"{line}, in {where}" if where else line


def _size(facts: dict[str, Any]) -> Iterator[str]:
    arena = max(method["arena_bytes"] for method in facts["methods"].values())
    yield f"Size: {in_bytes(facts['size_bytes'])}, and {in_bytes(arena)} of planned memory outside the delegates"
    if planned := [one for one in facts["partitions"] if one["arena_bytes"] is not None]:
        weights, scratch = sum(one["weight_bytes"] or 0 for one in planned), max(one["arena_bytes"] for one in planned)
        yield (
            f"Flash: {in_bytes(facts['size_bytes'])}, with {in_bytes(weights)} of delegated weights. RAM: "
            f"{in_bytes(arena + scratch)}, the planned memory and an arena of {in_bytes(scratch)}. "
            f"Transposes by partition: {', '.join(str(one['transposes']) for one in planned)}"
        )


def _fallbacks(facts: dict[str, Any]) -> Iterator[str]:
    """Yield one line for each reason, with the most arithmetic first."""
    groups = defaultdict(list)
    for op in facts["ops"]:
        if op["backend"] == _PORTABLE or op["reasons"]:
            groups[why_not(op), op["backend"]].append(op)
    yield f"Fallbacks: {counted(sum(map(len, groups.values())), 'op') if groups else 'none'}"
    for (why, backend), ops in sorted(groups.items(), key=lambda item: -sum(op["flops"] for op in item[1])):
        names = Counter(op["op"].split(".")[1] if op["op"].startswith("aten.") else op["op"] for op in ops)
        listed = ", ".join(f"{name} x{count}" if count > 1 else name for name, count in names.most_common())
        if backend != _PORTABLE:
            listed += f" on {backend}"
        yield f"  {listed} ({why}) {list_places(ops)}"


def _demotions(facts: dict[str, Any]) -> Iterator[str]:
    for one in facts["verification"]["demoted"]:
        saved = f" (reproducer: {one['reproducer']})" if one["reproducer"] else ""
        yield f"Demoted from {one['backend']}: {one['op']} {list_places([one])}: {one['reason']}{saved}"


def _tuning(facts: dict[str, Any]) -> Iterator[str]:
    if not (choices := facts["tuning"]):
        return
    unit, measured = ("ms", "timed") if "ms" in choices[0] else ("instructions", "counted")
    groups = defaultdict(list)
    for one in choices:
        if (gain := next(iter(one[unit].values())) - one[unit][one["chosen"]]) > 0:
            groups[one["what"], one["chosen"]].append(gain)
    changed, saved = sum(map(len, groups.values())), sum(map(sum, groups.values()))
    yield (
        f"Tuned for {choices[0]['cpu']} on {counted(choices[0]['threads'], 'thread')}: {changed} of "
        f"{counted(len(choices), 'op')} took another form, which {measured} alone saves {cost(saved, unit)}"
    )
    for (what, chosen), gains in sorted(groups.items(), key=lambda item: -sum(item[1])):
        yield f"  {what} x{len(gains)}: {chosen} saves {cost(sum(gains), unit)}"


def _widened(facts: dict[str, Any]) -> Iterator[str]:
    groups = defaultdict(list)
    for op in facts["verification"]["widened"]:
        groups[op["reason"]].append(op)
    for reason, ops in groups.items():
        yield f"Kept in float32: {counted(len(ops), 'op')} ({reason}) {list_places(ops)}"


def _refusals(facts: dict[str, Any]) -> Iterator[str]:
    groups = defaultdict(list)
    for one in facts["preserve"]:
        if not one["granted"]:
            groups[one["backend"], one["reason"]].append(one["op"])
    for (backend, reason), ops in groups.items():
        yield f"Not kept whole for {backend}: {', '.join(ops)} ({reason})"


def _methods(facts: dict[str, Any]) -> Iterator[str]:
    def described(slot: dict[str, Any]) -> str:
        dims = [
            "?" if size is None else str(size) if low == high else f"{size}: {low}..{high}"
            for size, (low, high) in zip(slot["shape"], slot["bounds"], strict=True)
        ]
        qparams = f" (scale {slot['scale']:.6g}, zero point {slot['zero_point']})" if "scale" in slot else ""
        layout = " channels-last" if slot["channels_last"] else ""
        return f"{slot['name']}: {slot['dtype']}[{', '.join(dims)}]{layout}{qparams}"

    for name, method in facts["methods"].items():
        inputs, outputs = (", ".join(map(described, method[side])) for side in ("inputs", "outputs"))
        line = f"Method {name}({inputs}) -> {outputs}"
        yield f"{line}, with state" if method["stateful"] else line


def _notes(facts: dict[str, Any]) -> Iterator[str]:
    return (f"Note: {note}" for note in facts["notes"])


_HEADLINES = (_verdict, _task, _simulation, _shared_state, _delegation, _size, quantization.sum_up)
_DETAILS = (_fallbacks, _demotions, _tuning, _widened, quantization.give_details, _refusals, _methods, _calls, _notes)
