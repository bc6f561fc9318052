"""Observes each channel of the tensors that layers read and write."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import OpId

# With fewer values than this in each, channels differ by chance as much as by nature.
_FEWEST_ROWS = 16
# A range is widened by this power of the factor by which later inputs are expected to go beyond it.
_SHARE_OF_OVERSHOOT = 0.75


@dataclass(frozen=True)
class Channels:
    """What calibration saw in each channel of one tensor. Each of its tensors is a vector."""

    low: Tensor
    high: Tensor
    sum_of_squares: Tensor
    # This is the number of values that each channel has had.
    rows: int
    # These are the largest magnitudes in the even batches and in the odd ones. With one batch, both are of that.
    reaches: tuple[Tensor, Tensor]
    batches: int = 1

    @classmethod
    def of(cls, x: Tensor, dim: int) -> "Channels":
        values = x.movedim(dim, -1).reshape(-1, x.shape[dim])
        low, high = values.amin(0), values.amax(0)
        reach = torch.maximum(high, -low)
        return cls(low, high, values.square().sum(0), len(values), (reach, reach))

    def merge(self, batch: "Channels") -> "Channels":
        """Return the channels after one more batch."""
        low, high = torch.minimum(self.low, batch.low), torch.maximum(self.high, batch.high)
        older, newer = self.reaches  # The halves take turns, so the new batch belongs to the older.
        reaches = newer, batch.reaches[0] if self.batches == 1 else torch.maximum(older, batch.reaches[0])
        sums, rows = self.sum_of_squares + batch.sum_of_squares, self.rows + batch.rows
        return Channels(low, high, sums, rows, reaches, self.batches + 1)

    def within(self, low: float, high: float) -> "Channels":
        """Return the channels as they are if their values are clipped to this range."""
        lowest, highest = self.low.clamp(low, high), self.high.clamp(low, high)
        first, second = (torch.minimum(reach, torch.maximum(highest, -lowest)) for reach in self.reaches)
        return replace(self, low=lowest, high=highest, reaches=(first, second))

    @property
    def mean_squares(self) -> Tensor:
        return self.sum_of_squares / self.rows

    @property
    def excess(self) -> Tensor:
        """How many times further each channel reaches than a typical one, or 1 if it does not."""
        return _find_excess(torch.maximum(self.high, -self.low))

    def find_headroom(self, power: float) -> float:
        """Return how many times wider than what was seen a range must be, once `excess ** power` is divided out.

        Each large channel then fills the range, and later inputs reach further. Behind an activation, a channel that
        has been quiet may be loud for a rare token. One half of the batches shows by how much, if the other half sets
        the factors. Covering all of that would cost the common values more than it saves the rare ones.
        """
        overshoots = []
        for seen, later in (self.reaches, self.reaches[::-1]):
            factors = _find_excess(seen) ** power
            overshoots.append(float((later / factors).max() / (seen / factors).max()) if seen.any() else 1)
        return float(max(1 + 4 / math.sqrt(self.rows), math.prod(overshoots) ** (_SHARE_OF_OVERSHOOT / 2)))

    def measure_span(self, divisors: Tensor | float = 1) -> float:
        """Return the width of the range that covers 0 and all the channels, once each has been divided."""
        return float((self.high / divisors).max().clamp(min=0) - (self.low / divisors).min().clamp(max=0))


def _find_excess(reach: Tensor) -> Tensor:
    return (reach / reach[reach > 0].median()).clamp(min=1) if reach.any() else torch.ones_like(reach)


class ChannelObserver:
    """Gathers the `Channels` of some tensors, each of which is known by its id and the dim of its channels."""

    def __init__(self, observed: Collection[tuple[OpId, int]]) -> None:
        self._observed = observed
        self._found: dict[tuple[OpId, int], Channels] = {}

    def observe(self, node: Node, result: Any) -> None:
        for key in ((ir.identity(node), 1), (ir.identity(node), -1)):
            if key in self._observed and result.numel():
                new = Channels.of(result, key[1])
                self._found[key] = self._found[key].merge(new) if key in self._found else new

    def store(self, names: Mapping[str, tuple[OpId, int]]) -> dict[str, Any]:
        """Return what was seen as plain data. `names` has a name for each tensor that any lowering gives it."""
        return {name: asdict(self._found[key]) for name, key in names.items() if key in self._found}

    def restore(self, names: Mapping[str, tuple[OpId, int]], stored: Mapping[str, Any]) -> None:
        """Take what `store` has returned in the place of observing."""
        self._found = {names[name]: Channels(**fields) for name, fields in stored.items()}

    def get(self, key: tuple[OpId, int]) -> Channels | None:
        """Return what was seen of a tensor, unless that is too little or not finite."""
        found = self._found.get(key)
        return found if found and found.rows >= _FEWEST_ROWS and found.sum_of_squares.sum() < 1e30 else None
