"""A backend that takes one op and computes it in PyTorch, with a fault of the caller's choice."""

from functools import partial
from operator import attrgetter

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from lowerkit import ir
from lowerkit.plugin import BackendInfo, Claim, Compiled, Decline, HostRunner, Simulation, hookimpl


def wrong_sign(y):
    return -y


def five_percent_more(y):
    return y * 1.05


def swapped_channels(y):
    """Swap the first two places along the channel dim, or along the only dim."""
    dim = min(1, y.dim() - 1)
    if dim < 0 or y.shape[dim] < 2:
        return y
    return y.index_select(dim, torch.tensor([1, 0, *range(2, y.shape[dim])]))


def one_wrong_row(y):
    """Give the last row the values of the first."""
    rows = torch.atleast_2d(y).flatten(0, -2).clone()
    rows[-1] = rows[0]
    return rows.reshape(y.shape)


FAULTS = [wrong_sign, five_percent_more, swapped_channels, one_wrong_row]


class Planted:
    """It takes the ops that `picks` accepts, or that are `picks`, and passes each result through `fault`."""

    def __init__(self, picks, fault):
        self.picks = (lambda node: node.target is picks) if isinstance(picks, torch._ops.OpOverload) else picks
        self.fault, self.ops = fault, []

    @hookimpl
    def lowerkit_backend(self):
        return BackendInfo("planted", delegate_id="PlantedBackend", joins_claims=False)

    @hookimpl
    def lowerkit_op_support(self, node):
        return Claim((node,)) if self.picks(node) else Decline("it has one op")

    @hookimpl
    def lowerkit_compile(self, partitions):
        return {method: list(map(self.compile, listed)) for method, listed in partitions.items()}

    def compile(self, partition):
        [node] = partition.nodes

        def describe(leaf):
            if not isinstance(leaf, Node):
                return leaf
            return Operand(partition.inputs.index(leaf)) if leaf in partition.inputs else ir.constant(leaf)

        self.ops.append((str(node.target), len(partition.inputs), *ir.map_arguments(node, describe)))
        return Compiled(str(len(self.ops) - 1).encode())

    @hookimpl
    def lowerkit_runner(self):
        return HostRunner({"PlantedBackend": partial(simulate, self.ops, self.fault)})


def simulate(ops, fault, blob):
    name, operands, *arguments = ops[int(blob.payload)]
    op = attrgetter(name)(torch.ops)

    def run(inputs):
        args, kwargs = map_aggregate(arguments, lambda x: inputs[x.place] if isinstance(x, Operand) else x)
        return [fault(op(*args, **kwargs)).contiguous()]

    return Simulation(operands, run)


class Operand:
    def __init__(self, place):
        self.place = place
