"""Two methods that share state: one adds a batch of any size to a running sum, and one reads it."""

import torch
from torch import nn
from torch.export import Dim

import lowerkit


class Add(nn.Module):
    def __init__(self, total: torch.Tensor) -> None:
        super().__init__()
        self.layer, self.total = nn.Linear(4, 2), total

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.total.add_(y := self.layer(x).sum(0))
        return y


class Read(nn.Module):
    def __init__(self, total: torch.Tensor) -> None:
        super().__init__()
        self.total = total

    def forward(self) -> torch.Tensor:
        return self.total.softmax(0)


total = nn.Buffer(torch.zeros(2))
add = lowerkit.Method(Add(total).eval(), torch.randn(3, 4), dynamic_shapes=({0: Dim("batch", max=64)},))
program = lowerkit.lower({"add": add, "read": lowerkit.Method(Read(total).eval(), ()), "get_classes": 2})
print(program.report)
program.save("methods.pte")

runner = lowerkit.load("methods.pte")
runner["add"](torch.randn(50, 4))
print(runner["read"]())
runner.reset()
assert runner["read"]().tolist() == [0.5, 0.5]
