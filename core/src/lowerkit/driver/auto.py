"""The mode "auto": tries each mode that the backends have, and takes the fastest program that keeps the bound.

In each mode, a search for mixed precision changes the fewest layers with which the bound holds. The program is then
built, and timed against the best one so far on the device. Only those two are kept, since each can be as large as the
model.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lowerkit import ir
from lowerkit.devices.device import CostUnit, Device, RunFailed
from lowerkit.devices.rounds import Rounds
from lowerkit.driver.debugging import Debugger
from lowerkit.driver.method import Prepared
from lowerkit.driver.quantizing import SECONDS_FOR_A_CALL, build_alone, quantize_in_mode, settle
from lowerkit.emit.build import Build, RunsOn
from lowerkit.emit.compile import BackendFailed
from lowerkit.errors import LowerkitError
from lowerkit.ir import op_info
from lowerkit.logs import progress
from lowerkit.quantize.job import Job
from lowerkit.quantize.layers.roles import list_modes
from lowerkit.quantize.metrics.loss import Loss
from lowerkit.report.quantization import describe_trial
from lowerkit.runtime.loaded import Loadable
from lowerkit.settings import FLOAT, FP16, INT4, INT8, INT8_DYNAMIC, STATIC_MODES, W8A16
from lowerkit.wording import in_bytes

# The modes are tried from the most exact.
_MODES = (FLOAT, FP16, W8A16, INT8_DYNAMIC, INT8, INT4)
# A later one must cost less than this share of the best so far.
_MARGIN = 0.97
_ROUNDS = Rounds(min_rounds=7, max_rounds=41, seconds=1.5, in_cpu_time=True)
# Where programs cannot be timed, an op on the portable kernels counts for this multiple of its arithmetic.
_SLOWNESS_OF_PORTABLE = 50
# An accelerator's arithmetic on activations of 8 bits counts for this share of that on 16.
_COST_OF_INT8 = 0.5
# The search knows only the size of the weights. This share of the limit is left for what quantizing adds beside them.
_SPARE_SIZE = 0.01


@dataclass
class _ModeResult:
    """How one mode came out."""

    mode: str
    # This is "chosen", or else says why not.
    outcome: str = ""
    # This is what it reached for the bound, as a score and in words.
    score: float | None = None
    accuracy: str = ""
    # This is the number of layers that were given a higher precision for the sake of the bound.
    promoted: int = 0
    size_bytes: int | None = None
    # This is what a call costs on the device, if the program could be timed there.
    cost: float | None = None
    unit: CostUnit = CostUnit.MS

    def to_json(self) -> dict[str, Any]:
        described = {name: getattr(self, name) for name in ("mode", "outcome", "accuracy")}
        described |= {"raised": self.promoted, "size_bytes": self.size_bytes}
        return described if self.cost is None else described | {self.unit.value: self.cost}


@dataclass(frozen=True)
class _Candidate:
    method: Prepared
    # This program has the method alone, under the name "forward".
    build: Build
    trial: _ModeResult

    @property
    def can_be_timed(self) -> bool:
        return all(runs_on is RunsOn.RUNTIME for runs_on in self.build.runners.values())

    @property
    def has_real_delegates(self) -> bool:
        return all(runs_on in (RunsOn.RUNTIME, RunsOn.EMULATOR) for runs_on in self.build.runners.values())


def choose_fastest(method: Prepared, job: Job, debugger: Debugger, device: Device) -> Prepared:
    """Return the method in the fastest mode that keeps the job's bound, with the record of all that were tried."""
    search = _ModeSearch(method, job, debugger, device)
    offered = {FLOAT, *(mode for backend in job.backends for mode in list_modes(backend))}
    if offered == {FLOAT, INT8} and not job.data.calibration:
        raise LowerkitError(
            "quantize='auto' needs calibration= here, since the backend has only 'int8'. Give at least two batches, "
            "so that one can be kept to judge on"
        )
    for mode in _MODES:
        if mode in offered:
            progress.debug(f"Trying {mode}")
            search.try_mode(mode)
    return settle(search.finish(), job)


def require_size(methods: Sequence[Prepared], build: Build) -> None:
    """Refuse a finished program that is larger than "auto" was allowed, as several methods together may be."""
    limits = [method.request.quantize.max_bytes for method in methods if method.request.quantize]
    if len(build.pte) > (limit := min(filter(None, limits), default=math.inf)):
        raise LowerkitError(
            f"max_bytes={limit:.0f} cannot be met: each method keeps within it, but the whole program has "
            f"{len(build.pte):,} bytes. Give each method a smaller share with its own Method(quantize=...)"
        )


