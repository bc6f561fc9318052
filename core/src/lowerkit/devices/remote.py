"""What the devices other than this host have in common: their programs run in `runner.cpp`, behind a `Link`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from lowerkit import files
from lowerkit.devices import wire
from lowerkit.devices.device import Cpu, Device, Measurement, RunFailed, Timing
from lowerkit.devices.link import Ended, Link
from lowerkit.devices.retry import AttemptFailed, Cause, repeat_while_in_doubt
from lowerkit.devices.rounds import FOR_A_PROFILE, Rounds
from lowerkit.errors import DeviceError, LowerkitError
from lowerkit.runtime import reading
from lowerkit.runtime.loaded import Loadable
from lowerkit.runtime.plugins import choose_options
from lowerkit.upstream import runtime
from lowerkit.upstream.file_outline import Pte

_SECONDS_TO_MEASURE = 600
# A faulty program raises these signals. The numbers are Linux's, whatever system lowerkit runs on.
_CRASHES = {
    4: "Illegal instruction",
    5: "Trace/breakpoint trap",
    6: "Aborted",
    7: "Bus error",
    8: "Floating point exception",
    11: "Segmentation fault",
}
# The runner ends itself with this signal when a program runs past its time limit.
_SIGALRM = 14
# A shell adds this to the number of the signal that ended a command.
_SIGNALLED = 128
# Of /proc/cpuinfo, these fields tell one kind of CPU from another. The first three may have its name.
_CPU_FIELDS = ("Model", "model name", "Hardware", "CPU implementer", "CPU part", "Features", "flags")

_Result = TypeVar("_Result")


class Remote(Device):
    """A subclass says how its runner is started."""

    # The time limits are multiplied by this, since the device is slower than this host.
    slowdown: float

    def __init__(self) -> None:
        self._link: Link | None = None
        # This is the `RunFailed.call` of the step that is under way.
        self._call_index: int | None = None

    @abstractmethod
    def connect(self) -> Link:
        """Start a runner, or raise a LowerkitError that says why none starts."""

    def read_status(self, ended: Ended) -> int:
        """Return the runner's own status, in the form of `Ended.status`, from that of the command which ran it."""
        return ended.status

    def adapt(self, threads: int | None, rounds: Rounds) -> tuple[int | None, Rounds]:
        """Return the threads and the rounds with which this device measures what these ask for."""
        return threads, rounds

    @cached_property
    def cpu(self) -> Cpu:
        link = self._open_link()
        found = {name: re.findall(rf"^{name}\s*: (.+)$", link.cpu_info, re.MULTILINE) for name in _CPU_FIELDS}
        name = next((found[field][0] for field in _CPU_FIELDS[:3] if found[field]), f"the CPU of {self.name}")
        return Cpu(name, repr([sorted(set(values)) for values in found.values()]), link.adds_in_float16)

    def find_runtime_version(self, program: Loadable) -> str:  # noqa: ARG002
        """The runner is built from the same version of the wheel as this host has."""
        return runtime.VERSION

    def prepare(self) -> None:
        self._open_link()

    def run(self, program: Loadable, calls: Sequence[tuple[str, list[Any]]], seconds: float) -> list[list[Any]]:
        self._require_runnable(program.pte)
        threads, _ = self.adapt(None, FOR_A_PROFILE)

        def job(link: Link) -> list[list[Any]]:
            link.begin(seconds * self.slowdown, threads, program.options, poisoned=True)
            link.load(program.pte, _read_weights(program))
            results = []
            for self._call_index, (method, inputs) in enumerate(calls):
                results.append(link.call(method, inputs))
            self._call_index = None
            link.end()
            return results

        return self._do(job)

    def benchmark(self, ptes: Sequence[Pte], inputs: Sequence[Any], threads: int, rounds: Rounds) -> list[Timing]:
        own_threads, rounds = self.adapt(threads, rounds)

        def job(link: Link) -> list[Timing]:
            link.begin(_SECONDS_TO_MEASURE * self.slowdown, own_threads, choose_options())
            results = []
            for pte in ptes:
                link.load(pte)
                results.append(link.call("forward", inputs))
            costs = map(self._from_clock, link.time_rounds(rounds))
            link.end()
            return list(map(Timing, results, costs))

        return self._do(job)

    def measure(self, program: Loadable, method: str, inputs: Sequence[Any], threads: int | None) -> Measurement:
        self._require_runnable(program.pte)
        threads, rounds = self.adapt(threads, FOR_A_PROFILE)
        weights = _read_weights(program)

        def load_and_call(link: Link, *, traced: bool) -> tuple[float, list[float]]:
            link.begin(_SECONDS_TO_MEASURE * self.slowdown, threads, program.options)
            loading = link.load(program.pte, weights, traced=traced)
            link.call(method, inputs)  # The first call allocates memory, so it does not count.
            [calls] = link.time_rounds(rounds)
            return self.unit.from_clock(loading), self._from_clock(calls)

        def job(link: Link) -> Measurement:
            # The trace comes first. The runtime's code is in memory after it, and so is not counted as the program's.
            load_and_call(link, traced=True)
            trace = link.read_trace()
            link.end()
            loading, calls = load_and_call(link, traced=False)
            return Measurement(loading, calls, link.end(), trace)

        return self._do(job)

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def _open_link(self) -> Link:
        if self._link is None:
            try:
                self._link = self.connect()
            except LowerkitError as error:  # Whatever keeps the runner from starting is no op's fault.
                raise DeviceError(str(error)) from error.__cause__
        return self._link

    def _from_clock(self, nanoseconds: Sequence[int]) -> list[float]:
        return list(map(self.unit.from_clock, nanoseconds))

    def _require_runnable(self, pte: Pte) -> None:
        """Refuse a program that needs what the device's runtime lacks, which is the fault of no op in it."""
        link, contents = self._open_link(), reading.read(pte, "the program")
        if delegates := sorted(set(contents.delegates) - link.delegates):
            raise DeviceError(
                f"the runtime on {self.name} lacks the delegate {delegates[0]}. If ExecuTorch's wheel has it, install "
                "the plugin of its backend. Otherwise leave the device out, since only this host can simulate one"
            )
        if kernels := sorted(contents.kernels - link.kernels):
            raise DeviceError(f"the runtime on {self.name} lacks kernels that the program needs: {', '.join(kernels)}")

    def _do(self, job: Callable[[Link], _Result]) -> _Result:
        def attempt(link: Link) -> _Result:
            self._call_index = None
            try:
                return job(link)
            except Ended as ended:
                cause, message = self._explain(self.read_status(ended), ended.log)
                raise AttemptFailed(cause, RunFailed(message, self._call_index)) from None

        return repeat_while_in_doubt(self.name, self._open_link, self.close, attempt)

    def _explain(self, status: int, log: Sequence[str]) -> tuple[Cause, str]:
        """Return why the runner has ended, or raise a DeviceError if the runner itself says that the device failed."""
        if status == wire.PROGRAM_FAILED:
            return Cause.ERROR, "; ".join(log)
        if -status in _CRASHES:
            return Cause.CRASH, "; ".join([f"the process died ({_CRASHES[-status]})", *log])
        if -status == _SIGALRM:
            return Cause.HANG, "it ran past its time limit"
        if status < 0:
            return Cause.KILLED, "; ".join([f"the process died (signal {-status})", *log])
        message = f"the process that runs the program on {self.name} ended with exit status {status}"
        raise DeviceError("; ".join([message, *log])) from None


def status_from_shell(status: int) -> int:
    """Return a command's status in the form of `Ended.status`, given what a shell has made of it."""
    return _SIGNALLED - status if status > _SIGNALLED else status


def _read_weights(program: Loadable) -> bytes:
    return files.read(program.weights) if program.weights else b""
