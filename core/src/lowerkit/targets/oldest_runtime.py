"""Works out from a .pte's own contents the oldest release of ExecuTorch that can run it."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from lowerkit.errors import LowerkitError, summary
from lowerkit.runtime import reading
from lowerkit.runtime.plugins import list_delegates
from lowerkit.targets.kernel_bugs import KERNEL_BUGS, CallTensor
from lowerkit.targets.releases import RELEASES, Release, list_kernels
from lowerkit.upstream.file_outline import DTYPES, Pte, is_a

# A release and what needs it, or else None and a part of the file of which that is not known.
_Need: TypeAlias = tuple[Release | None, str]


def find_oldest_runtime(pte: Pte) -> dict[str, Any]:
    """Return the field `oldest_runtime` of a report, and of `lowerkit inspect`."""
    program, behind = reading.parse(pte)
    plans = program.execution_plan
    needs = [*(need for plan in plans for need in _read_calls(plan)), *_read_payloads(program, behind)]
    if reading.read(pte, "the program", (program, behind)).sharers:
        needs.append((Release(1, 2), "its methods share state, which takes a Module with share_memory_arenas"))
    oldest = max([RELEASES[0], *(release for release, _ in needs if release)])
    return {
        "release": str(oldest),
        "reasons": sorted({why for release, why in needs if release == oldest and oldest > RELEASES[0]}),
        "unknown": sorted({what for release, what in needs if not release}),
    }


def require_runtime(pte: Pte, runtime: Release) -> dict[str, Any]:
    """Do the same, and refuse a file that needs a later release, as one from a stock partitioner may."""
    oldest = find_oldest_runtime(pte)
    if Release.from_version(oldest["release"]) > runtime:
        raise LowerkitError(
            f"the program must load on ExecuTorch {runtime}, but needs {oldest['release']}, since "
            f'{"; and ".join(oldest["reasons"])}. If your app has that release, give runtime="{oldest["release"]}"'
        )
    return oldest


def _read_calls(plan: Any) -> Iterator[_Need]:
    names = [f"{op.name}.{op.overload}".rstrip(".") for op in plan.operators]
    for name in names:
        first = next((release for release in RELEASES if name in list_kernels(release)), None)
        yield first, f"it calls the kernel {name}" if first else f"the kernel {name}, which ExecuTorch's wheels lack"
    for call in (instruction.instr_args for chain in plan.chains for instruction in chain.instructions):
        if is_a(call, "DelegateCall") and call.scratch:
            yield Release(1, 6), "it plans scratch memory for a delegate"
        if is_a(call, "KernelCall"):
            name, values = names[call.op_index], [plan.values[number].val for number in call.args]
            for bug in (bug for bug in KERNEL_BUGS if name in bug.kernels):
                if bug.shows([CallTensor(DTYPES[x.scalar_type], x.sizes) for x in values if is_a(x, "Tensor")]):
                    yield bug.fixed_in, f"in older releases the kernel {name} {bug.symptom}"


def _read_payloads(program: Any, behind: memoryview) -> Iterator[_Need]:
    for delegate in (delegate for plan in program.execution_plan for delegate in plan.delegates):
        if not (info := list_delegates().get(delegate.id)) or not info.find_needs:
            why = f"{info.backend} has tried on no older release" if info else "no installed plugin reads"
            yield None, f"the delegate {delegate.id}, whose payloads {why}"
            continue
        try:
            found = info.find_needs(reading.payload_of(program, delegate, behind))
            yield from [(Release(*release), f"{delegate.id} has {what}") for what, release in found.items()]
        except Exception as error:  # Neither a foreign payload nor a broken plugin may hide the rest of the answer.
            yield None, f"the delegate {delegate.id}, whose payload cannot be read ({summary(error)})"
