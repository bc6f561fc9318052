"""From prepared methods to the bytes of a .pte: place, compile, and emit the rest through ExecuTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lowerkit import edge, ir, pte, weights
from lowerkit.backends import Backend
from lowerkit.errors import LowerkitError, summary
from lowerkit.hookspecs import Compiled, Decline, Partition
from lowerkit.partition import Step
from lowerkit.placement import Bars, Placement, place
from lowerkit.prepare import Prepared
from lowerkit.skeleton import skeleton


@dataclass(frozen=True)
class Build:
    pte: bytes
    placements: Sequence[Placement]
    compiled: Mapping[Step, Compiled]
    arena_bytes: Mapping[str, int]


class BackendFailed(LowerkitError):
    """A backend raised on ops that it had claimed."""

    def __init__(self, message: str, placements: Sequence[Placement]) -> None:
        super().__init__(message)
        self.placements = placements


def build(methods: Sequence[Prepared], bars: Bars) -> Build:
    while True:
        placements = [place(method.decomposed, method.backends, method.decomposer, bars) for method in methods]
        answers = _compile(methods, placements)
        declined = {
            (str(step.backend), ir.origin(node).path): answer.reason
            for step, answer in answers.items()
            if isinstance(answer, Decline)
            for node in step.nodes
        }
        if not declined:
            break
        bars = {**bars, **declined}
    compiled = {step: answer for step, answer in answers.items() if isinstance(answer, Compiled)}
    emitted = edge.emit({placement.method.name: skeleton(placement, compiled) for placement in placements})
    named_data = {key: data for answer in compiled.values() for key, data in answer.named_data.items()}
    data = pte.write(emitted, named_data, {method.name: method.stored_signature for method in methods})
    arenas = {plan.name: sum(plan.non_const_buffer_sizes) for plan in emitted.program.execution_plan}
    return Build(data, placements, compiled, arenas)


def _compile(methods: Sequence[Prepared], placements: Sequence[Placement]) -> dict[Step, Compiled | Decline]:
    shared = weights.shared(node for placement in placements for node in placement.method.ops())
    jobs: dict[Backend, dict[str, dict[Step, Partition]]] = {}
    for method, placement in zip(methods, placements, strict=True):
        for backend in method.backends:
            for step in placement.all_steps():
                if step.backend == backend.name:
                    partition = Partition(
                        step.nodes, step.inputs, step.outputs, placement.formats[backend.name], shared
                    )
                    jobs.setdefault(backend, {}).setdefault(method.name, {})[step] = partition

    answers: dict[Step, Compiled | Decline] = {}
    for backend, by_method in jobs.items():
        try:
            given = backend.compile({name: list(partitions.values()) for name, partitions in by_method.items()})
            for name, partitions in by_method.items():
                for step, answer in zip(partitions, given[name], strict=True):
                    answers[step] = answer
                    if not isinstance(answer, Decline) and answer.delegate_id is None:
                        answers[step] = replace(answer, delegate_id=backend.delegate_id)
        except LowerkitError:
            raise
        except Exception as error:
            raise BackendFailed(f"{backend.name} failed to compile: {summary(error)}", placements) from error
    return answers
