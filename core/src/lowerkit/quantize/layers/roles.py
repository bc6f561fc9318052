"""Asks the backends how each op would run in int8, before any op has been placed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import Backend
from lowerkit.backends.hookspecs import Claim, Int8, Quantizer
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.ir.quantized import QParams
from lowerkit.settings import AUTO, FP16

Role: TypeAlias = Int8 | QParams


@dataclass
class Roles:
    """What the backends can do with the ops of one method. Ops are known by their ids, which hold in every copy."""

    # This has the ops that may be quantized.
    by_op: dict[OpId, Role] = field(default_factory=dict)
    # These ops go to a backend that has no float, so they run there in int8 or not at all.
    int8_only: set[OpId] = field(default_factory=set)
    # This says why each other op stays in float.
    obstacles: dict[OpId, str] = field(default_factory=dict)
    # This has the backend that takes each op, for the ops that one takes.
    backends: dict[OpId, Backend] = field(default_factory=dict)

    def of(self, node: Node) -> Role | None:
        return self.by_op.get(ir.identity(node))

    def needs_int8(self, node: Node) -> bool:
        return ir.identity(node) in self.int8_only

    def why_not_float16(self, node: Node) -> str | None:
        """Return why the op cannot be in the mode "fp16" where it will run, if it cannot."""
        if not (backend := self.backends.get(ir.identity(node))):
            return self.obstacles[ir.identity(node)]
        return None if self.has_mode(node, FP16) else f"{backend.name} lacks the mode {FP16}"

    def has_mode(self, node: Node, mode: str) -> bool:
        """Return whether the op will run on a backend that has this mode."""
        backend = self.backends.get(ir.identity(node))
        return backend is not None and mode in list_modes(backend)

    def looks_up_sigmoid(self, node: Node) -> bool:
        """Return whether the op is a SiLU on a backend that has a table for the sigmoid of an int8 tensor."""
        backend = self.backends.get(ir.identity(node)) if op_info.family(node) == "silu" else None
        return bool(backend and (quantizer := backend.quantizer()) and quantizer.looks_up_sigmoids)

    @cached_property
    def longest_float16_sum(self) -> int:
        return max((backend.longest_float16_sum for backend in set(self.backends.values())), default=1)

    def without(self, ops: Collection[OpId]) -> "Roles":
        """Return the roles that are left if these ops stay in float."""
        by_op = {op: role for op, role in self.by_op.items() if op not in ops}
        return Roles(by_op, self.int8_only & set(by_op), self.obstacles, self.backends)

    def list_operands(self, node: Node) -> list[Node]:
        """Return the tensors that the op reads in int8, apart from constants."""
        if self.of(node) is Int8.WEIGHTED:
            return [op_info.activation_of(node)]
        return [operand for operand in node.all_input_nodes if ir.constant(operand) is None]

    def list_observed(self, node: Node) -> list[Node]:
        """Return the tensors around the op whose ranges calibration must find, for the op to be quantized."""
        observed = []
        if self.needs_int8(node) or self.of(node) is Int8.WEIGHTED:
            observed += self.list_operands(node)
        if not only_picks_values(node):
            observed += ir.results(node)
        return observed


def only_picks_values(node: Node) -> bool:
    """Return whether each value in the op's result is one of its activations', so that it has no range of its own."""
    family = op_info.family(node)
    constants = [data for operand in node.all_input_nodes if (data := ir.constant(operand)) is not None]
    adds_values = family == "constant_pad_nd" or any(data.is_floating_point() for data in constants)
    return (op_info.only_moves_data(node) or family.startswith("max_pool")) and not adds_values


def is_join(node: Node) -> bool:
    """Return whether the op puts values from several sources into one tensor, as a `cat` or a constant pad does."""
    return op_info.only_moves_data(node) and (op_info.family(node) == "cat" or not only_picks_values(node))


def list_modes(backend: Backend) -> tuple[str, ...]:
    quantizer = backend.quantizer()
    return quantizer.modes if quantizer else ()


def require_modes(modes: Collection[str], backends: Sequence[Backend]) -> None:
    """Refuse a mode that none of the backends can run."""
    offered = {backend.name: list_modes(backend) for backend in backends}
    for mode in modes:
        if not any(its_modes if mode == AUTO else mode in its_modes for its_modes in offered.values()):
            offers = "; ".join(f"{name} has {', '.join(its_modes) or 'none'}" for name, its_modes in offered.items())
            raise LowerkitError(
                f"no backend can run quantize={mode!r}: {offers or 'the portable kernels have no mode'}"
            )


def find_roles(method: MethodGraph, backends: Sequence[Backend]) -> Roles:
    """Give each op the role that it has on the first backend that will take it."""
    roles = Roles()
    for graph in method.graphs():
        taken: set[Node] = set()
        for backend in backends:
            quantizer, formats = backend.quantizer(), backend.formats(graph, taken)
            for node in [node for node in ir.ops(graph) if node not in taken]:
                if backend.why_not_asked(node):
                    roles.obstacles[ir.identity(node)] = f"it does not run on {backend.name}"
                    continue
                answer = backend.predict_support(node, formats)
                if ir.has_mark(node, ir.Mark.EXACT):
                    roles.obstacles[ir.identity(node)] = "it computes with the corners of boxes"
                elif isinstance(answer, Claim):
                    taken.add(node)
                    roles.backends[ir.identity(node)] = backend
                    _record_role(node, backend.name, quantizer, roles)
                else:
                    roles.obstacles[ir.identity(node)] = f"{backend.name} declines it: {answer.reason}"
    return roles


def _record_role(node: Node, backend: str, quantizer: Quantizer | None, roles: Roles) -> None:
    """Record how the op runs in int8 on the backend that takes it, or why it cannot."""
    op_id = ir.identity(node)
    role = quantizer.role(node) if quantizer else None
    if not quantizer or not role or ir.tensors(ir.value(node))[0].dtype != torch.float32:
        roles.obstacles[op_id] = f"{backend} cannot run it quantized"
    elif role is Int8.WEIGHTED and not op_info.weight_of(node):
        roles.obstacles[op_id] = "it has no constant weight"
    elif role is Int8.WEIGHTED and not quantizer.once_quantized and op_info.averages_a_softmax(node):
        roles.obstacles[op_id] = "it averages over a softmax, which int8 would round and make no faster"
    else:
        roles.obstacles.pop(op_id, None)  # An earlier backend may have declined it.
        roles.by_op[op_id] = role
        if quantizer.once_quantized:
            roles.int8_only.add(op_id)
