"""Tells what a call costs on a device and where that goes, from the runtime's own trace."""

import copy
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, TypeVar

from lowerkit.backends.backend import PORTABLE
from lowerkit.devices.device import HOST, CostUnit, RunFailed
from lowerkit.devices.registry import open_device
from lowerkit.errors import LowerkitError
from lowerkit.report.paths import hide_folders
from lowerkit.report.profiles import fit_steps_to_call
from lowerkit.report.reading import describe_call_cost, read_unit
from lowerkit.runtime import reading
from lowerkit.runtime.plugins import choose_options, list_delegates
from lowerkit.runtime.runner import Runner
from lowerkit.runtime.signature import formulas
from lowerkit.upstream.file_format import read_trace
from lowerkit.upstream.refusals import without_refusals
from lowerkit.wording import cost, counted, in_bytes, name_modules, place, why_not

_ROWS_SHOWN = 12
# For each unit, this is the key of a call's cost in a profile.
_TOTALS = {"ms": "latency_ms", "instructions": "instructions"}

_Key = TypeVar("_Key")


class Profile:
    """What `Program.profile` returns. Print it, or take `to_dict()`."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts: dict[str, Any] = fit_steps_to_call(hide_folders(facts))
        self._unit = read_unit(facts)

    @property
    def latency_ms(self) -> float | None:
        """The median time of a call. An emulated device has none: see `instructions` in `to_dict()`."""
        return self._facts.get("latency_ms")

    def to_dict(self) -> dict[str, Any]:
        """Return the profile as JSON. docs/performance.md describes the fields."""
        return copy.deepcopy(self._facts)

    def __str__(self) -> str:
        facts, unit = self._facts, self._unit
        costliest_first = sorted(facts["steps"], key=lambda step: -step[unit])
        steps = [(step[unit], f"{step['name']} {_format_place(step)}") for step in costliest_first]
        kernels = [(amount, name) for name, amount in facts["delegate_kernels"].items()]
        fallbacks = [
            (
                x[unit],
                f"{x['op']} x{x['count']} ({x['reason']}) {_format_place(x | {'module': name_modules(x['modules'])})}",
            )
            for x in facts["fallbacks"]
        ]
        lines = [self._format_headline(), self._format_loading(), *filter(None, [facts.get("remark")])]
        lines += self._format_table("Steps", steps)
        lines += self._format_table("Inside the delegates", kernels)
        lines += self._format_table("Fallbacks", fallbacks)
        return "\n".join(lines)

    __repr__ = __str__

    def _format_headline(self) -> str:
        facts = self._facts
        call = facts["method"] if facts["device"] == HOST else f"{facts['method']} on {facts['device']}"
        total = describe_call_cost(facts)
        if self._unit == "instructions":
            return f"A call of {call}: {total}, on one thread. A count leaves out caches and memory traffic"
        headline = f"Latency of {call}: {total}, the median of {facts['calls']} calls"
        if facts["simulated"]:
            headline += ". A delegate is simulated, so this says nothing of a device"
        return headline

    def _format_loading(self) -> str:
        loading, peak = self._facts[f"load_{self._unit}"], self._facts["peak_memory_bytes"]
        return f"Load: {cost(loading, self._unit)}" + ("" if peak is None else f". Peak memory: {in_bytes(peak)}")

    def _format_table(self, title: str, rows: Sequence[tuple[float, str]]) -> list[str]:
        if not rows:
            return []
        if len(rows) > _ROWS_SHOWN:
            rest = rows[_ROWS_SHOWN - 1 :]
            rows = [*rows[: _ROWS_SHOWN - 1], (sum(amount for amount, _ in rest), f"{len(rest)} more")]
        # The runtime's own work between the steps is in none of them, so the shares are of the steps' sum.
        total = sum(step[self._unit] for step in self._facts["steps"]) or 1
        form = "{:10.3f} ms" if self._unit == "ms" else "{:15,.0f}"
        return [
            f"{title}:",
            *(f"{form.format(amount)} {amount / total:4.0%}  {text}".rstrip() for amount, text in rows),
        ]


@dataclass
class _Trace:
    """This is what the runtime recorded of one call, in nanoseconds of its clock. A step goes by its index."""

    kernel_names: dict[int, str] = field(default_factory=dict)
    by_step: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    by_delegate_kernel: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def take_profile(
    runner: Runner,
    method: str,
    leaves: Sequence[Any],
    report: Mapping[str, Any] | None,
    device_name: str | None,
    threads: int | None = None,
    most_trace_bytes: float = math.inf,
) -> Profile:
    """Profile a call with these flat inputs. Without a report, the steps have names but no modules.

    The program is loaded anew for the purpose, so that the runner's state is left as it is. Its checks are lifted,
    since a cache that has just been loaded would refuse a late position.
    """
    contents, program = runner.contents, runner.loadable
    signature = contents.signature(method)
    checked = signature.checked(leaves)
    inputs, sizes = signature.for_runtime(checked), signature.sizes(checked)
    if method in contents.checks:
        program = replace(program, pte=without_refusals(program.pte))
    with open_device(device_name) as device:
        if device.name != HOST:  # There a program is loaded as a phone loads it, whoever wrote it.
            program = replace(program, options=choose_options())
        try:
            measurement = device.measure(program, method, inputs, threads)
        except RunFailed as failure:
            raise LowerkitError(f"the runtime failed in {method!r}: {failure}") from failure
    if len(measurement.trace) > most_trace_bytes:
        raise LowerkitError(f"the trace of {method!r} has {in_bytes(len(measurement.trace))}, too much to read")

    unit = device.unit
    numberings = [info.kernel_numbering for name, info in list_delegates().items() if name in contents.delegates]
    _, *traces = (
        _sum_events(run.events, numberings) for run in read_trace(measurement.trace).run_data if run.name == "Execute"
    )
    names = {index: name for trace in traces for index, name in trace.kernel_names.items()}
    reported = _describe_instructions(report, method) if report else {}
    steps = [
        {
            "instruction": index,
            "name": names.get(index, "delegate"),
            "module": "",
            "source": "",
            **reported.get(index, {}),
            unit.value: amount,
        }
        for index, amount in sorted(_take_medians([trace.by_step for trace in traces], unit).items())
    ]
    delegate_kernels = _take_medians([trace.by_delegate_kernel for trace in traces], unit)
    return Profile(
        {
            "method": method,
            "sha256": contents.sha256,
            "sizes": sizes,
            **(_count_flops(report, method, sizes) if report and sizes else {}),
            "device": device.name,
            **({"remark": device.remark} if device.remark else {}),
            _TOTALS[unit.value]: statistics.median(measurement.calls),
            f"load_{unit.value}": measurement.load,
            "peak_memory_bytes": measurement.peak_bytes,
            "calls": len(measurement.calls),
            "simulated": _has_simulated_delegate(runner, method),
            "steps": steps,
            "delegate_kernels": dict(sorted(delegate_kernels.items(), key=lambda item: -item[1])),
            "fallbacks": _group_fallbacks(steps, unit.value),
        }
    )


def _count_flops(report: Mapping[str, Any], method: str, sizes: Mapping[str, int]) -> dict[str, list[int]]:
    """Return the field with the arithmetic of each of the method's ops at these sizes, if the report can tell."""
    ops = [op for op in report["ops"] if op["method"] == method]
    try:
        return {"flops": [formulas.evaluate(op["flops_formula"], sizes) for op in ops]}
    except (KeyError, ValueError):  # The report has no formulas, or one with more than arithmetic.
        return {}


