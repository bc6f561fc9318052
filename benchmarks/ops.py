"""Times single ops beside PyTorch, at a real size and at ten times that.

    python benchmarks/ops.py [-k TEXT]... [--small] [--profile] [--json FILE]

Both run on one thread, in turns, and the least processor time of a call counts. A ratio is our time over PyTorch's.
The growth is the time at the large size over that at the small one, so a kernel that follows its job has about 10.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from op_cases import CASES, Case
from torch import nn

import lowerkit
from lowerkit.testing import assert_agrees

SCALES = (1, 10)
MOST_CALLS = 7
# No further calls are timed after this many seconds.
ENOUGH_SECONDS = 0.5
# An op is marked from this ratio, and if it grows this many times faster than both its size and PyTorch's time.
SLOW, STEEP = 10, 2


class Times(NamedTuple):
    ours: float
    pytorch: float


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def time_in_turns(functions: Sequence[Callable[..., Any]], inputs: Sequence[Any]) -> list[float]:
    """Return the least processor time of each function, in seconds."""
    seconds: list[list[float]] = [[] for _ in functions]
    while len(seconds[0]) < MOST_CALLS and sum(map(sum, seconds)) < ENOUGH_SECONDS:
        for function, found in zip(functions, seconds, strict=True):
            start = time.thread_time()
            function(*inputs)
            found.append(time.thread_time() - start)
    return [min(found) for found in seconds]


def measure(name: str, case: Case, scale: int, *, shows_profile: bool) -> Times:
    torch.manual_seed(0)
    function, *inputs = case(scale)
    model = (function if isinstance(function, nn.Module) else Function(function)).eval()
    program = lowerkit.lower(model, tuple(inputs), verify=False)
    run = lowerkit.load(program.buffer, threads=1)
    with torch.no_grad():
        ours, theirs = run(*inputs), model(*inputs)
        if not name.startswith("random"):
            assert_agrees(ours, theirs, 1e-3)
        times = Times(*time_in_turns([run, model], inputs))
    if shows_profile:
        print(program.profile(*inputs))
    return times


def format_row(name: str, times: Sequence[Times]) -> str:
    row = f"{name:36}" + "".join(f"{one.ours * 1e3:10.2f}{one.ours / one.pytorch:7.1f}" for one in times)
    marks = ["slow"] if any(one.ours > SLOW * one.pytorch for one in times) else []
    if len(times) == len(SCALES):
        small, large = times
        ours, pytorch = large.ours / small.ours, large.pytorch / small.pytorch
        row += f"{ours:8.0f}{pytorch:10.0f}"
        marks += ["steep"] if ours > STEEP * max(pytorch, SCALES[1]) else []
    return f"{row}  {' '.join(marks)}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", action="append", help="time only the ops with this in their names")
    parser.add_argument("--small", action="store_true", help="leave out the large size")
    parser.add_argument("--profile", action="store_true", help="print each program's profile")
    parser.add_argument("--json", type=Path, help="write the seconds to this file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    scales = SCALES[:1] if arguments.small else SCALES
    print(f"{'':36}{'ms':>10}{'ratio':>7}{'ms at 10':>10}{'ratio':>7}{'growth':>8}{'PyTorch':>10}")
    results = {}
    for name, case in CASES.items():
        if arguments.k and not any(text in name for text in arguments.k):
            continue
        try:
            results[name] = [measure(name, case, scale, shows_profile=arguments.profile) for scale in scales]
        except (lowerkit.LowerkitError, AssertionError) as error:
            print(f"{name:36}  failed: {' '.join(str(error).split())[:200]}", flush=True)
        else:
            print(format_row(name, results[name]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    ratios = torch.tensor([one.ours / one.pytorch for times in results.values() for one in times])
    if results:
        slow = sum(any(one.ours > SLOW * one.pytorch for one in times) for times in results.values())
        print(f"{len(results)} ops. The median ratio is {ratios.median():.1f}, and the largest {ratios.max():.0f}.")
        print(f"{slow} take over {SLOW} times PyTorch's time.")


if __name__ == "__main__":
    main()
