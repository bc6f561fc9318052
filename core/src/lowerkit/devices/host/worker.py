"""The process in which programs are verified and timed, so that a crash in the runtime ends only this process.

It reads pickled jobs from its parent on standard input, each with the parent's `Surroundings`. It answers each step of
a job with a pickle on standard output: a list of results, or an `ErrorMessage`. Before an answer it may send any
number of `Printed`. The first step of every job is to get ready, so a failure in it is no fault of the programs.
"""

import ctypes
import gc
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, TypeAlias

from lowerkit.devices.host.surroundings import Surroundings
from lowerkit.devices.rounds import Rounds, time_rounds
from lowerkit.errors import LowerkitError, summary
from lowerkit.logs import quiet
from lowerkit.runtime.held_log import DivertedStream

# Whatever imports torch is imported in the functions, once `main` has switched the garbage collector off.
if TYPE_CHECKING:
    from lowerkit.runtime.plugins import DelegateOptions
    from lowerkit.runtime.simulation import Blob, Simulation, Simulator

# This is the number of the option of glibc's `mallopt` that poisons memory.
_M_PERTURB = -6
# Freed memory is filled with this byte, and new memory with its complement. Four of them are the float 8.5e37.
_POISON = 0x7E
# glibc does not poison the small blocks that it keeps in a thread's cache. The other variable is for macOS.
POISONING_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0", "MallocScribble": "1"}


@dataclass(frozen=True)
class ErrorMessage:
    """The step failed with this message, and the job is over."""

    message: str


@dataclass(frozen=True)
class Printed:
    """A simulator wrote this text, and the parent is to write it to its own stream of that name."""

    stream: Literal["stdout", "stderr"]
    text: str


Message: TypeAlias = list[Any] | ErrorMessage | Printed
Send: TypeAlias = Callable[[Message], None]
# A job is given the function with which it sends messages to the parent.
Job: TypeAlias = Callable[[Send], None]


def main() -> None:
    """Do the parent's jobs until it closes standard input."""
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get between the pickles.

    def send(message: Message) -> None:
        pickle.dump(message, to_parent)
        to_parent.flush()

    _import_runtime()
    send([])  # This tells the parent that the worker is ready.
    with open(0, "rb") as from_parent:
        while from_parent.peek(1):
            _do_next_job(from_parent, send)
    os._exit(0)  # Tearing torch down takes a second.


def _do_next_job(from_parent: BinaryIO, send: Send) -> None:
    surroundings: Surroundings
    job: Job
    surroundings, job = pickle.load(from_parent)
    try:
        with surroundings.adopt():
            job(send)
    except (RuntimeError, LowerkitError) as error:
        send(ErrorMessage(str(error)))
    except Exception as error:
        send(ErrorMessage(summary(error)))


def _import_runtime() -> None:
    """Import torch and the runtime while the parent is still lowering, and spare their objects every collection."""
    gc.disable()
    import lowerkit.runtime.loaded  # noqa: F401

    gc.freeze()
    gc.enable()


def run(
    send: Send,
    *,
    pte: Path,
    simulators: bytes,
    calls: list[tuple[str, list[Any]]],
    options: "DelegateOptions",
    emulated: Sequence[str],
) -> None:
    """Load a file as an app does, make the calls, and unload it. Each of these steps gets an answer."""
    from lowerkit.runtime import bridge
    from lowerkit.runtime.loaded import LoadedProgram

    forwarding = {
        delegate_id: partial(_load_simulation, send, simulator)
        for delegate_id, simulator in pickle.loads(simulators).items()
    }
    bridge.register(forwarding)
    send([])
    with _poisoned_heap():
        methods = LoadedProgram(pte, forwarding, options=options, emulated=emulated)
        send([])
        for name, inputs in calls:
            send(methods.call(name, inputs))
        del methods
    send([])


@contextmanager
def _poisoned_heap() -> Iterator[None]:
    """Have glibc overwrite memory as it is allocated and freed, so that reading stale memory gives wrong results.

    It is off between jobs, since it would spoil the times of a benchmark. See also `POISONING_ENVIRONMENT`.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_PERTURB, _POISON)
    try:
        yield
    finally:
        libc.mallopt(_M_PERTURB, 0)


def _load_simulation(send: Send, simulator: "Simulator", blob: "Blob") -> "Simulation":
    """Load a blob with a plugin's simulator, such that the parent gets what it prints now and in each run."""
    with _forward_prints(send):
        simulation = simulator(blob)

    def run_simulation(inputs: Any) -> Any:
        with _forward_prints(send):
            return simulation.run(inputs)

    return replace(simulation, run=run_simulation)


@contextmanager
def _forward_prints(send: Send) -> Iterator[None]:
    """Send the parent each print at once, so that no crash loses it. Other output goes to the log of a failure."""
    stdout = DivertedStream(sys.stdout, lambda text: send(Printed("stdout", text)))
    stderr = DivertedStream(sys.stderr, lambda text: send(Printed("stderr", text)))
    with redirect_stdout(stdout), redirect_stderr(stderr), quiet():
        yield


def benchmark(send: Send, *, ptes: list[bytes | Path], inputs: list[Any], threads: int, rounds: Rounds) -> None:
    """Time the programs against each other, and answer with the results of each and its nanoseconds in each round."""
    import torch

    from lowerkit.runtime.loaded import LoadedProgram
    from lowerkit.runtime.plugins import choose_options
    from lowerkit.upstream import runtime

    send([])
    runtime_threads, torch_threads = runtime.threads(), torch.get_num_threads()
    runtime.set_threads(threads)
    torch.set_num_threads(1)
    calls = [partial(LoadedProgram(pte, {}, options=choose_options()).call, "forward", inputs) for pte in ptes]
    results = [call() for call in calls]
    nanoseconds = time_rounds(calls, rounds)
    calls.clear()  # The programs point to the thread pool that is about to be freed.
    runtime.set_threads(runtime_threads)
    torch.set_num_threads(torch_threads)
    send(list(zip(results, nanoseconds, strict=True)))
