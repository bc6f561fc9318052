"""Times programs that take turns, so that a busy host slows them alike. `devices/runner.cpp` does the same in C++."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rounds:
    """How to time programs. There are `min_rounds` at least, and more up to `max_rounds` while `seconds` last."""

    min_rounds: int
    max_rounds: int
    seconds: float
    # This number of bytes is read before each call, as the other layers' weights pass through the caches in a model.
    other_bytes: int = 0
    # The thread's CPU time leaves out what other processes take, but also what the other threads do.
    in_cpu_time: bool = False


# A trace grows with each call, and takes longer to read than to record.
FOR_A_PROFILE = Rounds(min_rounds=3, max_rounds=11, seconds=2)


def time_rounds(calls: Sequence[Callable[[], object]], rounds: Rounds) -> list[list[int]]:
    """Return the nanoseconds that each call took in each round."""
    import torch  # The worker imports this module before it is ready for torch.

    other_weights = torch.ones(rounds.other_bytes // torch.float32.itemsize)
    clock = time.thread_time_ns if rounds.in_cpu_time else time.perf_counter_ns
    samples: list[list[int]] = [[] for _ in calls]
    deadline = time.monotonic() + rounds.seconds
    for finished_rounds in range(rounds.max_rounds):
        if finished_rounds >= rounds.min_rounds and time.monotonic() >= deadline:
            break
        for place in range(len(calls)):
            index = (place + finished_rounds) % len(calls)  # No program is always the first.
            other_weights.sum()
            start = clock()
            calls[index]()
            samples[index].append(clock() - start)
    return samples
