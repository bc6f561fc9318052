"""Decides when a job that failed in a device's process is done again in a fresh one.

Ops are demoted for a `RunFailed`, so it must be the program's fault. The process serves many programs, and an earlier
one may have damaged it, or something outside may have killed it.
"""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol, TypeVar

from lowerkit.errors import DeviceError

# A crash is the program's fault once it has happened this number of times.
_MOST_CRASHES = 2
# The device is given up on once its process has been killed this number of times in one job.
_MOST_KILLS = 3


class Cause(Enum):
    ERROR = auto()  # The runtime or a simulator reported an error.
    CRASH = auto()
    HANG = auto()
    KILLED = auto()  # Something outside lowerkit killed the process.


class AttemptFailed(Exception):
    """An attempt at a job failed. `final` is what the caller gets unless another attempt is made."""

    def __init__(self, cause: Cause, final: Exception) -> None:
        super().__init__(cause, final)
        self.cause = cause
        self.final = final


class _ServesJobs(Protocol):
    jobs_begun: int


_Process = TypeVar("_Process", bound=_ServesJobs)
_Result = TypeVar("_Result")


def repeat_while_in_doubt(
    name: str, start: Callable[[], _Process], stop: Callable[[], None], attempt: Callable[[_Process], _Result]
) -> _Result:
    """Make the attempt, and make it again in a fresh process for as long as its failure could be the process's.

    Args:
        name: The device's name.
        start: It returns the process that is running, or else a new one.
        stop: It ends that process.
        attempt: It does the job, or raises `AttemptFailed`.
    """
    failures: Counter[Cause] = Counter()
    while True:
        process = start()
        is_fresh = process.jobs_begun == 0
        try:
            return attempt(process)
        except AttemptFailed as failure:
            stop()  # A failed program may have left the process's memory in any state.
            failures[failure.cause] += 1
            if failures[Cause.KILLED] == _MOST_KILLS:
                raise DeviceError(
                    f"the process that runs the program on {name} was killed from outside {_MOST_KILLS} times, most "
                    f"likely for lack of memory: {failure.final}. Free some memory there, or lower with smaller sizes"
                ) from None
            is_repeated_crash = failures[Cause.CRASH] == _MOST_CRASHES
            if is_repeated_crash or failure.cause is Cause.HANG or (failure.cause is Cause.ERROR and is_fresh):
                raise failure.final from None
        except BaseException:
            stop()  # The process may be in the middle of the job.
            raise
