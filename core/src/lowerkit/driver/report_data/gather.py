"""Gathers what a lowering did into the JSON that is its report. docs/report.md describes the fields."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import PORTABLE
from lowerkit.backends.hookspecs import Choice
from lowerkit.driver.method import Prepared
from lowerkit.driver.repair import Demotion, Repairer
from lowerkit.driver.report_data.ops import describe_ops
from lowerkit.driver.report_data.origin import list_versions, name_model
from lowerkit.driver.report_data.quantization import describe_quantization, name_op
from lowerkit.driver.report_data.timings import time_slow_methods
from lowerkit.emit.build import Build, RunsOn
from lowerkit.ir.dims import Dims
from lowerkit.report.stored import REPORT_VERSION
from lowerkit.runtime import reading
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import dtype_name
from lowerkit.targets import portable
from lowerkit.verify.verification import Verification, VerifiedOutput
from lowerkit.wording import place


def gather_facts(
    methods: Sequence[Prepared],
    build: Build,
    verification: Verification,
    repairer: Repairer | None,
    oldest_runtime: Mapping[str, Any],
) -> dict[str, Any]:
    ops = describe_ops(methods, build)
    flops = sum(op["flops"] for op in ops)
    delegated_flops = sum(op["flops"] for op in ops if op["backend"] != PORTABLE)
    preservations = dict.fromkeys(request for method in methods for request in method.preservations)
    sharers = _find_methods_that_share_state(methods)
    warnings = list(_list_caveats(methods, verification, repairer))
    return {
        "version": REPORT_VERSION,
        "model": name_model(methods),
        "file": None,
        "versions": list_versions(methods),
        "size_bytes": len(build.pte),
        "sha256": reading.digest(build.pte),
        "simulation_only": sorted({compiled.simulation_only for compiled in build.compiled.values()} - {""}),
        "oldest_runtime": oldest_runtime,
        "requirements": list(dict.fromkeys(_list_requirements(build))),
        "warnings": list(dict.fromkeys(warnings)),
        "share_state": sharers,
        "checks_shared_state": True,
        "delegated_share": delegated_flops / flops if flops else 0.0,
        "methods": {method.name: _describe_method(method, build.arena_bytes[method.name]) for method in methods},
        "ops": ops,
        "partitions": list(_describe_partitions(build)),
        "preserve": [
            {"backend": request.backend, "op": str(request.op), "granted": not request.reason, "reason": request.reason}
            for request in preservations
        ],
        "verification": _describe_verification(build, verification, repairer),
        "quantization": {
            method.name: describe_quantization(method, verification.accuracy.get(method.name), repairer)
            for method in methods
            if method.quantization
        },
        "timings": time_slow_methods(build, verification),
        "task": None,
        "evaluation": None,
        "tuning": [_describe_choice(choice) for compiled in build.compiled.values() for choice in compiled.choices],
        "notes": list(dict.fromkeys([*_list_notes(methods, build, verification, sharers), *warnings])),
    }


def list_warnings(
    methods: Sequence[Prepared], facts: Mapping[str, Any], *, is_verifying: bool
) -> Iterator[str | Warning]:
    """Yield what the user must hear of even without reading the report."""
    for backend in dict.fromkeys(backend for method in methods for backend in method.backends):
        yield from backend.bugs.values()
    yield from facts["warnings"]
    verification = facts["verification"]
    if is_verifying and verification["reason"]:
        extent = "only partly" if verification["status"] == "partial" else "not"
        yield f"the program was {extent} verified: {verification['reason']}"
    yield from verification["warnings"]
    for op in verification["demoted"]:
        moved = "was rewritten in other ops" if op["backend"] == PORTABLE else f"was taken off {op['backend']}"
        yield f"{op['op']} {place(op['module'], op['source'])} {moved}, since {op['reason']}"
    for quantization in facts["quantization"].values():
        if quantization["warning"]:
            yield quantization["warning"]


def _list_caveats(methods: Sequence[Prepared], verification: Verification, repairer: Repairer | None) -> Iterator[str]:
    for method in methods:
        yield from method.context.warnings
    yield from repairer.warnings if repairer else ()
    if names := verification.drifting_attributes:
        yield (
            "each call changes Python attributes of the model, which the program does not have: "
            f"{', '.join(names[:5])}. If a result ever depends on them, keep them in buffers."
        )


def _list_notes(
    methods: Sequence[Prepared], build: Build, verification: Verification, sharers: Sequence[str]
) -> Iterator[str]:
    for method in methods:
        yield from method.context.notes
    yield from verification.notes
    yield from _list_requirements(build)
    for compiled in build.compiled.values():
        yield from compiled.notes
    steps = [step for placement in build.placements for step in placement.all_steps()]
    portable_ops = [node for step in steps if not step.backend for node in step.nodes]
    for node in portable_ops:
        if any(map(ir.quantized_weight, node.all_input_nodes)):
            yield f"The quantized weight of {ir.describe(node)} is stored in float, which its portable kernel needs."
    for node in (node for step in steps for node in step.nodes):
        if any(ir.has_mark(operand, ir.Mark.WAS_QUANTIZED) for operand in node.all_input_nodes):
            yield (
                f"The quantized weight of {ir.describe(node)} is stored in float, since what the model makes of it "
                "is no longer int8 times float32 scales."
            )
    if sharers:
        yield (
            "The methods share state. In C++, load them all first, in a Module with share_memory_arenas=true. "
            "Anywhere else each call is refused."
        )


def _list_requirements(build: Build) -> Iterator[str]:
    """Yield what a device must have besides ExecuTorch's runtime and the delegates."""
    for compiled in build.compiled.values():
        yield from compiled.requirements
    steps = [step for placement in build.placements for step in placement.all_steps() if not step.backend]
    # This host's runtime may have kernels that a device's lacks.
    for op in dict.fromkeys(node.target for step in steps for node in step.nodes):
        if library := portable.other_library(op):
            yield f"{op} needs {library}."


