"""The report as text, with the verdict first."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from lowerkit.report import quantization
from lowerkit.report.fallbacks import list_fallbacks
from lowerkit.report.reading import HOST, PORTABLE, Facts, describe_call_cost
from lowerkit.report.verdict import judge, list_requirements
from lowerkit.wording import cost, counted, in_bytes, list_places

_CALLS_SHOWN = 16


def make_text(facts: Facts) -> str:
    return "\n".join(line for section in _SECTIONS for line in section(facts))


def _verdict(facts: Facts) -> Iterator[str]:
    verdict = judge(facts)
    yield f"{verdict.headline}:" if verdict.findings else f"{verdict.headline}."
    yield from (f"  - {finding}" for finding in verdict.findings)


def describe_agreement(facts: Facts) -> Iterator[str]:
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
    if (device := verification.get("device") or HOST) != HOST:  # The first release verified only there.
        runners += f", on {device}"
    if verification["status"] == "partial":
        yield f"PARTLY VERIFIED: {verification['reason']}. The other outputs agree {agreement} ({runners})"
    else:
        yield f"Verified: agrees {agreement} ({runners})"


def _task(facts: Facts) -> Iterator[str]:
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


def _calls(facts: Facts) -> Iterator[str]:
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


def _delegation(facts: Facts) -> Iterator[str]:
    calls = Counter(partition["backend"] for partition in facts["partitions"])
    where = " and ".join(f"{counted(count, 'partition')} on {name}" for name, count in calls.items())
    delegated = sum(op["backend"] != PORTABLE for op in facts["ops"])
    share = math.floor(facts["delegated_share"] * 1000) / 10  # Rounded down, so that 100% means all.
    line = f"Delegated: {share:g}% of the arithmetic, {delegated} of {len(facts['ops'])} ops"
    yield f"{line}, in {where}" if where else line


def _size(facts: Facts) -> Iterator[str]:
    arena = max(method["arena_bytes"] for method in facts["methods"].values())
    yield f"Size: {in_bytes(facts['size_bytes'])}, and {in_bytes(arena)} of planned memory outside the delegates"
    if planned := [one for one in facts["partitions"] if one["arena_bytes"] is not None]:
        weights, scratch = sum(one["weight_bytes"] or 0 for one in planned), max(one["arena_bytes"] for one in planned)
        yield (
            f"Flash: {in_bytes(facts['size_bytes'])}, with {in_bytes(weights)} of delegated weights. RAM: "
            f"{in_bytes(arena + scratch)}, the planned memory and an arena of {in_bytes(scratch)}. "
            f"Transposes by partition: {', '.join(str(one['transposes']) for one in planned)}"
        )


def _profiles(facts: Facts) -> Iterator[str]:
    for method, profile in facts.get("profiles", {}).items():
        simulated = ", with a simulated delegate, which says nothing of a device" if profile["simulated"] else ""
        yield f"Profile of {method}: {describe_call_cost(profile)} on {profile['device']}{simulated}"


def _fallbacks(facts: Facts) -> Iterator[str]:
    """Yield one line for each reason. Those that matter come first, each with its next step."""
    groups = defaultdict(list)
    for fallback in list_fallbacks(facts):
        groups[fallback.reason, fallback.backend, fallback.matters].append(fallback)
    count = sum(fallback.count for group in groups.values() for fallback in group)
    if not groups:
        yield "Fallbacks: none"
    else:
        harmless = "" if any(matters for *_, matters in groups) else " (harmless)"
        yield f"Fallbacks: {counted(count, 'op')}{harmless}"
    for (why, backend, matters), group in groups.items():
        names: Counter[str] = Counter()
        for fallback in group:
            names[fallback.name] += fallback.count
        listed = ", ".join(f"{name} x{count}" if count > 1 else name for name, count in names.most_common())
        if backend != PORTABLE:
            listed += f" on {backend}"
        yield f"  {listed} ({why}) {list_places([facts['ops'][index] for one in group for index in one.indices])}"
        if matters:
            yield f"    Next: {group[0].next_step}"


def _demotions(facts: Facts) -> Iterator[str]:
    for one in facts["verification"]["demoted"]:
        saved = f" (reproducer: {one['reproducer']})" if one["reproducer"] else ""
        yield f"Demoted from {one['backend']}: {one['op']} {list_places([one])}: {one['reason']}{saved}"


def _tuning(facts: Facts) -> Iterator[str]:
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


def _widened(facts: Facts) -> Iterator[str]:
    groups = defaultdict(list)
    for op in facts["verification"]["widened"]:
        groups[op["reason"]].append(op)
    for reason, ops in groups.items():
        yield f"Kept in float32: {counted(len(ops), 'op')} ({reason}) {list_places(ops)}"


def _refusals(facts: Facts) -> Iterator[str]:
    groups = defaultdict(list)
    for one in facts["preserve"]:
        if not one["granted"]:
            groups[one["backend"], one["reason"]].append(one["op"])
    for (backend, reason), ops in groups.items():
        yield f"Not kept whole for {backend}: {', '.join(ops)} ({reason})"


def describe_method(name: str, method: Mapping[str, Any]) -> str:
    inputs, outputs = (", ".join(map(_describe_value, method[side])) for side in ("inputs", "outputs"))
    line = f"{name}({inputs}) -> {outputs}"
    return f"{line}, with state" if method["stateful"] else line


def _describe_value(value: Mapping[str, Any]) -> str:
    dims = [
        "?" if size is None else str(size) if low == high else f"{size}: {low}..{high}"
        for size, (low, high) in zip(value["shape"], value["bounds"], strict=True)
    ]
    qparams = f" (scale {value['scale']:.6g}, zero point {value['zero_point']})" if "scale" in value else ""
    layout = " channels-last" if value["channels_last"] else ""
    return f"{value['name']}: {value['dtype']}[{', '.join(dims)}]{layout}{qparams}"


def _methods(facts: Facts) -> Iterator[str]:
    return (f"Method {describe_method(name, method)}" for name, method in facts["methods"].items())


def _notes(facts: Facts) -> Iterator[str]:
    in_the_verdict = {*list_requirements(facts), *facts.get("warnings", ())}
    return (f"Note: {note}" for note in facts["notes"] if note not in in_the_verdict)


_SECTIONS = (
    _verdict,
    describe_agreement,
    _task,
    _delegation,
    _size,
    _profiles,
    quantization.sum_up,
    _fallbacks,
    _demotions,
    _tuning,
    _widened,
    quantization.give_details,
    _refusals,
    _methods,
    _calls,
    _notes,
)
