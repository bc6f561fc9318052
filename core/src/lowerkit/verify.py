"""Loads the saved bytes in another process, runs them, and compares with PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir, rounding, sandbox, structure
from lowerkit.compile import Build
from lowerkit.ir import MethodGraph
from lowerkit.probes import Probe
from lowerkit.quantize.accuracy import sqnr
from lowerkit.quantize.forms import DEQUANTIZE
from lowerkit.rounding import as_float

# The error allowed without further thought, as a share of an output's largest value.
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2}
DEFAULT_TOLERANCE = 1e-4
# Beyond that, in units of what rounding was seen to do: to the same element, and to a typical one.
_OWN_SLACK, _TYPICAL_SLACK = 2, 4


@dataclass(frozen=True)
class Verdict:
    # Empty if the program passed.
    failure: str = ""
    # The call that failed, if the program got that far.
    probe: Probe | None = None
    max_error: float = 0.0
    # Against the float model, in the worst call: by method, then by result.
    sqnr: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


class Verifier:
    def __init__(self, probes: Sequence[Probe], tolerance: float | None) -> None:
        self.probes, self._tolerance = probes, tolerance
        graphs = {probe.method.name: probe.method.reference for probe in probes}
        self.random = {name: _random_results(graph) for name, graph in graphs.items()}
        self._tolerances = {name: tolerance_of(graph) for name, graph in graphs.items()}

    def check(self, built: Build) -> Verdict:
        calls = [(probe.method.name, probe.method.signature.for_runtime(probe.inputs)) for probe in self.probes]
        try:
            # The portable kernels can be hundreds of times slower than PyTorch.
            seconds = 60 + 1000 * max(probe.seconds for probe in self.probes)
            answers = sandbox.run(built.host_pte, built.simulators, calls, seconds)
        except sandbox.RunFailed as failure:
            if failure.call is None:
                return Verdict(f"the program does not load: {failure}")
            probe = self.probes[failure.call]
            return Verdict(f"the program fails on {probe.label}: {failure}", probe)
        return self.judge(answers, {name: TOLERANCES.get(built.precision(name), 0) for name in self._tolerances})

    def judge(self, answers: Sequence[Sequence[Any]], at_least: Mapping[str, float] = {}) -> Verdict:
        """`at_least` is the tolerance that a backend's own precision calls for, by method."""
        largest = 0.0
        losses: dict[str, dict[str, float]] = {}
        for number, (probe, results) in enumerate(zip(self.probes, answers, strict=True)):
            method = probe.method
            written = [method.signature.inputs[index].name for index in method.signature.written]
            names = [*written, *structure.leaf_names(method.signature.outputs, "output")]
            if not len(results) == len(probe.expected) == len(names):
                return Verdict(f"on {probe.label} it has {len(results)} results, not {len(probe.expected)}", probe)
            for index, (name, got, want) in enumerate(zip(names, results, probe.expected, strict=True)):
                usual = max(self._tolerances[method.name], at_least.get(method.name, 0))
                tolerance = usual if self._tolerance is None else self._tolerance
                if index in self.random[method.name]:
                    fault, error = form_differs(got, want), 0.0
                else:
                    fault, error = compare(got, want, tolerance)
                    if fault and self._tolerance is None and not form_differs(got, want):
                        fault, error = compare(got, want, tolerance, self._slack[number][index])
                if fault:
                    return Verdict(f"on {probe.label}, {name} {fault}", probe)
                largest = max(largest, error)
                if method.quantization and index not in self.random[method.name]:
                    int8 = method.quantization.outputs.get(index)
                    ratio = sqnr(DEQUANTIZE(got, *int8.arguments) if int8 else got, probe.unquantized[index])
                    if ratio is not None:
                        worst = losses.setdefault(method.name, {})
                        worst[name] = min(ratio, worst.get(name, ratio))
        return Verdict(max_error=largest, sqnr=losses)

    @cached_property
    def _slack(self) -> list[list[torch.Tensor | None]]:
        """It costs several runs in PyTorch, so it is worked out only for a program that needs it."""
        return rounding.slack(self.probes)


def tolerance_of(method: MethodGraph) -> float:
    """By the coarsest precision that the method computes in."""
    dtypes = {tensor.dtype for node in method.ops() for tensor in ir.tensors(ir.value(node))}
    return max((TOLERANCES.get(dtype, DEFAULT_TOLERANCE) for dtype in dtypes), default=DEFAULT_TOLERANCE)


def form_differs(got: Any, want: Any) -> str:
    if not isinstance(want, torch.Tensor):
        return "" if type(got) is type(want) else f"is {got!r}, where PyTorch gives {want!r}"
    if isinstance(got, torch.Tensor) and (got.shape, got.dtype) == (want.shape, want.dtype):
        return ""
    found = f"{got.dtype} {list(got.shape)}" if isinstance(got, torch.Tensor) else repr(got)
    return f"is {found}, where PyTorch gives {want.dtype} {list(want.shape)}"


def compare(got: Any, want: Any, tolerance: float, slack: torch.Tensor | None = None) -> tuple[str, float]:
    """What is wrong with `got`, if anything, and its error as a share of the largest value."""
    if fault := form_differs(got, want):
        return fault, 0.0
    if not isinstance(want, torch.Tensor | float):
        return "" if got == want else f"is {got!r}, where PyTorch gives {want!r}", 0.0
    got, want = torch.as_tensor(got), torch.as_tensor(want)
    if not (want.is_floating_point() or want.is_complex()):
        excused = (
            False
            if slack is None
            else (slack > 0)
            if want.dtype != torch.int8
            else (got - want.int()).abs() <= 2 * slack
        )
        wrong = int(((got != want) & ~torch.as_tensor(excused)).sum())
        return f"differs from PyTorch's in {wrong} of {want.numel()} values" if wrong else "", 0.0
    got, want = as_float(got), as_float(want)
    finite = want.isfinite()
    if not torch.equal(got.isnan(), want.isnan()) or bool(((got != want) & (want.isinf() | got.isinf())).any()):
        return "has NaN or infinity in other places than PyTorch's", 0.0
    if not finite.any():
        return "", 0.0
    errors = (got - want).abs().where(finite, 0)
    scale = max(float(want.abs().where(finite, 0).max()), 1e-30)
    allowed: Any = tolerance * scale
    if slack is not None:
        allowed = allowed + _OWN_SLACK * slack + _TYPICAL_SLACK * slack.median()
    error = float(errors.max()) / scale
    return f"is off by {error:.2g} of its largest value" if (errors > allowed).any() else "", error


def _random_results(method: MethodGraph) -> set[int]:
    """The results, as the runtime numbers them, whose values cannot be compared."""
    tainted: set[Node] = set()
    held = {node.name: node for node in ir.placeholders(method.graph)}
    results = ir.outputs(method.graph)
    for _ in range(2):  # The second time, through state.
        for node in method.graph.nodes:
            inner = [op for body in ir.bodies(node) for graph in ir.nested(body) for op in ir.ops(graph)]
            if any(map(ir.is_random, (node, *inner))) or not tainted.isdisjoint(node.all_input_nodes):
                tainted.add(node)
        tainted |= {held[name] for name, new in zip(method.written, results, strict=False) if new in tainted}
    returned = [new for name, new in zip(method.written, results, strict=False) if not ir.state(held[name])]
    return {index for index, x in enumerate([*returned, *method.results]) if isinstance(x, Node) and x in tainted}