class _ModeSearch:
    def __init__(self, method: Prepared, job: Job, debugger: Debugger, device: Device) -> None:
        assert job.bound
        self._method, self._job, self._bound, self._debugger, self._device = method, job, job.bound, debugger, device
        self._most_bytes = job.settings.max_bytes or math.inf
        self._trials: list[_ModeResult] = []
        self._best: _Candidate | None = None
        # This is the float method if its program failed. As a last resort, verification can find the op at fault.
        self._in_need_of_repair: Prepared | None = None

    def try_mode(self, mode: str) -> None:
        trial = _ModeResult(mode, unit=self._device.unit)
        float_size = self._trials[0].size_bytes if self._trials else None
        self._trials.append(trial)
        if mode in STATIC_MODES and not self._job.data.calibration:
            trial.outcome = "it needs calibration data"
            return
        most_growth = self._most_bytes * (1 - _SPARE_SIZE) - float_size if float_size else math.inf
        method = quantize_in_mode(self._method, self._job, mode, self._debugger, most_growth)
        assert method.quantization
        layers = method.quantization.layers.values()
        trial.promoted = method.quantization.promoted
        if mode != FLOAT and all(layer.precision == FLOAT for layer in layers):
            trial.outcome = "it leaves no layer quantized"
            return
        try:
            candidate = _Candidate(method, build_alone(method), trial)
            trial.size_bytes, trial.score = len(candidate.build.pte), method.quantization.score
            if mode == FLOAT and candidate.has_real_delegates:
                self._measure_float_program(candidate)
            self._judge(candidate)
        except (BackendFailed, RunFailed) as error:
            trial.outcome = f"its program failed: {error}"
            if mode == FLOAT:
                self._in_need_of_repair = method

    def finish(self) -> Prepared:
        if self._best:
            method, trial = self._best.method, self._best.trial
        elif self._in_need_of_repair:
            method, trial = self._in_need_of_repair, self._trials[0]
        else:
            raise LowerkitError(self._explain_failure())
        trial.outcome = "chosen"
        return replace(method, trials=[one.to_json() for one in self._trials])

    def _judge(self, candidate: _Candidate) -> None:
        trial = candidate.trial
        assert trial.score is not None
        trial.accuracy = self._bound.describe(trial.score)
        if len(candidate.build.pte) > self._most_bytes:
            trial.outcome = "it is too large"
        elif not trial.score >= self._bound.least:
            trial.outcome = "it misses the bound"
        elif not self._best:
            self._best = candidate
        else:
            is_timed = self._best.can_be_timed and candidate.can_be_timed
            ratio = self._benchmark(self._best, candidate) if is_timed else _estimate(candidate) / _estimate(self._best)
            self._best, loser = (candidate, self._best) if ratio < _MARGIN else (self._best, candidate)
            loser.trial.outcome = (
                "it is no faster" if is_timed else "by an estimate from its arithmetic, it is no faster"
            )

    def _benchmark(self, best: _Candidate, challenger: _Candidate) -> float:
        """Return the challenger's cost over the best one's, and note the costs of both."""
        inputs = best.method.signature.for_runtime(best.method.example)
        first, second = self._device.benchmark([best.build.pte, challenger.build.pte], inputs, 1, _ROUNDS)
        ratio = statistics.median(b / a if a else 1 for a, b in zip(first.costs, second.costs, strict=True))
        # The device may be busier than in an earlier benchmark, so the new cost follows from the ratio.
        best.trial.cost = best.trial.cost or statistics.median(first.costs)
        challenger.trial.cost = best.trial.cost * ratio
        return ratio

    def _measure_float_program(self, candidate: _Candidate) -> None:
        """In PyTorch the float method loses nothing. Its program does, if only by the order in which it adds."""
        quantization, job = candidate.method.quantization, self._job
        assert quantization
        if self._bound.metric or job.outputs.is_language_model or any(map(ir.is_random, quantization.method.ops())):
            return
        batches = job.data.validation.sample(1)
        [batch], [exact_results] = batches, job.run_all(self._method.graph, batches)
        calls = [("forward", candidate.method.signature.for_runtime(batch))]
        [results] = self._device.run(Loadable(candidate.build.pte), calls, SECONDS_FOR_A_CALL)
        loss = Loss()
        loss.add_call(job.outputs.drop_padding(results, batch), exact_results, job.outputs.logits)
        candidate.trial.score = self._bound.read_score(loss)

    def _explain_failure(self) -> str:
        built = [trial for trial in self._trials if trial.size_bytes is not None and trial.score is not None]
        fitting = [trial for trial in built if (trial.size_bytes or 0) <= self._most_bytes]
        wanted = self._bound.label + (f" in max_bytes={self._most_bytes:.0f}" if self._most_bytes < math.inf else "")
        best = max(fitting, key=lambda trial: trial.score or 0, default=None)
        best = best or min(built, key=lambda trial: trial.size_bytes or 0)
        which = "The best reached" if fitting else "The smallest program"
        return (
            f"quantize='auto' cannot meet {wanted} for method {self._method.name!r}. {which} is {best.mode}, with "
            f"{best.accuracy} in {in_bytes(best.size_bytes or 0)}. "
            f"It tried {'; '.join(describe_trial(trial.to_json()) for trial in self._trials)}"
        )


def _estimate(candidate: _Candidate) -> float:
    """Return a rough cost of a call, for a backend that is only simulated here, from its arithmetic and its bytes."""
    [placement] = candidate.build.placements
    layers = candidate.method.quantization.layers if candidate.method.quantization else {}
    in_int8 = {op_id for op_id, layer in layers.items() if layer.precision in (INT8, INT8_DYNAMIC, INT4)}
    flops = 0.0
    for step in placement.all_steps():
        for node in step.nodes:
            on_backend = _COST_OF_INT8 if ir.identity(node) in in_int8 else 1
            flops += op_info.flops(node) * (on_backend if step.backend else _SLOWNESS_OF_PORTABLE)
    # An accelerator does about this much arithmetic in the time in which it reads a byte.
    return float(flops + 100 * len(candidate.build.pte))
