"""The loop of place, compile and emit, through which every program is built."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from lowerkit.devices.device import Device
from lowerkit.devices.host.host import Host
from lowerkit.driver.debugging import Debugger
from lowerkit.driver.method import Prepared, make_restrictions
from lowerkit.emit.build import Build, Linker, RunsOn, emit_program
from lowerkit.emit.compile import PartitionsDeclined, compile_partitions
from lowerkit.placement.restrictions import Restrictions
from lowerkit.protocols import Finished
from lowerkit.runtime.runner import Runner
from lowerkit.verify.verification import Verification

# A call of a linked method may read a whole prompt.
_SECONDS_FOR_A_CALL = 600


class ProgramBuilder:
    """Places the methods at once, which refuses one that is too large, and builds their program on request.

    Attributes:
        restrictions: What placement may not do. Whoever adds to them calls `place` afterwards.
        placements: Where each op of each method runs.
    """

    def __init__(
        self, methods: Sequence[Prepared], restrictions: Restrictions | None = None, debugger: Debugger | None = None
    ) -> None:
        self._methods, self._debugger = methods, debugger or Debugger()
        self.restrictions = make_restrictions(methods) if restrictions is None else restrictions.copy()
        self.place()

    def place(self) -> None:
        self.placements = [method.place(self.restrictions) for method in self._methods]
        for placement in self.placements:
            self._debugger.observe_placement(placement)

    def build(
        self, attachments: Mapping[str, bytes] = {}, link: Linker | None = None, callers: tuple[str, ...] = ()
    ) -> Build:
        """Return an unverified program. Ops that a backend gives back while it compiles are placed elsewhere.

        The arguments are as in a `Plan`.

        Raises:
            BackendFailed: If a backend raises an exception on ops that it has claimed.
        """
        signatures = {method.graph.name: method.stored_signature for method in self._methods}
        while True:
            try:
                compilation = compile_partitions(self.placements, self.restrictions, callers)
                return emit_program(compilation, signatures, attachments, link)
            except PartitionsDeclined as declined:
                declined.restrict(self.restrictions)
            self.place()


def describe_finished(
    methods: Sequence[Prepared], build: Build, verification: Verification, device: Device
) -> Finished:
    """Return what the check of a `Plan` is told of a program."""
    # A device may have run what this host cannot.
    runs_here = not verification.skipped and RunsOn.NOTHING not in build.runners.values()
    is_elsewhere = not verification.skipped and type(device) is not Host
    return Finished(
        load=partial(Runner, build.host_pte, "the program", simulators=build.simulators) if runs_here else None,
        has_fewer_bits=any(one.request.quantize or build.precision(one.name) != torch.float32 for one in methods),
        error_bound=max((output.bound or 0 for output in verification.outputs), default=0),
        has_ties=any(output.reason or output.excused for output in verification.outputs),
        run_on_device=partial(device.run, build.loadable, seconds=_SECONDS_FOR_A_CALL) if is_elsewhere else None,
    )
