"""What the rest of lowerkit asks of a device."""

# ruff: noqa: ARG002, B027  (The optional methods of `Device` do nothing with their arguments.)

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from lowerkit.devices.rounds import Rounds
from lowerkit.errors import DeviceError
from lowerkit.runtime.loaded import Loadable
from lowerkit.upstream.file_outline import Pte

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
    """The processor of a device."""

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


class Device(ABC):
    """Something that runs programs on ExecuTorch's runtime. To verify on it takes only `name`, `cpu` and `run`.

    A method raises `RunFailed` only for what may be the program's fault, since ops are demoted for that.
    Whatever else goes wrong, such as a lost connection, is a `DeviceError`.
    """

    # This is what `device=` calls it, and the report too.
    name: str
    unit = CostUnit.MS
    # A report and a profile show this sentence, which says what the device's results stand for.
    remark = ""

    @property
    @abstractmethod
    def cpu(self) -> Cpu: ...

    @abstractmethod
    def run(self, program: Loadable, calls: Sequence[tuple[str, list[Any]]], seconds: float) -> list[list[Any]]:
        """Load the program as an app does, and return the results of the calls. Each may take `seconds` on a CPU."""

    def benchmark(self, ptes: Sequence[Pte], inputs: Sequence[Any], threads: int, rounds: Rounds) -> list[Timing]:
        """Call `forward` of each program in turn, for several rounds."""
        raise DeviceError(f'{self.name} cannot time programs, which tuning and the mode "auto" need')

    def measure(self, program: Loadable, method: str, inputs: Sequence[Any], threads: int | None) -> Measurement:
        """Load the program and call it several times. `threads` is by default the runtime's own choice."""
        raise DeviceError(f"{self.name} cannot profile a program")

    def why_skip(self, program: Loadable, backends_without_runner: Sequence[str]) -> str | None:
        """Return a reason to leave the program unverified. A device that the user has named should fail instead."""
        return None

    def list_caveats(self, program: Loadable) -> list[str]:
        """Return a sentence for each way in which `run` differs from how an app runs the program."""
        return []

    def find_runtime_version(self, program: Loadable) -> str | None:
        """Return the version of ExecuTorch on which `run` runs the program, if that is known."""
        return None

    def prepare(self) -> None:
        """Get ready to run programs, so that a missing tool or a wrong address shows before the work begins."""

    def close(self) -> None:
        """Release what it holds."""


@dataclass(frozen=True)
class DeviceSpec:
    """A kind of device, for `device="NAME"` or `device="NAME:ARGUMENT"`."""

    name: str
    # This is given the argument, or an empty text. It must start and contact nothing: `Device.prepare` does that.
    open: Callable[[str], Device]
    # A message lists these as the forms of the argument. A kind without any takes no argument.
    arguments: Sequence[str] = ()
