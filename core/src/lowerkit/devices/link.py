"""This end of one `runner.cpp` process: starting it, asking it, and telling how it ended."""

import math
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from lowerkit.devices import wire
from lowerkit.devices.host.connection import read_end_of_log
from lowerkit.devices.rounds import Rounds
from lowerkit.devices.wire import Opcode
from lowerkit.errors import DeviceError
from lowerkit.runtime.plugins import DelegateOptions
from lowerkit.upstream.file_outline import Pte

# glibc does not poison the small blocks that it keeps in a thread's cache, so the runner is started without one.
POISONING_VARIABLE = "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"
# The runner's alarm takes no more seconds than this.
_LONGEST_WAIT = 2**31 - 1

_Answer = TypeVar("_Answer")


class Ended(Exception):
    """The process has ended. `status` is its exit status, or else minus the number of the signal that ended it."""

    def __init__(self, status: int, log: Sequence[str], preamble: Sequence[str]) -> None:
        super().__init__(status, log)
        self.status, self.log = status, log
        # These lines came on standard output before the runner's greeting, or in its place.
        self.preamble = preamble


class Link:
    """A runner that has greeted. Whatever is asked of it raises `Ended` if the process ends before it answers.

    Attributes:
        cpu_info: The device's /proc/cpuinfo.
        delegates: The ids of the delegates that its runtime has.
        kernels: The names of its runtime's kernels.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self.jobs_begun = 0
        self._preamble: list[str] = []
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as the process.)
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        except OSError as error:
            raise DeviceError(f"cannot start {command[0]}: {error}") from error
        try:
            self._ask([], self._read_greeting)
        except BaseException:
            self.close()
            raise

    def begin(self, seconds: float, threads: int | None, options: DelegateOptions, *, poisoned: bool = False) -> None:
        """Begin a job, in which each load and each call may take `seconds`."""
        self.jobs_begun += 1
        self._log.seek(0)
        self._log.truncate()
        limit = min(math.ceil(seconds), _LONGEST_WAIT)
        settings = [(name, *item) for name in options.keys() & self.delegates for item in options[name].items()]
        request: list[bytes | memoryview] = [
            wire.encode_numbers(Opcode.BEGIN, limit, threads or 0, poisoned, len(settings))
        ]
        for name, key, value in settings:
            request += [*wire.encode_bytes(name.encode()), *wire.encode_bytes(key.encode()), wire.encode_numbers(value)]
        self._ask(request, lambda _: None)

    def load(self, pte: Pte, ptd: bytes = b"", *, traced: bool = False) -> int:
        """Load one more program, and return the nanoseconds that this took."""
        request = [
            wire.encode_numbers(Opcode.LOAD, traced),
            *wire.encode_bytes(memoryview(pte)),
            *wire.encode_bytes(ptd),
        ]
        return self._ask(request, wire.Reader.number)

    def call(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """Call the program that was loaded last."""
        return self._ask([wire.encode_numbers(Opcode.CALL), *wire.encode_call(method, inputs)], wire.Reader.values)

    def time_rounds(self, rounds: Rounds) -> list[list[int]]:
        """Repeat the last call of each program, and return its nanoseconds in each round."""
        how = (
            rounds.min_rounds,
            rounds.max_rounds,
            round(rounds.seconds * 1e9),
            rounds.other_bytes,
            rounds.in_cpu_time,
        )
        return self._ask([wire.encode_numbers(Opcode.TIME_ROUNDS, *how)], wire.Reader.table)

    def read_trace(self) -> bytes:
        """Return the ETDump of the program that was loaded last, which must be `traced`."""
        return self._ask([wire.encode_numbers(Opcode.TRACE)], wire.Reader.bytes)

    def end(self) -> int | None:
        """Unload the programs, and return the most bytes of memory that the job took, if the system tells."""
        peak = self._ask([wire.encode_numbers(Opcode.END)], wire.Reader.number)
        return peak if peak >= 0 else None

    def close(self) -> None:
        self._process.kill()
        # Leaving this block closes the pipes, waits for the process and deletes the log.
        with suppress(OSError), self._log, self._process:
            pass

    def _read_greeting(self, reader: wire.Reader) -> None:
        assert self._process.stdout
        while (line := self._process.stdout.readline()) != wire.GREETING:
            if not line:
                raise EOFError
            self._preamble.append(line.decode(errors="replace").strip())
        self.cpu_info = reader.text()
        self.delegates = frozenset(reader.text().split())
        self.kernels = frozenset(reader.text().split())
        self.adds_in_float16 = bool(reader.number())

    def _ask(self, request: Iterable[bytes | memoryview], read: Callable[[wire.Reader], _Answer]) -> _Answer:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):  # Reading tells why.
            self._process.stdin.writelines(request)
            self._process.stdin.flush()
        try:
            return read(wire.Reader(self._process.stdout))
        except EOFError:
            raise Ended(self._process.wait(), read_end_of_log(self._log), self._preamble) from None