def _find_methods_that_share_state(methods: Sequence[Prepared]) -> list[str]:
    holders: dict[str, list[str]] = defaultdict(list)
    for method in methods:
        for node in ir.placeholders(method.graph.graph):
            if state := ir.state(node):
                holders[state.name].append(method.name)
    return list(dict.fromkeys(name for names in holders.values() if len(names) > 1 for name in names))


def _describe_partitions(build: Build) -> Iterator[dict[str, Any]]:
    for placement in build.placements:
        for step in placement.partitions():
            compiled = build.compiled[step]
            yield {
                "method": placement.method.name,
                "backend": step.backend,
                "instruction": build.instructions.get(step.nodes[0]),
                "ops": sum(not ir.is_getitem(node) for node in step.nodes),
                "transposes": compiled.transposes,
                "weight_bytes": compiled.weight_bytes,
                "arena_bytes": compiled.arena_bytes,
            }


def _describe_method(method: Prepared, arena_bytes: int) -> dict[str, Any]:
    signature, graph, dims = method.signature, method.reference.graph, method.context.dims
    inputs = [
        {**_describe_value(slot.name, node, dims), "channels_last": slot.channels_last}
        for slot, node in zip(signature.inputs, graph.inputs, strict=True)
    ]
    for described, slot in zip(inputs, signature.inputs, strict=True):
        if slot.number:  # The runtime takes it as a tensor.
            described["dtype"] = slot.dtype
    # The runtime returns the inputs that the method writes to, and then its results.
    outputs = [dict(inputs[index]) for index in signature.written]
    names = structure.leaf_names(signature.outputs, "output")
    for index, (name, result) in enumerate(zip(names, graph.results, strict=True)):
        outputs.append({**_describe_value(name, result, dims), "channels_last": index in method.graph.nhwc_results})
    if method.quantization:
        for values, int8 in ((inputs, method.quantization.inputs), (outputs, method.quantization.outputs)):
            for index, qparams in int8.items():
                values[index].update(asdict(qparams))
    return {
        "inputs": [value for value, slot in zip(inputs, signature.inputs, strict=True) if slot.reaches_runtime],
        "outputs": outputs,
        "stateful": signature.stateful,
        "arena_bytes": arena_bytes,
    }


def _describe_value(name: str, leaf: Any, dims: Dims) -> dict[str, Any]:
    value = ir.value(leaf) if isinstance(leaf, Node) else leaf
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__.removeprefix("Sym").lower().removesuffix("type")  # Such as "int" or "none".
        return {"name": name, "dtype": kind, "shape": [], "bounds": []}
    return {
        "name": name,
        "dtype": dtype_name(value.dtype),
        "shape": [dims.formula(size) for size in value.shape],
        "bounds": [dims.range(size) for size in value.shape],
    }


def _describe_verification(build: Build, verification: Verification, repairer: Repairer | None) -> dict[str, Any]:
    runners = build.runners or {PORTABLE: RunsOn.RUNTIME}
    widened, demoted = (repairer.widened, repairer.demoted) if repairer else ({}, [])
    widened = build.compilation.widened | widened
    unverified = [output for output in verification.outputs if output.reason]
    compared = [output for output in verification.outputs if not output.reason]
    status = "passed"
    if verification.skipped or (unverified and not compared):
        status = "skipped"
    elif unverified:
        status = "partial"
    without_outputs = None if status == "skipped" else 0.0
    return {
        "status": status,
        "reason": verification.skipped or _explain_unverified(unverified),
        "device": verification.device,
        "runtime": verification.runtime,
        "max_error": max((output.error or 0.0 for output in compared), default=without_outputs),
        "bound": max((output.bound or 0.0 for output in compared), default=without_outputs),
        "outputs": [asdict(output) for output in verification.outputs],
        "warnings": list(verification.warnings),
        "inputs": [{"method": probe.method.name, "label": probe.label} for probe in verification.probes],
        "runners": {} if verification.skipped else {name: runs_on.value for name, runs_on in runners.items()},
        "widened": [{**_locate(node), "reason": reason} for node, reason in widened.items()],
        "demoted": [{**_locate(demotion.node), **_describe_demotion(demotion)} for demotion in demoted],
    }


def _locate(node: Node) -> dict[str, Any]:
    return {"method": ir.identity(node)[0], **name_op(node), "part_of": list(ir.origin(node).part_of)}


def _explain_unverified(outputs: Sequence[VerifiedOutput]) -> str:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for output in outputs:
        by_reason[output.reason].append(
            output.name if output.method == "forward" else f"{output.name} of {output.method}"
        )
    return "; ".join(f"the values of {', '.join(names)} were not compared ({why})" for why, names in by_reason.items())


def _describe_choice(choice: Choice) -> dict[str, Any]:
    described = asdict(choice)
    del described["ms" if choice.instructions else "instructions"]
    return described


def _describe_demotion(demotion: Demotion) -> dict[str, Any]:
    reproducer = str(demotion.reproducer) if demotion.reproducer else None
    return {"backend": demotion.backend, "reason": demotion.reason, "reproducer": reproducer}
