"""Measures each channel of the tensors that layers read and write."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId
from lowerkit.quantize.calibrate import Ranges
from lowerkit.quantize.study import Study

# With fewer values than this in each, channels differ by chance as much as by nature.
_FEWEST_ROWS = 16


@dataclass(frozen=True)
class Channels:
    """What calibration saw in each channel of one tensor. Each of its tensors is a vector."""

    low: Tensor
    high: Tensor
    sum_of_squares: Tensor
    # Each channel has had so many values.
    rows: int

    @classmethod
    def of(cls, x: Tensor, dim: int) -> "Channels":
        values = x.movedim(dim, -1).reshape(-1, x.shape[dim])
        return cls(values.amin(0), values.amax(0), values.square().sum(0), len(values))

    def merge(self, other: "Channels") -> "Channels":
        low, high = torch.minimum(self.low, other.low), torch.maximum(self.high, other.high)
        return Channels(low, high, self.sum_of_squares + other.sum_of_squares, self.rows + other.rows)

    def within(self, low: float, high: float) -> "Channels":
        """Return the channels as they are if their values are clipped to this range."""
        return replace(self, low=self.low.clamp(low, high), high=self.high.clamp(low, high))

    @property
    def mean_squares(self) -> Tensor:
        return self.sum_of_squares / self.rows

    @property
    def excess(self) -> Tensor:
        """How many times further each channel reaches than a typical one, or 1 if it does not."""
        reach = torch.maximum(self.high, -self.low)
        if not reach.any():
            return torch.ones_like(reach)
        return (reach / reach[reach > 0].median()).clamp(min=1)

    @property
    def headroom(self) -> float:
        """What a range must be widened by if each channel has been scaled to fill it, as later inputs reach further."""
        return 1 + 4 / math.sqrt(self.rows)

    def measure_span(self, divisors: Tensor | float = 1) -> float:
        """Return the width of the range that covers 0 and all the channels, once each has been divided."""
        return float((self.high / divisors).max().clamp(min=0) - (self.low / divisors).min().clamp(max=0))


@dataclass(frozen=True)
class Survey:
    """What a first pass over the calibration data has found."""

    # These are by the id of a tensor and the dim of its channels. Those of which too little was seen are left out.
    channels: Mapping[tuple[OpId, int], Channels]
    # These ranges clip nothing, and serve to tell which ops will be in int8.
    ranges: Ranges


def survey(
    study: Study,
    method: MethodGraph,
    batches: Sequence[Sequence[Any]],
    by_channel: Collection[tuple[OpId, int]],
    as_a_whole: Collection[OpId],
) -> Survey:
    """Run the batches, and measure these tensors."""
    found: dict[tuple[OpId, int], Channels] = {}
    ranges = Ranges(may_clip=False)

    def observe(node: Node, result: Any) -> None:
        op_id = ir.identity(node)
        if op_id in as_a_whole:
            ranges.observe(node, result)
        for key in ((op_id, 1), (op_id, -1)):
            if key in by_channel and result.numel():
                new = Channels.of(result, key[1])
                found[key] = found[key].merge(new) if key in found else new

    study.watch(method, batches, "Measuring channels", observe=observe)
    reliable = {key: one for key, one in found.items() if one.rows >= _FEWEST_ROWS and one.sum_of_squares.sum() < 1e30}
    return Survey(reliable, ranges)
