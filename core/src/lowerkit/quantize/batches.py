"""Some of a method's batches of inputs, and how to take a sample that stands for them all."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from lowerkit.runtime.signature.signature import Signature

# These are the flat inputs of one call.
Batch: TypeAlias = Sequence[Any]
# An integer input with such a name tells a method with state where a call goes on.
_COUNTER = re.compile("pos|offset|step|start", re.IGNORECASE)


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

    @classmethod
    def of(cls, source: Sequence[Batch], signature: Signature) -> "Batches":
        return cls(source, _find_starts(source, signature), range(len(source)))

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Batch]:
        return (self.source[place] for place in self.places)

    def sample(self, count: int) -> "Batches":
        """Return about so many batches from across the whole selection, and the hardest besides."""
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


def _find_starts(source: Sequence[Batch], signature: Signature) -> Sequence[int]:
    """Return `Batches.starts`. In a method with state, a sequence starts where the positions go back to the first."""
    counters = [
        index
        for index, slot in enumerate(signature.inputs)
        if _COUNTER.search(slot.name) and (slot.dtype or "").startswith("int")
    ]
    if not (signature.stateful and counters):
        return range(len(source))
    firsts = [min(torch.as_tensor(batch[counters[0]]).flatten().tolist(), default=0) for batch in source]
    starts: list[int] = []
    for place, first in enumerate(firsts):
        starts.append(place if first <= firsts[0] else starts[-1])
    return starts
