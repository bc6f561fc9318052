"""Runs programs in the `worker` process, and reports a crash or a hang there as an exception here."""

import atexit
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import cloudpickle

from lowerkit.devices.device import HOST
from lowerkit.devices.host import worker
from lowerkit.devices.host.connection import Connection
from lowerkit.devices.retry import AttemptFailed, repeat_while_in_doubt
from lowerkit.devices.rounds import Rounds
from lowerkit.errors import LowerkitError, summary
from lowerkit.files import temporary
from lowerkit.files.scratch import MappedFile
from lowerkit.logs import show_progress
from lowerkit.runtime.loaded import Loadable
from lowerkit.upstream.file_outline import Pte

_BENCHMARK_SECONDS = 600


def run(
    program: Loadable, calls: Sequence[tuple[str, list[Any]]], seconds: float, packages: Sequence[Path] = ()
) -> list[list[Any]]:
    """Load the program as an app on a phone does, and return the results of the calls, each made within `seconds`.

    An app loads from a file, so what the runtime frees is gone. Bytes in memory would stay readable, and hide that.
    `packages` are folders with another ExecuTorch for the worker, from `provide_wheel`.
    """
    try:
        # cloudpickle sends a simulator by value if it is in no module, as when a notebook defines it.
        pickled = cloudpickle.dumps(dict(program.simulators))
    except Exception as error:
        raise LowerkitError(f"verification cannot send a simulator to its process: {summary(error)}") from error

    def attempt(connection: Connection) -> list[list[Any]]:
        with _write_program(program.pte, connection) as path:
            job = partial(
                worker.run,
                pte=path,
                simulators=pickled,
                calls=list(calls),
                options=program.options,
                emulated=program.emulated,
            )
            numbers = show_progress(range(len(calls)), "Emulating", "call") if program.emulated else range(len(calls))
            _loaded, *results, _unloaded = _do_job(connection, job, chain([None], numbers, [None]), seconds)
        return results

    return repeat_while_in_doubt(HOST, partial(start, packages), stop, attempt)


def benchmark(
    ptes: Sequence[Pte], inputs: Sequence[Any], threads: int, rounds: Rounds
) -> list[tuple[list[Any], list[int]]]:
    """Return the results of each program, and its nanoseconds in each round."""
    files = [pte.path if isinstance(pte, MappedFile) else pte for pte in ptes]
    job = partial(worker.benchmark, ptes=files, inputs=list(inputs), threads=threads, rounds=rounds)
    attempt = partial(_do_job, job=job, steps=[None], seconds=_BENCHMARK_SECONDS)
    [timings] = repeat_while_in_doubt(HOST, start, stop, attempt)
    return timings


@contextmanager
def _write_program(pte: Pte, connection: Connection) -> Iterator[Path]:
    """Yield a file that holds the program. A large program is in one already."""
    if isinstance(pte, MappedFile):
        yield pte.path
        return
    with ExitStack() as cleanup:
        try:
            path = cleanup.enter_context(temporary.create_file())
            connection.delete_if_killed(path)
            path.write_bytes(pte)
        except OSError as error:
            raise LowerkitError(
                f"verification cannot write the program to {tempfile.gettempdir()}: {error.strerror}. Make room "
                "there, or name another folder in the TMPDIR environment variable"
            ) from error
        yield path


def _do_job(connection: Connection, job: worker.Job, steps: Iterable[int | None], seconds: float) -> list[list[Any]]:
    """Return the worker's answer to each step of the job. A step is given as its `RunFailed.call`."""
    try:
        connection.begin(job)
    except AttemptFailed as failure:
        error = LowerkitError(f"verification cannot prepare its process: {failure.final}")
        raise AttemptFailed(failure.cause, error) from None
    return [connection.receive(seconds, call) for call in steps]


_connection: Connection | None = None


def start(packages: Sequence[Path] = ()) -> Connection:
    """Start the worker unless a usable one is running with these packages.

    It takes seconds to import torch, so it is started before it is needed, and it serves later lowerings too.
    """
    global _connection  # noqa: PLW0603
    if _connection is None or _connection.packages != packages or not _connection.is_usable():
        stop()
        _connection = Connection(packages)
    return _connection


@atexit.register
def stop() -> None:
    """End the worker, if this process started one."""
    global _connection
    connection, _connection = _connection, None
    if connection is not None:
        connection.close()


# A fork keeps these, since closing them could send the parent's worker the rest of a half-written job.
_inherited: list[Connection] = []


def _leave_worker_to_parent() -> None:
    """Have a fork of this process start a worker of its own when it needs one."""
    global _connection  # noqa: PLW0603
    if _connection is not None:
        _connection.disown()
        _inherited.append(_connection)
        _connection = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_worker_to_parent)
