"""Loads a finished program on a device, runs it, and compares its results with PyTorch's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.devices.device import Device, RunFailed
from lowerkit.emit.build import Build, RunsOn
from lowerkit.errors import LowerkitError, summary
from lowerkit.float16.fallback import find_ops_to_widen
from lowerkit.ir import MethodGraph
from lowerkit.ir.checks import is_check
from lowerkit.ir.evaluate import run
from lowerkit.logs import progress
from lowerkit.runtime import reading
from lowerkit.verify.accuracy import allow_for_float16_sums, measure_accuracy
from lowerkit.verify.calls import Kind, Probe
from lowerkit.verify.choices import Inspector
from lowerkit.verify.compare import Comparison
from lowerkit.verify.control_flow import selects_nothing
from lowerkit.verify.empty_branches import come_from_other_code
from lowerkit.verify.emulation import list_calls_to_spare
from lowerkit.verify.oracle import Mismatch, Oracle
from lowerkit.verify.perturbation import Precision
from lowerkit.verify.probes import ask_the_model, ask_the_quantized_graphs, replay
from lowerkit.verify.reference import Reference
from lowerkit.verify.verification import Verification, list_doubts, sum_up_outputs


class VerificationFailed(Exception):
    """The program crashed or gave a wrong result.

    Attributes:
        call: The call on which it did, if the program got as far as a call.
    """

    def __init__(self, reason: str, build: Build, call: Probe | None) -> None:
        super().__init__(reason)
        self.build, self.call = build, call


class _Refusal(Mismatch):
    """A check in the program has failed on a call that the model takes."""


class Verifier:
    """Holds the calls to make, and PyTorch's answers to them, for every build of one lowering."""

    def __init__(
        self,
        methods: Sequence[Reference],
        state: Mapping[str, torch.Tensor],
        device: Device,
        more_calls: Mapping[str, Sequence[Any]] = {},
        tolerance: float | None = None,
        *,
        derives_inputs: bool = True,
    ) -> None:
        """`state` is the user's own tensors that the methods write to, and `tolerance` the user's fixed bound."""
        self.device, self._methods = device, methods
        self._answers = ask_the_model(methods, more_calls, state, derives_inputs=derives_inputs)
        self._warnings: list[str] = []
        # The export of each of these calls has been compared with the model.
        self._cleared: set[Probe] = set()
        self._oracle = Oracle(self._answers.probes, tolerance)
        if any(method.quantization for method in methods):
            # From here on the graphs stand for the model, so they must be held against it first.
            self._check_exports(self.probes)
            probes = ask_the_quantized_graphs(self.probes)
            self._oracle = Oracle(probes, tolerance)
            self._cleared.update(probes)

    @property
    def probes(self) -> list[Probe]:
        return self._oracle.probes

    def calls_until(self, probe: Probe | None) -> list[Probe]:
        """Return the calls that it takes to see a failure on this one, or all of them for a failure on none."""
        return self._oracle.calls_until(probe) if probe else list(self.probes)

    def verify(self, build: Build, only: Probe | None = None) -> Verification:
        """Run the program, and raise VerificationFailed unless it agrees with PyTorch or the device skips it.

        Args:
            only: The one call to make, after those that lead up to it.
        """
        without_runner = [name for name, runs_on in build.runners.items() if runs_on is RunsOn.NOTHING]
        if reason := self.device.why_skip(build.loadable, without_runner):
            return Verification(skipped=reason)
        progress.debug("Verifying")
        # With state, the answer to each call follows from those before it.
        if not only and not self._oracle.has_state and (spared := list_calls_to_spare(build, self.probes)):
            labels = "; ".join(dict.fromkeys(probe.label for probe in spared))
            self._answers.notes.append(f"Not verified on these calls, since the emulator is slow: {labels}.")
            self.probes[:] = [probe for probe in self.probes if probe not in spared]
        while True:
            try:
                answers = self._run(build, self.calls_until(only))
                inspector = Inspector(build, self._methods, partial(self._try_to_run, list(answers)))
                comparisons = {probe: self._compare(build, probe, got, inspector) for probe, got in answers.items()}
                break
            except Mismatch as mismatch:
                if isinstance(mismatch, _Refusal) and not only and self._fails_a_check_once_quantized(mismatch.call):
                    reason = f"quantization makes a check of the model fail: {mismatch}"
                    if not mismatch.call.kind.is_derived:
                        raise LowerkitError(f"{reason}. Loosen that check, or skip the layers before it") from None
                    self.give_up_on(mismatch.call, reason)
                    continue
                # The program is not to blame for what the exported graph does too.
                if only or not self._check_exports(self.calls_until(mismatch.call)):
                    raise VerificationFailed(str(mismatch), build, mismatch.call) from None
        outputs = list(sum_up_outputs(comparisons))
        accuracy = {} if only else measure_accuracy(answers, self._oracle.random_results)
        caveats = list(_list_caveats(build, self.device))
        if accuracy and not self.device.cpu.adds_in_float16:
            caveats += allow_for_float16_sums(accuracy, dict.fromkeys(probe.method for probe in answers))
        return Verification(
            probes=list(answers),
            outputs=outputs,
            accuracy=accuracy,
            notes=list(dict.fromkeys([*self._answers.notes, *list_doubts(comparisons, outputs), *caveats])),
            device=self.device.name,
            runtime=self.device.find_runtime_version(build.loadable),
            warnings=self._warnings,
            drifting_attributes=list(dict.fromkeys(self._answers.drifting_attributes)),
        )

    def compare_graphs(self, graphs: Sequence[MethodGraph], call: Probe | None) -> str | None:
        """Run these graphs of the methods in PyTorch, and return how they differ on the call, if they do."""
        probes = self.calls_until(call)
        try:
            for probe, results in zip(probes, replay(probes, graphs=graphs), strict=True):
                self._oracle.judge(probe, results)
        except Mismatch as mismatch:
            return str(mismatch)
        except (RuntimeError, IndexError) as error:
            return summary(error)
        return None

    def find_ops_to_widen(
        self, build: Build, call: Probe, passes_with: Callable[[Sequence[Node]], bool]
    ) -> dict[Node, str]:
        """Return the ops that must be in float32 for a call to pass, with the reasons. See `float16.fallback`."""
        graphs = [placement.method for placement in build.placements]
        run_calls = partial(replay, self.calls_until(call), None, graphs=graphs)
        return find_ops_to_widen(_list_ops_in_float16(build), graphs, run_calls, passes_with)

    def give_up_on(self, probe: Probe, reason: str) -> None:
        """Stop making a derived call on which no program is right, and tell the user."""
        self._warnings.append(f"the program differs from the model on inputs that lowerkit derived: {reason}")
        self._drop(probe)

    def _drop(self, probe: Probe) -> None:
        start = self.probes.index(probe)
        # With state, the answers to all later calls follow from this one.
        for later in self.probes[start + 1 :] if self._oracle.has_state else ():
            self._answers.notes.append(f"Not verified on {later.label}, which would have followed {probe.label}.")
        del self.probes[start : None if self._oracle.has_state else start + 1]

    def _run(self, build: Build, probes: Sequence[Probe]) -> dict[Probe, list[Any]]:
        calls = [(probe.method.name, probe.method.signature.for_runtime(probe.inputs)) for probe in probes]
        # The portable kernels can be hundreds of times slower than PyTorch.
        seconds = 60 + 1000 * max(probe.seconds for probe in self.probes)
        try:
            return dict(zip(probes, self.device.run(build.loadable, calls, seconds), strict=True))
        except RunFailed as failure:
            if failure.call is None:
                raise VerificationFailed(f"the program does not load: {failure}", build, None) from None
            probe = probes[failure.call]
            contents = reading.read(build.host_pte, "the program")
            if (reason := contents.find_failed_check(probe.method.name, str(failure))) is not None:
                raise _Refusal(f"on {probe.label}, the program refuses the call: {reason}", probe) from None
            raise Mismatch(f"the program fails on {probe.label}: {failure}", probe) from None

    def _fails_a_check_once_quantized(self, probe: Probe) -> bool:
        """Return whether the quantized model in PyTorch fails one of its checks too, so that no backend is to blame."""
        conditions = []

        def observe(node: Node, result: Any) -> None:
            if any(map(is_check, node.users)):
                conditions.append(bool(result.all()))

        if probe.method.quantization:
            replay(self.calls_until(probe), observe=observe)
        return not all(conditions)

    def _try_to_run(self, probes: Sequence[Probe], build: Build) -> dict[Probe, list[Any]]:
        with suppress(Mismatch, VerificationFailed):
            return self._run(build, probes)
        return {}

    def _compare(self, build: Build, probe: Probe, results: Sequence[Any], inspector: Inspector) -> list[Comparison]:
        can_widen = bool(_list_ops_in_float16(build))
        longest_sum = build.longest_float16_sum if self.device.cpu.adds_in_float16 else 1
        precision = Precision(build.precision(probe.method.name), longest_sum)
        return self._oracle.judge(probe, results, precision, can_widen=can_widen, inspector=inspector)

    def _check_exports(self, probes: Sequence[Probe]) -> bool:
        """Compare the exported graphs with the model on these calls, and return whether any call had to be changed."""
        if self._cleared.issuperset(probes):
            return False
        has_changed = False
        state: dict[str, torch.Tensor] = {}
        for probe in list(probes):
            if probe not in self.probes:
                continue
            self._cleared.add(probe)
            try:
                results = run(probe.method.exported, probe.inputs, state)
                self._oracle.judge(probe, results)
            except Mismatch as mismatch:
                self._accept_export(probe, results, str(mismatch))
                has_changed = True
            except (RuntimeError, IndexError) as error:
                if not probe.kind.is_derived:
                    raise self._explain_export(probe, f"on {probe.label} it fails: {summary(error)}") from error
                self._answers.notes.append(
                    f"Not verified on {probe.label}, which the export rules out: {summary(error)}"
                )
                self._drop(probe)
                has_changed = True
        return has_changed

    def _accept_export(self, probe: Probe, results: Sequence[Any], difference: str) -> None:
        """Let the graph's answer stand for the model's on a derived call, unless the export has lost something."""
        if probe.method.shortcuts and selects_nothing(probe.method.exported, probe.inputs):
            if not come_from_other_code(results, probe.expected):
                probe.expected = results
                return
            raise LowerkitError(
                f"the model takes another way for an empty tensor at {' or '.join(probe.method.shortcuts)}, which a "
                f"program cannot follow: {difference}. Remove that branch, or write it with torch.cond."
            )
        if not probe.kind.is_derived or (probe.kind is Kind.TYPICAL and self._answers.changed_attributes):
            raise self._explain_export(probe, difference)
        message = f"the graph that torch.export recorded differs from the model: {difference}"
        if probe.kind is Kind.TYPICAL:
            self._warnings.append(f"{message}. Its Python code may depend on the values in a tensor")
        else:
            self._answers.notes.append(f"{message.capitalize()}. There the program was compared with that graph.")
        probe.expected = results

    def _explain_export(self, probe: Probe, difference: str) -> LowerkitError:
        advice = probe.explanation or (
            "Export does not see state in Python attributes (use a buffer), nor what a model does only at size 0 "
            "or 1 (give that Dim min=1 or min=2)."
        )
        if self._answers.changed_attributes and not probe.explanation:
            advice += f" The calls changed these attributes: {', '.join(self._answers.changed_attributes[:5])}."
        return LowerkitError(f"the graph that torch.export recorded differs from the model: {difference}. {advice}")


def _list_ops_in_float16(build: Build) -> list[Node]:
    nodes = (node for step, compiled in build.compiled.items() if compiled.computes_in for node in step.nodes)
    return [node for node in nodes if node not in build.compilation.in_float32 and not ir.is_getitem(node)]


def _list_caveats(build: Build, device: Device) -> Iterator[str]:
    """Yield the ways in which what ran differs from what a device will run."""
    yield from device.list_caveats(build.loadable)
    if device.remark:
        yield device.remark
    if build.has_stand_ins:
        how = "simulated" if build.simulators else "compiled in another way, and that was run"
        yield f"The machine code in this file has not been run. What it was compiled from was {how}."
