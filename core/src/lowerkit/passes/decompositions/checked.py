"""Ops whose kernel in PyTorch raises on bad data, and whose definition for a trace does not."""

from typing import Any

import torch
from torch import Tensor

from lowerkit.passes.decompositions.registry import aten, rewrite


@rewrite(aten.one_hot.default)
def one_hot(ids: Tensor, classes: Any) -> Tensor:
    is_outside = (ids < 0) | (ids >= classes)
    torch._assert_async(is_outside.any().logical_not(), "one_hot has an id that is negative, or not below num_classes")
    return (ids.unsqueeze(-1) == torch.arange(classes)).to(torch.int64)
