"""A program's methods, loaded into this process's runtime."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lowerkit.runtime import bridge, reading
from lowerkit.runtime.plugins import DelegateOptions, choose_options, list_delegates, list_emulated
from lowerkit.runtime.simulation import Simulator
from lowerkit.upstream import runtime
from lowerkit.upstream.file_outline import Pte, read_outline


@dataclass(frozen=True)
class Loadable:
    """A program, with all that it takes to load it."""

    pte: Pte = field(repr=False)
    weights: Path | None = None
    simulators: Mapping[str, Simulator] = field(default_factory=dict)
    # These are set while it loads. By default they are those of the builds for Android and Apple.
    options: DelegateOptions = field(default_factory=choose_options)

    @cached_property
    def emulated(self) -> list[str]:
        """The ids of its delegates that this host runs on their vendors' emulators."""
        if not (known := list_emulated()):
            return []
        used = {delegate.id for plan in read_outline(self.pte).execution_plan for delegate in plan.delegates}
        return [delegate_id for delegate_id in known if delegate_id in used]


class LoadedProgram:
    """This loads the methods at once, since loading one sets the state that it shares with the others.

    Those that are `deferred` share none, and are loaded at their first call.

    A failure is the runtime's RuntimeError, or a LowerkitError from a simulator.
    """

    def __init__(
        self,
        pte: Pte | Path,
        simulators: Mapping[str, Simulator],
        weights: Path | None = None,
        options: Mapping[str, Mapping[str, bool]] = {},
        emulated: Sequence[str] = (),
        *,
        traced: bool = False,
        deferred: Collection[str] = (),
    ) -> None:
        # The runtime reads the bytes in place, and a method crashes if it outlives its program.
        self._pte = _prepare_emulators(pte, emulated) if emulated else pte
        self._program = runtime.open_program(self._pte, weights, traced=traced)
        self._simulators, self._options = simulators, options
        self._methods: dict[str, Any] = {}
        self._simulations: list[Any] = []
        names = map(self._program.get_method_name, range(self._program.num_methods()))
        self._load([name for name in names if name not in deferred])

    def _load(self, names: Sequence[str]) -> None:
        with bridge.loading(self._simulators) as simulations, runtime.delegate_options(self._options):
            self._simulations.append(simulations)
            self._methods |= {name: self._program.load_method(name) for name in names}

    def call(self, name: str, inputs: Sequence[Any]) -> list[Any]:
        if name not in self._methods:
            self._load([name])
        with bridge.passing_errors():
            return self._methods[name](inputs)

    def write_trace(self, path: Path) -> None:
        """Write the ETDump of the calls so far. The methods must have been loaded with `traced`."""
        self._program.write_etdump_result_to_file(str(path))

    def __del__(self) -> None:
        self._methods = {}  # They must go before their program does.


def _prepare_emulators(pte: Pte | Path, delegate_ids: Sequence[str]) -> bytes:
    """Return the copy of a program that the plugins of these delegates have got ready for their emulators."""
    data = pte.read_bytes() if isinstance(pte, Path) else bytes(pte)
    (program, behind), copy = reading.parse(data), bytearray(data)
    writable = memoryview(copy)[len(data) - len(behind) :]
    delegates = [delegate for plan in program.execution_plan for delegate in plan.delegates]
    for delegate_id in delegate_ids:
        # Delegate calls may share a payload, which is listed once.
        own = {one.processed.index: one for one in delegates if one.id == delegate_id}
        if emulate := list_delegates()[delegate_id].emulate:
            emulate([memoryview(reading.payload_of(program, one, writable)) for one in own.values()])
    return bytes(copy)
