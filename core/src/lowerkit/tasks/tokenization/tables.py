"""The tables in which a routine looks things up. Each is built once in NumPy, and is a constant of the file."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array

CODE_POINTS = 0x110000
# The numbers from `CODE_POINTS` up to this one stand for things that are no characters. See `text.py`.
CODES = 0x120000
_PAGE_BITS = 8
# A pair's key is `(row + _ROW_OFFSET) * _ROW_FACTOR + column`. It is far above the moduli, so that each gives
# another slot.
_ROW_OFFSET, _ROW_FACTOR = 8, 2**38 + 0x1F_3779_B97F
_KEYS_PER_BUCKET, _SLOTS_PER_KEY, _FEWEST_MODULI = 2, 1.2, 1024


class CodeTable:
    """Has a number or a truth value for each code. Equal pages of 256 are stored once."""

    def __init__(self, values: Any) -> None:
        """Where `values` ends, the rest are 0."""
        padded = np.zeros(CODES, np.asarray(values).dtype)
        padded[: len(values)] = values
        pages: dict[bytes, int] = {}
        numbers = [pages.setdefault(page.tobytes(), len(pages)) for page in padded.reshape(-1, 1 << _PAGE_BITS)]
        # With these offsets, a code need not be cut down to its place in the page.
        self._offsets = asm.constant((np.array(numbers) - np.arange(len(numbers))) << _PAGE_BITS)
        content = np.frombuffer(b"".join(pages), padded.dtype)
        self._pages = asm.constant(content, torch.bool if padded.dtype == bool else torch.int32)

    @classmethod
    def of_codes(cls, codes: Sequence[int], values: Any = True, default: Any = False) -> "CodeTable":
        table = np.full(CODES, default)
        table[list(codes)] = values
        return cls(table)

    def __getitem__(self, codes: Array) -> Array:
        return self._pages[self._offsets[codes >> _PAGE_BITS] + codes]


class PairTable:
    """Maps pairs of numbers to numbers by perfect hashing, so that a lookup is three reads and no search.

    A key's remainder by a prime chooses its bucket. Each bucket has a modulus by which its keys fall on free slots.
    """

    def __init__(self, rows: Any, columns: Any, values: Any) -> None:
        keys = (np.asarray(rows, np.int64) + _ROW_OFFSET) * _ROW_FACTOR + np.asarray(columns, np.int64)
        self._buckets = _find_prime(len(keys) // _KEYS_PER_BUCKET + 2)
        size = int(len(keys) * _SLOTS_PER_KEY) + 2 * _FEWEST_MODULI
        moduli = _choose_moduli(keys, self._buckets, size)
        stored_keys, stored_values = np.full(size, -1, np.int64), np.zeros(size, np.int32)
        slots = keys % moduli[keys % self._buckets]
        stored_keys[slots], stored_values[slots] = keys, values
        self._moduli, self._values = asm.constant(moduli), asm.constant(stored_values)
        self._keys = asm.constant(stored_keys, torch.int64)

    def look_up(self, row: Any, column: Any, missing: int = -1) -> Any:
        """Take two arrays or two numbers. A small negative number, such as -1, is in no pair."""
        key = (row + _ROW_OFFSET).long() * _ROW_FACTOR + column.long()
        slot = key % self._moduli[key % self._buckets]
        return asm.where(self._keys[slot] != key, missing, self._values[slot])


def _find_prime(least: int) -> int:
    return next(n for n in range(least, 2 * least + 1) if all(n % d for d in range(2, int(n**0.5) + 1)))


def _choose_moduli(keys: Any, bucket_count: int, size: int) -> Any:
    """Have all buckets of one size try a random modulus at once, again and again. The largest go first."""
    generator, buckets = np.random.default_rng(0), keys % bucket_count
    counts, ordered = np.bincount(buckets, minlength=bucket_count), keys[np.argsort(buckets, kind="stable")]
    firsts, moduli = np.cumsum(counts) - counts, np.full(bucket_count, size)
    is_taken, claims = np.zeros(size, bool), np.zeros(size, np.int64)
    for count in range(counts.max(), 0, -1):
        waiting = np.flatnonzero(counts == count)
        while len(waiting):
            tried = size - generator.integers(max(size // 16, _FEWEST_MODULI), size=len(waiting))
            members = firsts[waiting, None] + np.arange(count)
            slots = ordered[members] % tried[:, None]
            claims[slots] = members  # Of the keys that want one slot, the last gets it.
            fits = ((claims[slots] == members) & ~is_taken[slots]).all(1)
            is_taken[slots[fits]], moduli[waiting[fits]] = True, tried[fits]
            waiting = waiting[~fits]
    return moduli


class Strings:
    """A list of sequences of numbers.

    Attributes:
        lengths: That of each.
    """

    def __init__(self, items: Any, starts: Any, lengths: Any, dtype: torch.dtype = torch.int32) -> None:
        """Each string is a part of `items`."""
        self._items = asm.constant(np.append(items, 0), dtype)
        self._starts, self.lengths = asm.constant(starts), asm.constant(lengths)

    @classmethod
    def of(cls, strings: Sequence[Sequence[int]]) -> "Strings":
        lengths = np.array(list(map(len, strings)))
        return cls(np.fromiter(chain.from_iterable(strings), np.int32), np.cumsum(lengths) - lengths, lengths)

    def join(self, numbers: Array, room: int, message: str = "") -> tuple[Array, Array]:
        """Return the items of these strings in a row, and for each the place in `numbers` that it comes from.

        If there can be more than `room` items, give the `message` with which such a call is refused.
        """
        lengths = self.lengths[numbers]
        if message:
            asm.require(asm.sum_up(lengths) <= room, message)
        sources = asm.repeat_indices(lengths, room)
        offsets = self._starts[numbers] - (lengths.cumsum() - lengths)
        return self._items[asm.arange(sources.size, room) + offsets[sources]].to(torch.int32), sources


class Trie:
    """Finds the words of a list in a sequence of codes. The node at which a word ends has that word's number.

    Attributes:
        nodes: By each start of a word, its node. That of "" is the root.
        lengths: That of each word, and a last one of 1, which serves for no word.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._count = len(words)
        self.nodes = nodes = {word: number for number, word in enumerate(words) if word}
        nodes[""] = following = len(words)
        for word in words:
            while (word := word[:-1]) not in nodes:
                nodes[word] = following = following + 1
        edges = [(nodes[start[:-1]], ord(start[-1]), node) for start, node in nodes.items() if start]
        self._edges = PairTable(*np.array(edges).reshape(-1, 3).T)
        self.lengths = asm.constant([*map(len, words), 1])

    def find_longest(self, codes: Array, is_start: Array, places: Array, roots: Array | None = None) -> Array:
        """Return the longest word at each of the places, or the number of words if none starts there.

        A word does not reach over a place at which `is_start` is true, which it must be at the last. All walks take a
        step together, and those that have ended are dropped.
        """
        count, room = places.size, places.room
        found = asm.full(count, self._count, room=room)
        node = asm.variable(found if roots is None else roots)
        place, walk = asm.variable(places), asm.arange(count, room)
        goes_on = asm.shift(~is_start, 1, False)
        with asm.loop() as steps:
            steps.leave_unless(walk.size > 0)
            reached = self._edges.look_up(node, codes[place], missing=-1)
            is_alive = reached >= 0
            words = (is_alive & (reached < self._count)).positions()
            found[walk[words]] = reached[words]
            alive = (is_alive & goes_on[place]).positions()
            node.set(reached[alive])
            place.set(place[alive] + 1)
            walk.set(walk[alive])
        return found
