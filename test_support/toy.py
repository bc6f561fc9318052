"""A backend that claims what it is told to and runs nowhere, and one that runs through the bridge."""

import struct

import torch

from lowerkit.plugin import BackendInfo, Claim, Compiled, Decline, HostRunner, Simulation, hookimpl

aten = torch.ops.aten


class Toy:
    def __init__(self, claims=(), preserve=(), name="toy"):
        self.claims, self.preserve, self.name = claims, preserve, name
        self.asked, self.partitions = [], []

    @hookimpl
    def lowerkit_backend(self):
        return BackendInfo(self.name, delegate_id=f"{self.name.title()}Backend")

    @hookimpl
    def lowerkit_ops_to_preserve(self):
        return self.preserve

    @hookimpl
    def lowerkit_op_support(self, node):
        self.asked.append(node.target)
        return Claim((node,)) if node.target in self.claims else Decline(f"{self.name} has no such op")

    @hookimpl
    def lowerkit_compile(self, partitions):
        self.partitions = [partition for listed in partitions.values() for partition in listed]
        return {method: [Compiled(b"toy") for _ in listed] for method, listed in partitions.items()}


class Scaler(Toy):
    """Multiplies by a number. Its simulator reads the sign from a compile spec and the size from named data."""

    def __init__(self, simulator=None):
        super().__init__([aten.mul.Tensor], name="scaler")
        self.simulator = simulator or simulate

    @hookimpl
    def lowerkit_op_support(self, node):
        takes = node.target in self.claims and isinstance(node.args[1], int | float)
        return Claim((node,)) if takes else Decline("it only multiplies by numbers")

    @hookimpl
    def lowerkit_compile(self, partitions):
        def compiled(partition):
            [number] = [node.args[1] for node in partition.nodes]
            key = f"size {abs(number)}"
            sign = b"-" if number < 0 else b""
            return Compiled(key.encode(), {"sign": sign}, {key: torch.tensor(float(abs(number)))})

        return {method: list(map(compiled, listed)) for method, listed in partitions.items()}

    @hookimpl
    def lowerkit_runner(self):
        return HostRunner({"ScalerBackend": self.simulator})


def simulate(blob):
    [size] = struct.unpack("f", blob.named_data(blob.payload.decode()))
    return Simulation(1, lambda inputs: [inputs[0] * (-size if blob.compile_specs["sign"] else size)])
