"""The one filter between what backends ask to keep whole and what is kept."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from lowerkit.backends.backend import Backend
from lowerkit.logs import log
from lowerkit.upstream.pytorch import Op, as_overloads, schema


@dataclass(frozen=True)
class Preservation:
    """A backend's request to keep an op whole, with the core's answer."""

    backend: str
    op: object
    # This says why the request is refused, and is empty if the op is kept.
    reason: str


def ask(backends: Sequence[Backend], program: ExportedProgram) -> list[Preservation]:
    """Ask each backend which ops it wants whole, and answer each request."""
    answers = [
        Preservation(backend.name, op, refusal(op))
        for backend in backends
        for op in dict.fromkeys(
            op for asked in backend.ops_to_preserve(program) for op in as_overloads(asked) or [asked]
        )
    ]
    for answer in answers:
        if answer.reason:
            log.info("%s asked to keep %s whole, which is refused: %s", answer.backend, answer.op, answer.reason)
    return answers


def granted(answers: Sequence[Preservation]) -> frozenset[object]:
    """Return the ops that are kept whole."""
    return frozenset(answer.op for answer in answers if not answer.reason)


def refusal(op: object) -> str:
    """Return why the op cannot be kept whole, or "" if it can."""
    if not isinstance(op, Op):
        return "it is not an operator, such as torch.ops.aten.linear.default"
    if schema(op).is_mutable:
        return "it mutates an input, and backends get a functional graph"
    if any(result.alias_info is not None for result in schema(op).returns):
        return "its result aliases an input, and a delegate's results have memory of their own"
    if torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return "it may alias or mutate an input, depending on its arguments"
    return ""
