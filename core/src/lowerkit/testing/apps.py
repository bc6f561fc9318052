"""Runs a program in the ways that apps load it, which differ from how the Python wheel does."""

import atexit
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from lowerkit.devices.device import Device, RunFailed
from lowerkit.devices.registry import open_device
from lowerkit.program import Program
from lowerkit.runtime import reading
from lowerkit.runtime.loaded import Loadable
from lowerkit.runtime.plugins import choose_options
from lowerkit.runtime.signature import structure

_SECONDS_PER_CALL = 600


def accepts(program: Program, call: Sequence[Any]) -> bool:
    """Return whether the signature that the program stores for `forward` allows this call."""
    signature = reading.read(program.buffer, "the program").signatures["forward"]
    return signature.takes(signature.flatten(call, {}))


def run_as_apps(
    program: Program, calls: Sequence[Sequence[Any]], device: str | None = None
) -> Iterator[tuple[str, list[Any]]]:
    """Yield each way of loading, with the results of making these calls to `forward`, in order, after it.

    The program is loaded from a file on the device, in a process whose freed memory is poisoned. Its delegates have
    the run-time options of the builds for Android and Apple, and then those of other builds, if these differ.
    """
    contents = reading.read(program.buffer, "the program")
    signature = contents.signatures["forward"]
    flat = [("forward", signature.for_runtime(signature.checked(signature.flatten(call, {})))) for call in calls]
    builds = {"a phone's build": choose_options()}
    if any(map(choose_options().get, contents.delegates)):
        builds["other builds"] = choose_options(lambda _: False)
    target = _keep_open(device)
    for build, options in builds.items():
        way = f"loaded from a file on {target.name}, with the options of {build}"
        loadable = Loadable(program.buffer, simulators=program._simulators, options=options)
        try:
            answers = target.run(loadable, flat, _SECONDS_PER_CALL)
        except RunFailed as failure:
            raise AssertionError(f"{way}: {failure}") from failure
        yield way, [structure.build(signature.outputs, iter(answer[len(signature.written) :])) for answer in answers]


@cache
def _keep_open(name: str | None) -> Device:
    """Return a device that serves every test of the process, since an emulator takes time to start."""
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    return cleanup.enter_context(open_device(name))
