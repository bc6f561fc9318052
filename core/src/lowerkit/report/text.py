"""The report as text, with the verdict first, after only the task's own measure if that was taken."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from lowerkit.report import quantization, reading
from lowerkit.report.agreement import describe_agreement
from lowerkit.report.evaluation import lead_with, list_details
from lowerkit.report.fallbacks import describe_checks, list_fallbacks
from lowerkit.report.oldest_runtime import describe_oldest_runtime
from lowerkit.report.reading import PORTABLE, Facts
from lowerkit.report.verdict import judge
from lowerkit.wording import cost, counted, in_bytes, in_percent, list_places

_CALLS_SHOWN = 16
_COSTS_SHOWN = 5


def make_text(facts: Facts) -> str:
    return "\n".join(line for section in _SECTIONS for line in section(facts))


def _measure(facts: Facts) -> Iterator[str]:
    if facts["evaluation"]:
        yield lead_with(facts["evaluation"])


def _evaluation(facts: Facts) -> Iterator[str]:
    if facts["evaluation"]:
        yield from list_details(facts["evaluation"])


def _verdict(facts: Facts) -> Iterator[str]:
    verdict = judge(facts)
    yield f"{verdict.headline}:" if verdict.findings else f"{verdict.headline}."
    yield from (f"  - {finding}" for finding in verdict.findings)


def _agreement(facts: Facts) -> Iterator[str]:
    yield describe_agreement(facts)


def _task(facts: Facts) -> Iterator[str]:
    if not (task := facts["task"]):
        return
    line, reference = f"Task: {task['name']} with {task['model']}", task["reference"]
    if not (checks := task["checks"]):
        yield f"{line}. Its result was NOT compared with {reference}"
        return
    worst = max(checks, key=lambda check: check["difference"])
    line += f". Against {reference} on {counted(len(checks), 'input')}, "
    if not worst["difference"]:
        yield f"{line}the results are the same"
    else:
        allowed = "" if worst["bound"] is None else f", where {worst['bound']:.2g} is allowed"
        yield f"{line}the {task['measure']} is at most {worst['difference']:.2g}{allowed}"


def _app(facts: Facts) -> Iterator[str]:
    if (app := facts["task"] and facts["task"]["app"]) and app["methods"]:
        line = f"For an app: {', '.join(app['methods'])}"
        if app["compared"]:
            line += f". On {counted(len(app['compared']), 'input')}, run gives what the pipeline gives"
        yield ". ".join([line, *app["notes"]])


def _calls(facts: Facts) -> Iterator[str]:
    verification, methods = facts["verification"], list(reading.count_flops(facts)) or list(facts["methods"])
    methods_by_labels = defaultdict(list)
    for method in methods:
        if labels := dict.fromkeys(call["label"] for call in verification["inputs"] if call["method"] == method):
            methods_by_labels[tuple(labels)].append(method)
    for (*shown,), names in methods_by_labels.items():
        if len(shown) > _CALLS_SHOWN:
            shown[_CALLS_SHOWN - 1 : -1] = [f"{len(shown) - _CALLS_SHOWN} more"]
        yield f"Tried{'' if names == methods else ' on ' + ', '.join(names)}: {'; '.join(shown)}"
    for output in verification["outputs"]:
        if output["excused"]:
            name = f"{output['name']} of {output['method']}" if len(methods) > 1 else output["name"]
            yield f"Excused: {counted(output['excused'], 'value')} of {name}, which rounding or a near tie decides"


def _delegation(facts: Facts) -> Iterator[str]:
    calls = Counter(partition["backend"] for partition in facts["partitions"])
    where = " and ".join(f"{counted(count, 'partition')} on {name}" for name, count in calls.items())
    delegated = sum(op["backend"] != PORTABLE for op in facts["ops"])
    share = math.floor(facts["delegated_share"] * 1000) / 10  # Rounded down, so that 100% means all.
    line = f"Delegated: {share:g}% of the arithmetic, {delegated} of {len(facts['ops'])} ops"
    yield f"{line}, in {where}" if where else line


def _size(facts: Facts) -> Iterator[str]:
    arena = max(method["arena_bytes"] for method in facts["methods"].values())
    line = f"Size: {in_bytes(facts['size_bytes'])}, and {in_bytes(arena)} of planned memory outside the delegates"
    yield f"{line}, for the method that needs most" if len(reading.count_flops(facts)) > 1 else line
    if planned := [one for one in facts["partitions"] if one["arena_bytes"] is not None]:
        weights, scratch = sum(one["weight_bytes"] or 0 for one in planned), max(one["arena_bytes"] for one in planned)
        yield (
            f"Flash: {in_bytes(facts['size_bytes'])}, with {in_bytes(weights)} of delegated weights. RAM: "
            f"{in_bytes(arena + scratch)}, the planned memory and an arena of {in_bytes(scratch)}. "
            f"Transposes by partition: {', '.join(str(one['transposes']) for one in planned)}"
        )


def _runtime(facts: Facts) -> Iterator[str]:
    yield f"Runtime: {describe_oldest_runtime(facts['oldest_runtime'], facts['verification']['runtime'])}"


def _profiles(facts: Facts) -> Iterator[str]:
    for method, profile in reading.read_profiles(facts).items():
        simulated = ", with a simulated delegate, which says nothing of a device" if profile["simulated"] else ""
        call = reading.describe_call_cost(profile) + reading.describe_profiled_sizes(profile)
        yield f"Profile of {method}: {call} on {profile['device']}{simulated}"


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
        if matters and (timed := [one for one in group if one.is_timed]):
            costs = (f"{one.name} takes {one.cost}, {in_percent(one.share)} of a call" for one in timed[:_COSTS_SHOWN])
            yield f"    Measured: {'; '.join(costs)}"
        if matters:
            yield f"    Next: {group[0].next_step}"


def _checks(facts: Facts) -> Iterator[str]:
    if line := describe_checks(facts):
        yield line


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
    in_the_verdict = {*facts["requirements"], *facts["warnings"]}
    return (f"Note: {note}" for note in facts["notes"] if note not in in_the_verdict)


_SECTIONS = (
    _measure,
    _verdict,
    _agreement,
    _task,
    _app,
    _evaluation,
    _delegation,
    _size,
    _runtime,
    _profiles,
    quantization.sum_up,
    _fallbacks,
    _checks,
    _demotions,
    _tuning,
    _widened,
    quantization.give_details,
    _refusals,
    _methods,
    _calls,
    _notes,
)
