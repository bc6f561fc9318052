"""Turns compiled methods into the bytes of a .pte."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

import torch
from torch.fx import Node

from lowerkit.backends.hookspecs import Compiled
from lowerkit.emit import container
from lowerkit.emit.compile import Compilation
from lowerkit.emit.edge import emit_skeletons
from lowerkit.emit.graph_writer import Reordered
from lowerkit.emit.skeleton import write_skeleton
from lowerkit.placement.partition import Step
from lowerkit.placement.place import Placement
from lowerkit.runtime import bridge
from lowerkit.runtime.loaded import Loadable
from lowerkit.runtime.plugins import list_emulated
from lowerkit.runtime.signature.signature import Signature
from lowerkit.runtime.simulation import Simulator
from lowerkit.upstream.file_outline import Pte

# This adds further methods to those that have been emitted. See `lowerkit.assembly`.
Linker: TypeAlias = Callable[[container.Emitted], container.Emitted]


class RunsOn(Enum):
    """How this host runs a backend's delegate. Each value is the word that the report has for it."""

    RUNTIME = "real"
    EMULATOR = "emulated"
    SIMULATOR = "simulated"
    NOTHING = None


@dataclass(frozen=True)
class Build:
    """A finished program, with what verification and the report need to know of it."""

    compilation: Compilation
    pte: Pte
    # The planned memory of each method.
    arena_bytes: Mapping[str, int]
    # For a portable op, or the first op of a partition, the place of its instruction in its method.
    instructions: Mapping[Node, int]
    # This is what verification runs. It is `pte`, unless a partition has a stand-in.
    host_pte: Pte
    # By delegate id, for the delegates in `host_pte` that this host's runtime lacks.
    simulators: Mapping[str, Simulator]
    # By the name of each backend in use, how this host runs it.
    runners: Mapping[str, RunsOn]

    @property
    def placements(self) -> Sequence[Placement]:
        return self.compilation.placements

    @property
    def compiled(self) -> Mapping[Step, Compiled]:
        return self.compilation.compiled

    @property
    def loadable(self) -> Loadable:
        """What a device loads in order to run this build."""
        return Loadable(self.host_pte, simulators=self.simulators)

    @property
    def has_stand_ins(self) -> bool:
        return self.host_pte is not self.pte

    def precision(self, method: str) -> torch.dtype:
        """Return the narrowest float in which a backend computes for the method."""
        [placement] = [placement for placement in self.placements if placement.method.name == method]
        for step in placement.partitions():
            if dtype := self.compiled[step].computes_in:
                return dtype
        return torch.float32

    @property
    def longest_float16_sum(self) -> int:
        """The most terms that any backend adds in float16, on a CPU that can."""
        return max((backend.longest_float16_sum for one in self.placements for backend in one.backends), default=1)

    @property
    def artifacts(self) -> dict[str, bytes]:
        """The backends' files for other tools, named for their method and the number of their partition."""
        return {
            f"{placement.method.name}_{number}{suffix}": data
            for placement in self.placements
            for number, step in enumerate(placement.partitions())
            for suffix, data in self.compiled[step].artifacts.items()
        }


def emit_program(
    compilation: Compilation,
    signatures: Mapping[str, Signature],
    attachments: Mapping[str, bytes] = {},
    link: Linker | None = None,
) -> Build:
    """Have ExecuTorch emit what lies around the partitions, and write the file, with `attachments` as named data."""
    placements, compiled = compilation.placements, compilation.compiled
    pte, arena_bytes, instructions = _write(placements, compiled, signatures, attachments, link)
    on_host = {step: partition.stand_in or partition for step, partition in compiled.items()}
    host_pte = pte
    if any(partition.stand_in for partition in compiled.values()):
        host_pte, _, _ = _write(placements, on_host, signatures, attachments, link)
    simulators, runners = _find_runners(placements, on_host)
    return Build(compilation, pte, arena_bytes, instructions, host_pte, simulators, runners)


def _write(
    placements: Sequence[Placement],
    compiled: Mapping[Step, Compiled],
    signatures: Mapping[str, Signature],
    attachments: Mapping[str, bytes],
    link: Linker | None,
) -> tuple[Pte, dict[str, int], Mapping[Node, int]]:
    """Return the file, with `Build.arena_bytes` and `Build.instructions`."""
    skeletons = {placement.method.name: write_skeleton(placement, compiled) for placement in placements}
    emitted = emit_skeletons(skeletons, signatures, will_be_linked=link is not None)
    del skeletons
    gc.collect()  # ExecuTorch's graphs hold copies of the weights, in cycles.
    if link:
        emitted = link(emitted)
    named_data = {key: data for partition in compiled.values() for key, data in partition.named_data.items()}
    # A stock partitioner is no plugin that `load` could find again.
    plugins = {
        str(partition.delegate_id): str(step.backend)
        for step, partition in compiled.items()
        if not isinstance(partition, Reordered)
    }
    data = container.write(emitted, {**named_data, **attachments}, signatures, plugins)
    arena_bytes = {plan.name: sum(plan.non_const_buffer_sizes) for plan in emitted.program.execution_plan}
    return data, arena_bytes, emitted.instructions


def _find_runners(
    placements: Sequence[Placement], compiled: Mapping[Step, Compiled]
) -> tuple[dict[str, Simulator], dict[str, RunsOn]]:
    """Return `Build.simulators` and `Build.runners`."""
    hosts = {backend.name: backend.runner() for placement in placements for backend in placement.backends}
    in_use = {(str(step.backend), str(partition.delegate_id)) for step, partition in compiled.items()}
    simulators: dict[str, Simulator] = {}
    runners: dict[str, RunsOn] = {}
    for name, delegate_id in sorted(in_use):
        host = hosts[name]
        if host and delegate_id in bridge.native_delegates():
            runners.setdefault(name, RunsOn.EMULATOR if delegate_id in list_emulated() else RunsOn.RUNTIME)
        elif host and delegate_id in host.simulators:
            runners.setdefault(name, RunsOn.SIMULATOR)
            simulators[delegate_id] = host.simulators[delegate_id]
        else:
            runners[name] = RunsOn.NOTHING
    return simulators, runners
