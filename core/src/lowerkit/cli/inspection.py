"""`lowerkit inspect`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lowerkit import files
from lowerkit.report.oldest_runtime import describe_oldest_runtime
from lowerkit.runtime import reading
from lowerkit.runtime.signature import structure
from lowerkit.runtime.signature.signature import Signature, dtype_name
from lowerkit.targets.oldest_runtime import find_oldest_runtime
from lowerkit.tasks.stored import read_task
from lowerkit.upstream.file_outline import DTYPES, is_a, size_in_bytes
from lowerkit.wording import counted, in_bytes

# Every runtime has the kernels whose names start like this, so a selective build need not list them.
_BUILT_IN = ("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense")


def describe_program(path: Path) -> dict[str, Any]:
    data = files.read(path)
    contents = reading.read_intact(data, str(path))
    program, behind = reading.parse(data)
    return {
        "faults": contents.faults,
        "task": task.describe() if (task := read_task(data, str(path))) else None,
        "oldest_runtime": find_oldest_runtime(data),
        "size_bytes": len(data),
        "kernel_weight_bytes": _count_kernel_weight_bytes(program),
        "delegate_weight_bytes": _count_delegate_weight_bytes(program),
        "needs_ptd": bool(contents.external),
        "methods": {
            plan.name: _describe_method(plan, program, behind, contents.signatures[plan.name])
            | {"checks": {str(place): text for place, text in contents.checks.get(plan.name, {}).items()}}
            for plan in program.execution_plan
        },
        "kernels": sorted(name for name in contents.kernels if not name.startswith(_BUILT_IN)),
    }


def _count_kernel_weight_bytes(program: Any) -> int:
    constants = [x for x in reading.tensors(program) if x.data_buffer_idx and not x.allocation_info]
    size_by_buffer = {x.data_buffer_idx: size_in_bytes(x) for x in constants}
    return sum(size_by_buffer.values())


def _count_delegate_weight_bytes(program: Any) -> int:
    entries = [entry for entry in program.named_data or () if not reading.is_ours(entry.key)]
    segments = [program.segments[entry.segment_index] for entry in entries]
    size_by_offset = {segment.offset: segment.size for segment in segments}
    return sum(size_by_offset.values())


def _describe_method(plan: Any, program: Any, behind: memoryview, signature: Signature) -> dict[str, Any]:
    slots = [slot for slot in signature.inputs if slot.reaches_runtime]
    written = [signature.inputs[index].name for index in signature.written]
    output_names = [*written, *structure.leaf_names(signature.outputs, "output")]
    calls = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
    delegate_calls = Counter(plan.delegates[call.delegate_index].id for call in calls if is_a(call, "DelegateCall"))
    payload_bytes: Counter[str] = Counter()
    for delegate in plan.delegates:
        payload_bytes[delegate.id] += len(reading.payload_of(program, delegate, behind))
    return {
        "inputs": [
            {**_describe_value(slot.name, plan.values[index].val), "shape": list(slot.shape)}
            for slot, index in zip(slots, plan.inputs, strict=True)
        ],
        "outputs": [
            _describe_value(name, plan.values[index].val)
            for name, index in zip(output_names, plan.outputs, strict=True)
        ],
        "bounds": dict(signature.bounds),
        "arena_bytes": sum(plan.non_const_buffer_sizes),
        "delegates": {
            name: {"calls": count, "payload_bytes": payload_bytes[name]} for name, count in delegate_calls.items()
        },
        "kernel_calls": sum(is_a(call, "KernelCall") for call in calls),
    }


def _describe_value(name: str, value: Any) -> dict[str, Any]:
    if not is_a(value, "Tensor"):
        return {"name": name, "dtype": type(value).__name__.lower(), "value": reading.unwrap_scalar(value)}
    dtype = dtype_name(DTYPES[value.scalar_type])
    return {"name": name, "dtype": dtype, "largest_shape": value.sizes, "dynamic": bool(value.shape_dynamism)}


def format_description(facts: Mapping[str, Any]) -> str:
    lines = [f"WARNING: {fault}" for fault in facts["faults"]]
    if task := facts["task"]:
        holding = f", with {', '.join(task['files'])}" if task["files"] else ""
        lines.append(f"Task: {task['task']} by {task['model']}{holding}")
    if facts["needs_ptd"]:
        weights = "in a .ptd file"
    else:
        for_delegates, for_kernels = in_bytes(facts["delegate_weight_bytes"]), in_bytes(facts["kernel_weight_bytes"])
        weights = f"{for_delegates} for delegates and {for_kernels} for kernels"
    lines.append(f"Size: {in_bytes(facts['size_bytes'])}. Weights: {weights}")
    lines.append(f"Runtime: {describe_oldest_runtime(facts['oldest_runtime'])}")
    for name, method in facts["methods"].items():
        lines.append(f"Method {name}")
        lines += (f"  {line}" for line in _format_method(method))
    lines.append(f'Kernels, for a selective build: -DEXECUTORCH_SELECT_OPS_LIST="{",".join(facts["kernels"])}"')
    return "\n".join(lines)


def _format_method(method: Mapping[str, Any]) -> Iterator[str]:
    for value in method["inputs"]:
        yield f"in  {_format_value(value, 'shape')}"
    for value in method["outputs"]:
        suffix = " at most" if value.get("dynamic") else ""
        yield f"out {_format_value(value, 'largest_shape')}{suffix}"
    if method["bounds"]:
        yield "with " + ", ".join(f"{low} <= {dim} <= {high}" for dim, (low, high) in method["bounds"].items())
    if method["arena_bytes"]:
        calls = [f"{counted(use['calls'], 'call')} to {name}" for name, use in method["delegates"].items()]
        calls.append(counted(method["kernel_calls"], "kernel call"))
        yield f"{', '.join(calls)}, {in_bytes(method['arena_bytes'])} of planned memory"
    for place, message in method["checks"].items():
        yield f"refuses a call at instruction {place}: {message}"


def _format_value(value: Mapping[str, Any], shape_field: str) -> str:
    if "value" in value:
        return f"{value['name']}: {value['dtype']} = {value['value']}"
    return f"{value['name']}: {value['dtype']}[{', '.join(map(str, value[shape_field]))}]"
