"""Models that meet the differences between ExecuTorch's releases."""

import torch
from torch import nn
from torch.nn import functional as F

from lowerkit.targets import kernel_bugs


def make_cnn():
    """It has each kind of convolution, with a bias and without."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, groups=16, bias=False),
        nn.Conv2d(16, 32, 1),
        nn.ReLU6(),
        nn.Conv2d(32, 16, 1, stride=2, bias=False),
        nn.ConvTranspose2d(16, 8, 2, stride=2),
        nn.Conv2d(8, 8, 1, groups=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    ).eval()


def make_calls_that_meet_bugs():
    """Return by name a bug, a function whose kernel meets it, and the function's inputs."""
    long_row, image = (torch.rand(1, 8192) + 1).half(), torch.randn(1, 2, 24, 24)
    return {
        "add": (kernel_bugs.BROADCAST_RANK, torch.add, (torch.randn(4, 5), torch.randn(1, 1, 5))),
        "mul": (kernel_bugs.BROADCAST_RANK, torch.mul, (torch.randn(1, 3, 1, 5), torch.randn(3, 4, 5))),
        "div": (kernel_bugs.BROADCAST_RANK, torch.div, (torch.randn(4, 5), torch.rand(1, 4, 1) + 1)),
        "resize": (
            kernel_bugs.SHORT_FILTER,
            lambda x: F.interpolate(x, (4, 4), mode="bilinear", antialias=True),
            (image,),
        ),
        "mean": (kernel_bugs.HALF_SUMS, lambda x: x.mean(0), (long_row.reshape(-1, 2),)),
        "softmax": (kernel_bugs.HALF_SUMS, lambda x: x.softmax(1), (long_row,)),
        "sampling": (
            kernel_bugs.HALF_SAMPLING,
            lambda x, grid: F.grid_sample(x, grid, align_corners=False),
            (torch.randn(1, 1, 4, 1500).half(), (torch.rand(1, 4, 4, 2) * 2 - 1).half()),
        ),
        "norm": (kernel_bugs.HALF_NORMS, lambda x: F.group_norm(x, 1), (long_row * 8,)),
        "statistics": (kernel_bugs.BATCH_STATISTICS, lambda x: F.batch_norm(x, None, None, training=True), (image,)),
    }
