"""Some of a method's batches of inputs, and how to take a sample that stands for them all."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from lowerkit import ir
from lowerkit.runtime.signature.signature import Signature

# These are the flat inputs of one call.
Batch: TypeAlias = Sequence[Any]


@dataclass(frozen=True)
class Batches:
    """A selection from some data, in the data's order.

    The calls that fill a cache make sense only one after another. They form a sequence, which a selection never enters
    in the middle. Any other batch is a sequence by itself.
    """

    source: Sequence[Batch] = ()
    # For each batch of the source, this is the place at which its sequence starts.
    starts: Sequence[int] = ()
    # The selection has the batches at these places of the source.
    places: Sequence[int] = ()
    # These of them are known to lose most, so every sample has them.
    hardest: Sequence[int] = ()
    # The report calls the batches this, if they are not simply calibration data.
    label: str = ""

    @classmethod
    def of(cls, source: Sequence[Batch], positions: int | None = None, label: str = "") -> "Batches":
        """`positions` is the place of the input that tells where in a sequence a call goes on, if there is one."""
        starts = range(len(source)) if positions is None else _find_starts(source, positions)
        return cls(source, starts, range(len(source)), label=label)

    @property
    def count(self) -> str:
        return "1 batch" if len(self) == 1 else f"{len(self)} batches"

    @property
    def description(self) -> str:
        return self.label or f"{self.count} of calibration data"

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Batch]:
        return (self.source[place] for place in self.places)

    def sample(self, count: int) -> "Batches":
        """Return about `count` batches from across the whole selection, and the hardest besides."""
        if len(self) <= count:
            return self
        sequences = [list(places) for _, places in itertools.groupby(self.places, self.starts.__getitem__)]
        chosen = spread_out(len(sequences), math.ceil(count * len(sequences) / len(self)))
        length = math.ceil(count / len(chosen))
        places = [place for index in chosen for place in sequences[index][:length]]
        return replace(self, places=places, hardest=()).with_hardest(self.hardest)

    def with_hardest(self, places: Iterable[int]) -> "Batches":
        """Return the selection with these batches of the source too, each after those that lead up to it."""
        hardest = sorted({*self.hardest, *places})
        added = (earlier for place in hardest for earlier in range(self.starts[place], place + 1))
        return replace(self, places=sorted({*self.places, *added}), hardest=hardest)

    def without(self, other: "Batches") -> "Batches":
        """Return the sequences that have no batch in the other selection."""
        taken = {self.starts[place] for place in other.places}
        return replace(self, places=[place for place in self.places if self.starts[place] not in taken], hardest=())


def spread_out(total: int, count: int) -> list[int]:
    """Return up to `count` places in a list of `total`, one from each of as many equal parts, and always the same.

    Data often comes sorted, so the first few would not do. Nor would a fixed step, if its kinds take turns.
    """
    count, generator = min(count, total), random.Random(0)
    return [generator.randrange(total * part // count, total * (part + 1) // count) for part in range(count)]


def find_positions(source: Sequence[Batch], signature: Signature) -> int | None:
    """Return the place of the integer input that counts positions or steps in this data, if the method has state."""
    integers = [place for place, slot in enumerate(signature.inputs) if (slot.dtype or "").startswith("int")]
    advances = {place: _count_advances(source, place) for place in integers if signature.stateful}
    return max(filter(advances.get, advances), key=advances.__getitem__, default=None)


def _count_advances(source: Sequence[Batch], place: int) -> int:
    """Return how often an input rises from one call to the next, or 0 if it ever does so unlike a counter.

    A counter's values are consecutive within a call. It rises by 1, by the length of the call, or always by the same.
    """
    rises, is_by_length = [], True
    for before, batch in itertools.pairwise(source):
        if (torch.atleast_1d(torch.as_tensor(batch[place])).diff() != 1).any():
            return 0
        if (rise := _read_position(batch, place) - _read_position(before, place)) > 0:
            rises.append(rise)
            is_by_length &= rise == 1 or any(rise in x.shape for x in ir.tensors([*before, *batch]))
    return len(rises) if is_by_length or len(set(rises)) == 1 < len(rises) else 0


def _find_starts(source: Sequence[Batch], positions: int) -> Sequence[int]:
    """Return `Batches.starts`. A sequence starts wherever the positions go back to those of the first call."""
    firsts = [_read_position(batch, positions) for batch in source]
    starts: list[int] = []
    for place, first in enumerate(firsts):
        starts.append(place if first <= firsts[0] else starts[-1])
    return starts


def _read_position(batch: Batch, place: int) -> int:
    return int(min(torch.as_tensor(batch[place]).flatten().tolist(), default=0))
