"""Times the methods whose fallbacks may be slow, since a share of the arithmetic hides what a portable kernel costs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.fx import Node

from lowerkit import ir
from lowerkit.devices.device import HOST
from lowerkit.devices.profile import take_profile
from lowerkit.emit.build import Build, RunsOn
from lowerkit.errors import LowerkitError
from lowerkit.ir import op_info
from lowerkit.ir.types import example, product, type_of
from lowerkit.placement.place import Placement
from lowerkit.runtime.runner import Runner
from lowerkit.verify.verification import Verification

# These rough times, in nanoseconds, only decide whether a method is worth timing. They are those of an element on a
# portable kernel, of one in a row that such a kernel copies whole, and of an operation on a delegate.
_ELEMENT, _COPIED_ELEMENT, _DELEGATED = 5, 0.3, 0.02
_COPIES_ROWS = frozenset({"cat", "clone", "constant_pad_nd", "copy", "embedding", "index_select"})
_LEAST_NANOSECONDS, _LEAST_SHARE = 3e5, 0.05
# A larger program is not loaded once more for this.
_MOST_BYTES = 1 << 28
# A long loop fills the trace, of which a megabyte takes up to a second to read.
_MOST_TRACE_BYTES = 1 << 22


def time_slow_methods(build: Build, verification: Verification) -> dict[str, Mapping[str, Any]]:
    """Return the report's `timings`. Only a call that has just been verified on this host's runtime is made."""
    is_real = all(runs_on is RunsOn.RUNTIME for runs_on in build.runners.values())
    if verification.skipped or verification.device != HOST or not is_real or len(build.pte) > _MOST_BYTES:
        return {}
    timings: dict[str, Mapping[str, Any]] = {}
    for name in (placement.method.name for placement in build.placements if _is_worth_timing(placement)):
        probe = next((probe for probe in verification.probes if probe.method.name == name), None)
        with suppress(LowerkitError):  # The program is right without it.
            if probe:
                runner = Runner(build.pte, "the program")
                profile = take_profile(runner, name, probe.inputs, None, HOST, None, _MOST_TRACE_BYTES).to_dict()
                steps = [{"instruction": step["instruction"], "ms": step["ms"]} for step in profile["steps"]]
                timings[name] = {"latency_ms": profile["latency_ms"], "steps": steps}
    return timings


def _is_worth_timing(placement: Placement) -> bool:
    if any(ir.bodies(node) and ir.has_mark(node, ir.Mark.EXACT) for node in placement.method.ops()):
        return False  # A loop over boxes would fill the trace.
    steps = placement.all_steps()
    portable = sum(_estimate_on_portable(node) for step in steps if not step.backend for node in step.nodes)
    delegated = sum(op_info.flops(node) for step in steps if step.backend for node in step.nodes) * _DELEGATED
    return portable >= max(_LEAST_NANOSECONDS, _LEAST_SHARE * delegated)


def _estimate_on_portable(node: Node) -> float:
    name = op_info.family(node)
    if not op_info.only_moves_data(node):
        written = ir.arguments(node)["values"] if name == "index_put" else None
        return max(op_info.flops(node), _count_elements(written) if written else 0) * _ELEMENT
    is_a_copy = name in _COPIES_ROWS or (name not in ("permute", "expand") and node.target.is_view)  # type: ignore[union-attr]
    return _count_elements(node) * (_COPIED_ELEMENT if is_a_copy else _ELEMENT)


def _count_elements(node: Node) -> int:
    return sum(example(product(type_of(tensor).shape)) for tensor in ir.tensors(ir.value(node)))
