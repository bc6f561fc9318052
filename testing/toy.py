"""A backend that claims what it is told to and runs nowhere."""

import torch

from lowerkit.plugin import BackendInfo, Claim, Compiled, Decline, hookimpl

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
