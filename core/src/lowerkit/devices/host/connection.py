"""The parent's end of one worker process: starting it, talking to it, and telling how it ended."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from lowerkit.devices.device import RunFailed
from lowerkit.devices.host import watchdog, worker
from lowerkit.devices.host.surroundings import ROOT, Surroundings, list_imports
from lowerkit.devices.retry import AttemptFailed, Cause
from lowerkit.errors import LowerkitError

_START_SECONDS = 600
_LOG_LINES_SHOWN = 4
# The runtime starts each line of its log with the place in its source, as in "[method.cpp:12] ".
_LOG_PREFIX = re.compile(r"^.*?:[0-9]+] ")
_COUNTS_CORES = re.compile(r"cpuinfo|threadpool\.cpp")
# No fault in a program raises these signals. They come from a person, a job scheduler or the out-of-memory killer.
_SENT_FROM_OUTSIDE = ("SIGHUP", "SIGINT", "SIGKILL", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Connection:
    """This holds a worker process and its watchdog, the pipes to them, and the file that takes the worker's log."""

    def __init__(self, packages: Sequence[Path]) -> None:
        """The worker imports what these folders hold, in place of the installed packages."""
        self.packages = packages
        self.jobs_begun = 0
        self._imports = list_imports()
        try:
            self._start_processes()
        except OSError as error:
            raise LowerkitError(f"verification cannot start {sys.executable}: {error}") from error

    def _start_processes(self) -> None:
        surroundings = Surroundings.capture()
        search_path = os.pathsep.join([*map(str, self.packages), *surroundings.search_path])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (It lives as long as the process.)
        # The worker is a new interpreter and not a fork, which is unsafe once torch has started its threads.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {worker.__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=ROOT,
            env={**surroundings.variables, **worker.POISONING_ENVIRONMENT, "PYTHONPATH": search_path},
            start_new_session=True,
        )
        # In a session of its own, the watchdog survives a signal to this process's whole group.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", "-S", watchdog.__file__, str(self.process.pid)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=ROOT,
            start_new_session=True,
        )

    def is_usable(self) -> bool:
        """Return whether both processes are alive, and no module that the worker may hold has been imported anew."""
        if self.process.poll() is not None or self._watchdog.poll() is not None:
            return False
        imports = list_imports()
        is_current = all(self._imports.get(name, spec) is spec for name, spec in imports.items())
        self._imports |= imports
        return is_current

    def delete_if_killed(self, path: Path) -> None:
        """Have the watchdog delete this file if this process dies. It takes the place of any earlier file."""
        assert self._watchdog.stdin
        with suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{json.dumps(str(path))}\n".encode())

    def begin(self, job: worker.Job) -> None:
        """Wait until the worker is ready, and hand it the job. This returns once the worker has unpacked that."""
        assert self.process.stdin
        self.jobs_begun += 1
        if self.jobs_begun == 1:
            self.receive(_START_SECONDS)
        self._log.seek(0)
        self._log.truncate()
        with suppress(BrokenPipeError):  # The next `receive` tells why.
            pickle.dump((Surroundings.capture(), job), self.process.stdin)
            self.process.stdin.flush()
        self.receive(_START_SECONDS)

    def receive(self, seconds: float, call: int | None = None) -> list[Any]:
        """Return the answer to the next step, whose `RunFailed.call` is `call`. Kill the worker after `seconds`."""
        timed_out = threading.Event()

        def give_up() -> None:
            timed_out.set()
            self._kill_worker()

        alarm = threading.Timer(seconds, give_up)
        alarm.start()
        try:
            answer = self._read_answer()
        except (EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            if timed_out.is_set():
                raise self._explain(f"it ran for over {seconds:.0f} s", Cause.HANG, call) from None
            raise self._explain(f"the process died ({_describe_exit(status)})", _classify_exit(status), call) from None
        finally:
            alarm.cancel()
        if isinstance(answer, worker.ErrorMessage):
            raise self._explain(answer.message, Cause.ERROR, call)
        return answer

    def close(self) -> None:
        self._kill_worker()
        self._watchdog.kill()
        # Leaving this block closes the pipes, waits for the processes and deletes the log.
        with suppress(BrokenPipeError), self._log, self.process, self._watchdog:
            pass

    def disown(self) -> None:
        """Close a fork's copy of the pipe to the watchdog, which would hide the death of the real parent from it."""
        assert self._watchdog.stdin
        self._watchdog.stdin.close()

    def _kill_worker(self) -> None:
        if self.process.returncode is None:  # Once it has been waited for, its id may be another process's.
            watchdog.kill_group(self.process.pid)

    def _read_answer(self) -> list[Any] | worker.ErrorMessage:
        """Read up to the next answer, and print on the way what the simulators printed."""
        assert self.process.stdout
        while True:
            message: worker.Message = pickle.load(self.process.stdout)
            if not isinstance(message, worker.Printed):
                return message
            print(message.text, end="", file=getattr(sys, message.stream))

    def _explain(self, message: str, cause: Cause, call: int | None) -> AttemptFailed:
        return AttemptFailed(cause, RunFailed("; ".join([message, *read_end_of_log(self._log)]), call))


def read_end_of_log(log: IO[bytes]) -> list[str]:
    """Return the last lines of a runtime's log, without those that count the cores or list the types of arguments."""
    log.seek(0)
    lines = [line for line in log.read().decode(errors="replace").splitlines() if not _COUNTS_CORES.search(line)]
    return [_LOG_PREFIX.sub("", line) for line in lines[-_LOG_LINES_SHOWN:] if "with type id" not in line]


def _classify_exit(status: int) -> Cause:
    from_outside = [number for number in signal.Signals if number.name in _SENT_FROM_OUTSIDE]
    return Cause.KILLED if -status in from_outside else Cause.CRASH


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    return signal.strsignal(-status) or f"signal {-status}"
