"""A program's methods, loaded into this process's runtime."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowerkit.runtime import bridge
from lowerkit.runtime.plugins import DelegateOptions, choose_options
from lowerkit.runtime.simulation import Simulator
from lowerkit.upstream import runtime
from lowerkit.upstream.file_outline import Pte


@dataclass(frozen=True)
class Loadable:
    """A program, with all that it takes to load it."""

    pte: Pte = field(repr=False)
    weights: Path | None = None
    simulators: Mapping[str, Simulator] = field(default_factory=dict)
    # These are set while it loads. By default they are those of the builds for Android and Apple.
    options: DelegateOptions = field(default_factory=choose_options)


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
        *,
        traced: bool = False,
        deferred: Collection[str] = (),
    ) -> None:
        # The runtime reads the bytes in place, and a method crashes if it outlives its program.
        self._pte = pte
        self._program = runtime.open_program(pte, weights, traced=traced)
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
