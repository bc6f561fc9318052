"""The device that lowerkit itself runs on. It alone can simulate a delegate."""

import platform
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch

from lowerkit.devices.device import HOST, Cpu, Device, Measurement, RunFailed, Timing
from lowerkit.devices.host import sandbox
from lowerkit.devices.rounds import FOR_A_PROFILE, Rounds, time_rounds
from lowerkit.errors import LowerkitError, summary
from lowerkit.files import temporary
from lowerkit.logs import quiet
from lowerkit.runtime import bridge, reading, runner
from lowerkit.runtime.loaded import Loadable, LoadedProgram
from lowerkit.upstream import runtime
from lowerkit.upstream.file_outline import Pte


class Host(Device):
    """It verifies and benchmarks in the worker process, and profiles in this one."""

    name = HOST

    @cached_property
    def cpu(self) -> Cpu:
        capabilities = torch.cpu.get_capabilities()
        name = str(capabilities.get("cpu_name") or platform.machine())
        return Cpu(name, repr(sorted(capabilities.items())), adds_in_float16=bool(capabilities.get("fp16_arith")))

    def prepare(self) -> None:
        sandbox.start()  # The worker gets ready while this process lowers.

    def run(self, program: Loadable, calls: Sequence[tuple[str, list[Any]]], seconds: float) -> list[list[Any]]:
        return sandbox.run(program, calls, seconds)

    def benchmark(self, ptes: Sequence[Pte], inputs: Sequence[Any], threads: int, rounds: Rounds) -> list[Timing]:
        timings = sandbox.benchmark(ptes, inputs, threads, rounds)
        return [Timing(results, list(map(self.unit.from_clock, nanoseconds))) for results, nanoseconds in timings]

    def measure(self, program: Loadable, method: str, inputs: Sequence[Any], threads: int | None) -> Measurement:
        load = partial(
            LoadedProgram, program.pte, program.simulators, program.weights, program.options, program.emulated
        )

        def time_calls(methods: LoadedProgram) -> list[int]:
            methods.call(method, inputs)  # The first call allocates memory, so it does not count.
            [nanoseconds] = time_rounds([partial(methods.call, method, inputs)], FOR_A_PROFILE)
            return nanoseconds

        try:
            with runner.thread_pool(threads):
                start = time.perf_counter_ns()
                methods = load()
                loading = time.perf_counter_ns() - start
                calls = time_calls(methods)
                del methods  # Tracing slows the calls down, so it has a load of its own.
                traced = load(traced=True)
                time_calls(traced)
        except RuntimeError as error:
            raise RunFailed(summary(error), 0) from error
        with quiet(), temporary.create_file() as path:
            traced.write_trace(path)
            trace = path.read_bytes()
        return Measurement(self.unit.from_clock(loading), list(map(self.unit.from_clock, calls)), None, trace)

    def why_skip(self, program: Loadable, backends_without_runner: Sequence[str]) -> str | None:
        if backends_without_runner:
            return f"this host cannot run the delegate of {backends_without_runner[0]}"
        if program.simulators:
            try:
                bridge.library()
            except LowerkitError as error:
                return str(error)
        return None

    def find_runtime_version(self, program: Loadable) -> str:  # noqa: ARG002
        return runtime.VERSION

    def list_caveats(self, program: Loadable) -> list[str]:
        version = self.find_runtime_version(program)
        caveats = []
        for delegate_id in reading.read(program.pte, "the program").delegates:
            if delegate_id not in program.options and delegate_id not in program.simulators:
                caveats.append(
                    f"No installed plugin tells with which options apps load {delegate_id}, so it was verified with "
                    "those of this host's wheel. If lowerkit has a plugin for it, install that."
                )
            elif not runtime.can_set_options(version):
                caveats += (
                    f"It was verified without the option {key} of {delegate_id}, which Android and Apple builds set. "
                    f"The wheel of ExecuTorch {version} cannot set it on this host."
                    for key in program.options.get(delegate_id, ())
                )
        return caveats
