"""The reports of several programs, on which the page must answer each of its questions."""

import warnings
from functools import cache

import torch
from torch import nn

import lowerkit
from harness import Fn
from planted import Planted, wrong_sign

PLANTED_LAYER = "blocks.2.up"


class Sorter(nn.Module):
    def forward(self, x):
        return x.sort(-1).values


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Encoder(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(500, 32), nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, ids):
        return self.blocks(self.embed(ids))


def _made_once(function):
    @cache
    def make():
        with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            return function()

    return make


@_made_once
def cnn_program():
    convolutions = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 32, 3), nn.ReLU()]
    model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 500))
    return lowerkit.lower(model.eval(), torch.randn(1, 3, 32, 32))


def cnn():
    return cnn_program().report


@_made_once
def encoder():
    """One layer has a huge weight on a channel that is always 0, so its other weights are rounded coarsely."""
    model = Encoder(depth=10).eval().requires_grad_(False)
    model.blocks[2].norm.weight[0] = 0
    model.get_submodule(PLANTED_LAYER).weight[:, 0] = 40
    return lowerkit.lower(model, torch.randint(500, (1, 24)), quantize="int8-dynamic").report


@_made_once
def two_methods():
    """Both methods have a layer named 0, and four modules of the second fall back from one line."""
    sorting = [nn.Sequential(nn.Linear(64, 64), Sorter()) for _ in range(4)]
    methods = {
        "see": lowerkit.Method(nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU()), torch.randn(1, 3, 16, 16), ["coreml"]),
        "read": lowerkit.Method(
            nn.Sequential(nn.Embedding(100, 64), *sorting, nn.Linear(64, 9)), torch.tensor([[1, 2]])
        ),
    }
    return lowerkit.lower(methods).report


@_made_once
def demoted():
    model = nn.Sequential(nn.Linear(16, 16), Fn(torch.tanh), nn.Linear(16, 4)).eval()
    backends = [lowerkit.backend(Planted(torch.ops.aten.tanh.default, wrong_sign)), "xnnpack"]
    return lowerkit.lower(model, torch.randn(2, 16), backends).report


@_made_once
def unverified():
    return lowerkit.lower(Encoder(depth=2).eval(), torch.randint(500, (1, 8)), quantize="int4", verify=False).report


@_made_once
def simulated():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Flatten()).eval()
    batches = list(torch.randn(3, 1, 3, 10, 10))
    return lowerkit.lower(model, batches[0], [lowerkit.backend("nxp", sdk="off")], None, "int8", batches).report


@_made_once
def evaluated():
    """It has the task's own measure, and pictures of two inputs."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 9)).eval()
    data = list(zip(torch.randn(12, 3, 8, 8), torch.randint(9, [12]), strict=True))
    settings = lowerkit.Quantize("int8", validation=data, pictures=2)
    return lowerkit.lower(model, data[0][0][None], quantize=settings, calibration=data).report


@_made_once
def profiled():
    """Only the layers 2 to 10 are alike. It is not verified, and is profiled on a larger batch than the example."""
    layers = [nn.Linear(8, 16), nn.LayerNorm(16), *(nn.Linear(16, 16) for _ in range(9)), nn.Linear(16, 4)]
    shapes = [{0: torch.export.Dim("batch", max=64)}]
    program = lowerkit.lower(nn.Sequential(*layers).eval(), torch.randn(2, 8), dynamic_shapes=shapes, verify=False)
    return program.report.with_profile(program.profile(torch.randn(50, 8)))


ALL = [cnn, encoder, two_methods, demoted, unverified]