def _has_simulated_delegate(runner: Runner, method: str) -> bool:
    if not (simulated := {*runner.loadable.simulators, *runner.loadable.emulated}):
        return False
    program, _ = reading.parse(runner.contents.data)
    delegates = [delegate for plan in program.execution_plan if plan.name == method for delegate in plan.delegates]
    return any(delegate.id in simulated for delegate in delegates)


def _sum_events(entries: Sequence[Any], numberings: Sequence[str]) -> _Trace:
    """`numberings` has the `DelegateInfo.kernel_numbering` of the program's delegates."""
    trace = _Trace()
    for event in (entry.profile_event for entry in entries if entry.profile_event):
        nanoseconds = event.end_time - event.start_time
        if event.name in ("OPERATOR_CALL", "DELEGATE_CALL"):
            trace.by_step[event.instruction_id] += nanoseconds
        elif kernel := event.delegate_debug_id_str:
            for numbering in numberings:
                kernel = re.sub(numbering, "", kernel)
            trace.by_delegate_kernel[kernel] += nanoseconds
        elif event.name and event.name.startswith("native_call_"):
            trace.kernel_names[event.instruction_id] = event.name.removeprefix("native_call_")
    return trace


def _take_medians(calls: Sequence[Mapping[_Key, float]], unit: CostUnit) -> dict[_Key, float]:
    """Return the median cost of each key. It counts as zero in a call that took another branch."""
    keys = dict.fromkeys(key for call in calls for key in call)
    return {key: unit.from_clock(statistics.median(call.get(key, 0.0) for call in calls)) for key in keys}


def _describe_instructions(report: Mapping[str, Any], method: str) -> dict[int, dict[str, Any]]:
    """Return what the report says of each of the method's instructions, by its index."""
    descriptions = {}
    flops_by_partition: dict[int, Counter[str]] = defaultdict(Counter)
    for op in (op for op in report["ops"] if op["method"] == method):
        if op["backend"] != PORTABLE:
            flops_by_partition[op["partition"]][op["module"]] += op["flops"]
        else:
            descriptions[op["instruction"]] = {
                "name": op["op"],
                "module": op["module"],
                "source": op["source"],
                **({} if op["serves_check"] else {"reason": why_not(op)}),
            }
    for index, flops_by_module in flops_by_partition.items():
        partition = report["partitions"][index]
        descriptions[partition["instruction"]] = {
            "name": f"{counted(partition['ops'], 'op')} on {partition['backend']}",
            "module": _find_common_parent([module for module, flops in flops_by_module.items() if flops > 0]),
            "modules": [module for module, _ in flops_by_module.most_common()],
        }
    return descriptions


def _find_common_parent(modules: Sequence[str]) -> str:
    """Return the innermost module that holds them all."""
    common = []
    for names in zip(*(module.split(".") for module in modules), strict=False):
        if len(set(names)) > 1:
            break
        common.append(names[0])
    return ".".join(common)


def _group_fallbacks(steps: Sequence[Mapping[str, Any]], unit: str) -> list[dict[str, Any]]:
    """Group the fallbacks by op, line and reason, with the costliest group first."""
    groups: dict[object, list[Mapping[str, Any]]] = defaultdict(list)
    for step in steps:
        if "reason" in step:
            groups[step["name"], step["source"], step["reason"]].append(step)
    rows = [
        {
            "op": group[0]["name"],
            **{key: group[0][key] for key in ("module", "source", "reason")},
            "modules": list(dict.fromkeys(step["module"] for step in group)),
            "count": len(group),
            unit: sum(step[unit] for step in group),
        }
        for group in groups.values()
    ]
    return sorted(rows, key=lambda row: -row[unit])


def _format_place(row: Mapping[str, Any]) -> str:
    return place(row["module"], PurePath(row["source"]).name) if row["module"] or row["source"] else ""
