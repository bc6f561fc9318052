"""Chooses the calls to make on a vendor's emulator, which is about 100 times slower than a CPU."""

from collections import Counter
from collections.abc import Sequence

from lowerkit.emit.build import Build, RunsOn
from lowerkit.ir import op_info
from lowerkit.verify.calls import Kind, Probe

# The calls that can be spared are made for as long as all calls together have no more arithmetic than this.
_MOST_FLOPS = 2 * 10**9


def list_calls_to_spare(build: Build, probes: Sequence[Probe]) -> list[Probe]:
    """Return the calls that are not worth their time. The user's own are always made, and so is one of each size."""
    flops: Counter[str] = Counter()
    for placement in build.placements:
        for step in placement.partitions():
            if build.runners[str(step.backend)] is RunsOn.EMULATOR:
                flops[placement.method.name] += sum(map(op_info.flops, step.nodes))
    optional = [probe for probe in probes if _is_optional(probe, probes)]
    room = _MOST_FLOPS - sum(flops[probe.method.name] for probe in probes if probe not in optional)
    spared = []
    for probe in optional:  # Those that are most like a real input come first.
        if (cost := flops[probe.method.name]) <= max(room, 0):
            room -= cost
        else:
            spared.append(probe)
    return spared


def _is_optional(probe: Probe, probes: Sequence[Probe]) -> bool:
    is_repeated = probe.inputs is probe.method.example and probe.kind is Kind.IMPLIED
    return probe.kind.is_derived or (is_repeated and probe is not next(x for x in probes if x.method is probe.method))
