"""Has each backend compile its partitions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import Backend
from lowerkit.backends.hookspecs import Compiled, Decline, Partition
from lowerkit.errors import LowerkitError, summary
from lowerkit.float16.analysis import Float32Ops
from lowerkit.ir import weights
from lowerkit.logs import progress
from lowerkit.placement.partition import Step
from lowerkit.placement.place import Placement
from lowerkit.placement.restrictions import Restrictions


@dataclass(frozen=True)
class Compilation:
    """The placed methods, with a payload for each of their partitions."""

    placements: Sequence[Placement]
    compiled: Mapping[Step, Compiled]
    # The backends were told to compute these ops in no less than float32.
    in_float32: Float32Ops

    @property
    def widened(self) -> dict[Node, str]:
        """The ops that the analysis kept in float32 on a backend that computes in less, each with its reason."""
        narrow = [node for step, compiled in self.compiled.items() if compiled.computes_in for node in step.nodes]
        return {node: self.in_float32.reasons[node] for node in narrow if node in self.in_float32.reasons}


class PartitionsDeclined(Exception):
    """Backends gave back ops that they had claimed, so the methods must be placed again."""

    def __init__(self, declines: Mapping[Step, Decline]) -> None:
        self._declines = declines

    def restrict(self, restrictions: Restrictions) -> None:
        """Keep the declined ops off their backends."""
        for step, decline in self._declines.items():
            at_fault = [node for node in decline.nodes if node in step.nodes] or step.nodes
            for node in at_fault:
                restrictions.keep_off(str(step.backend), ir.identity(node), decline.reason, decline.kind)


class BackendFailed(LowerkitError):
    """A backend raised an exception on ops that it had claimed."""


def compile_partitions(
    placements: Sequence[Placement], restrictions: Restrictions, linked_from: tuple[str, ...] = ()
) -> Compilation:
    """Compile every partition. A backend gets those of all its methods at once, so that they can share weights.

    Raises:
        PartitionsDeclined: If a backend declines a partition, or some of its ops.
        BackendFailed: If a backend raises anything but a LowerkitError.
    """
    progress.debug("Compiling")
    ops = [node for placement in placements for node in placement.method.ops()]
    graphs = [graph for placement in placements for graph in placement.method.graphs()]
    required = [x for x in ops if ir.has_mark(x, ir.Mark.IN_FLOAT32) or restrictions.needs_float32(ir.identity(x))]
    wide = {backend.name for placement in placements for backend in placement.backends if backend.info.has_wide_norms}
    steps = [step for placement in placements for step in placement.partitions() if step.backend in wide]
    in_float32 = Float32Ops(graphs, required, {node for step in steps for node in step.nodes})
    compiled, declines = {}, {}
    partitions = _list_partitions(placements, in_float32, linked_from, usual_forms_only=restrictions.usual_forms_only)
    for backend, by_method in partitions.items():
        for step, answer in _compile_with(backend, by_method).items():
            if isinstance(answer, Decline):
                declines[step] = answer
            elif answer.delegate_id is None:
                compiled[step] = replace(answer, delegate_id=backend.delegate_id)
            else:
                compiled[step] = answer
    if declines:
        raise PartitionsDeclined(declines)
    return Compilation(placements, compiled, in_float32)


def check_placement(compilation: Compilation) -> None:
    """Let each backend refuse the finished program."""
    placements = compilation.placements
    partitions = _list_partitions(placements, compilation.in_float32)
    declines = [by_backend for placement in placements for by_backend in placement.declines.values()]
    for backend in dict.fromkeys(backend for placement in placements for backend in placement.backends):
        by_method = {name: list(by_step.values()) for name, by_step in partitions.get(backend, {}).items()}
        reasons = Counter(by_backend[backend.name].reason for by_backend in declines if backend.name in by_backend)
        backend.check_placement(by_method, [reason for reason, _ in reasons.most_common()])


def _list_partitions(
    placements: Sequence[Placement],
    in_float32: Float32Ops,
    linked_from: tuple[str, ...] = (),
    *,
    usual_forms_only: bool = False,
) -> dict[Backend, dict[str, dict[Step, Partition]]]:
    """Return what each backend has to compile, by method."""
    shared = weights.shared(node for placement in placements for node in placement.method.ops())
    partitions: dict[Backend, dict[str, dict[Step, Partition]]] = {}
    for placement in placements:
        for backend in placement.backends:
            formats = placement.formats[backend.name]
            by_step = {
                step: Partition(
                    step.nodes,
                    step.inputs,
                    step.outputs,
                    formats,
                    shared,
                    in_float32,
                    placement.dim_names,
                    frozenset(x for x in step.nodes if ir.has_mark(x, ir.Mark.IN_FLOAT16) and x not in in_float32),
                    linked_from,
                    usual_forms_only,
                )
                for step in placement.partitions()
                if step.backend == backend.name
            }
            if by_step:
                partitions.setdefault(backend, {})[placement.method.name] = by_step
    return partitions


def _compile_with(
    backend: Backend, by_method: Mapping[str, Mapping[Step, Partition]]
) -> dict[Step, Compiled | Decline]:
    try:
        answers = backend.compile({name: list(by_step.values()) for name, by_step in by_method.items()})
        return {
            step: answer
            for name, by_step in by_method.items()
            for step, answer in zip(by_step, answers[name], strict=True)
        }
    except LowerkitError:
        raise
    except Exception as error:
        raise BackendFailed(f"{backend.name} failed to compile: {summary(error)}") from error
