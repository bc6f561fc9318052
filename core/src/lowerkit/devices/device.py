"""What the rest of lowerkit asks of a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from lowerkit.devices.rounds import Rounds
from lowerkit.runtime.loaded import Loadable

HOST = "host"


class RunFailed(Exception):
    """The program did not finish the call with the index `call`. If that is None, it did not load or unload."""

    def __init__(self, message: str, call: int | None) -> None:
        super().__init__(message)
        self.call = call


class CostUnit(Enum):
    """What a device measures costs in. Each value is the key that they have in a report or a profile."""

    MS = "ms"
    INSTRUCTIONS = "instructions"

    def from_clock(self, nanoseconds: float) -> float:
        """Convert a reading of the device's clock. That of an emulated core gains a microsecond with an instruction."""
        return nanoseconds / 1e6 if self is CostUnit.MS else round(nanoseconds / 1e3)


@dataclass(frozen=True)
class Cpu:
    name: str
    # This has whatever else decides how fast a program runs, so that tuning can tell CPUs apart.
    features: str
    # Arm's float16 kernels also add in float16. Other CPUs convert to float32, and err far less.
    adds_in_float16: bool


@dataclass(frozen=True)
class Timing:
    """What one program of a benchmark gave, and its cost in each round."""

    results: Sequence[Any]
    costs: Sequence[float]


@dataclass(frozen=True)
class Measurement:
    """What it costs to load a program and to call one of its methods."""

    load: float
    calls: Sequence[float]
    # Loading and calling took this much memory at most. Only a process that does nothing else can tell.
    peak_bytes: int | None
    # This is the runtime's ETDump of further calls, of which the first does not count.
    trace: bytes


class Device(Protocol):
    """Something that runs programs on ExecuTorch's runtime.

    A method raises `RunFailed` only for what may be the program's fault, since ops are demoted for that.
    Whatever else goes wrong, such as a lost connection, is a `DeviceError`.
    """

    @property
    def name(self) -> str:
        """What `device=` calls it."""

    @property
    def unit(self) -> CostUnit: ...

    @property
    def cpu(self) -> Cpu: ...

    def prepare(self) -> None:
        """Get ready to run programs, so that a missing tool or a wrong address shows before the work begins."""

    def run(self, program: Loadable, calls: Sequence[tuple[str, list[Any]]], seconds: float) -> list[list[Any]]:
        """Load the program as an app does, and return the results of the calls. Each may take `seconds` on a CPU."""

    def benchmark(self, ptes: Sequence[bytes], inputs: Sequence[Any], threads: int, rounds: Rounds) -> list[Timing]:
        """Call `forward` of each program in turn, for several rounds."""

    def measure(self, program: Loadable, method: str, inputs: Sequence[Any], threads: int | None) -> Measurement:
        """Load the program and call it several times. `threads` is by default the runtime's own choice."""

    def close(self) -> None:
        """Release what it holds."""
