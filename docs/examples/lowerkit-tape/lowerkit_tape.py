"""A backend for an imaginary accelerator, whose program is a tape of instructions in JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from lowerkit import plugin
from lowerkit.plugin import TensorType, hookimpl, require

aten = torch.ops.aten
KERNELS = {"dense": lambda x, weight: x @ weight.T, "add": torch.add, "relu": torch.relu}


@dataclass(frozen=True)
class Value(TensorType):
    slot: int


class Tape(plugin.Builder[Value]):
    """The builder that rules write to. Each instruction fills the next slot."""

    def __init__(self) -> None:
        self.instructions: list[list[Any]] = []

    def add(self, like: TensorType, *instruction: Any) -> Value:
        """Append an instruction whose result has the type `like`, and return that result."""
        require(like.dtype == torch.float32, f"the accelerator has no {like.dtype}")
        self.instructions.append([x.slot if isinstance(x, Value) else x for x in instruction])
        return Value(like.shape, like.dtype, like.order, len(self.instructions) - 1)

    def input(self, tensor: TensorType) -> Value:
        return self.add(tensor, "input")

    def constant(self, data: torch.Tensor, *, shared: bool = False) -> Value:  # noqa: ARG002
        return self.add(TensorType(tuple(data.shape), data.dtype, plugin.contiguous(data.dim())), "data", data.tolist())

    def arrange(self, x: Value, order: plugin.Order) -> Value:  # noqa: ARG002
        return x  # No rule asks for a layout.


rule = plugin.Rules[Value](Tape)


@rule(aten.linear.default, preserve=True)
def linear(graph: Tape, x: Value, weight: Value, bias: Value | None, *, out: TensorType) -> Value:
    require(weight.rank == 2, "its weight is a vector, and the accelerator takes only matrices")
    y = graph.add(out, "dense", x, weight)
    return graph.add(out, "add", y, bias) if bias else y


@rule(aten.add.Tensor)
def add(graph: Tape, x: Value, y: Value | float, *, out: TensorType) -> Value:
    """It does not take `alpha`, so an add with another alpha than 1 is declined."""
    return graph.add(out, "add", x, y if isinstance(y, Value) else graph.constant(torch.tensor(float(y))))


@rule(aten.relu.default)
def relu(graph: Tape, x: Value) -> Value:
    return graph.add(x, "relu", x)


def compile_one(partition: plugin.Partition) -> plugin.Compiled:
    tape = Tape()
    outputs = rule.emit(partition, tape)
    return plugin.Compiled(json.dumps([tape.instructions, [value.slot for value in outputs]]).encode())


def simulate(blob: plugin.Blob) -> plugin.Simulation:
    instructions, outputs = json.loads(blob.payload)

    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        slots = list(inputs)
        for name, *operands in instructions[len(inputs) :]:
            if name == "data":
                slots.append(torch.tensor(operands[0]))
            else:
                slots.append(KERNELS[name](*(slots[slot] for slot in operands)))
        return [slots[slot] for slot in outputs]

    return plugin.Simulation(instructions.count(["input"]), run)


@hookimpl
def lowerkit_backend() -> plugin.BackendInfo:
    return plugin.BackendInfo("tape", delegate_id="TapeBackend")


@hookimpl
def lowerkit_ops_to_preserve() -> list[plugin.Op]:
    return rule.ops_to_preserve


@hookimpl
def lowerkit_op_support(node: Node, formats: plugin.Formats) -> plugin.Claim | plugin.Decline:
    return rule.support(node, formats)


@hookimpl
def lowerkit_compile(partitions: Mapping[str, Sequence[plugin.Partition]]) -> dict[str, list[plugin.Compiled]]:
    return {method: [compile_one(partition) for partition in listed] for method, listed in partitions.items()}


@hookimpl
def lowerkit_runner() -> plugin.HostRunner:
    return plugin.HostRunner({"TapeBackend": simulate})
