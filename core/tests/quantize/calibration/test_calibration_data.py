"""How calibration data is kept, how it is sampled, and when it is too little."""

import itertools

import pytest
import torch

from lowerkit import LowerkitError
from lowerkit.quantize.calibration import store
from lowerkit.quantize.calibration.batches import Batches, find_positions, spread_out
from lowerkit.quantize.calibration.variety import describe_if_too_few
from lowerkit.runtime.signature.signature import Signature, Slot


def signature(*slots, stateful=False):
    names = [slot.name for slot in slots]
    return Signature(dict.fromkeys(names), names, slots, None, stateful=stateful)


ROWS = signature(Slot("x", "float32", [4]))


def test_a_sample_has_each_part_of_sorted_data_and_each_kind_that_takes_turns():
    places = spread_out(320, 16)
    assert [place // 20 for place in places] == list(range(16))
    assert {place % 2 for place in places} == {0, 1}
    assert spread_out(3, 8) == [0, 1, 2] and spread_out(0, 8) == []


def test_every_sample_keeps_the_hardest_batches():
    batches = Batches.of([[torch.zeros(4)]] * 300).sample(16).with_hardest([7, 299])
    assert {7, 299} < set(batches.sample(2).places) and len(batches.sample(2)) <= 4


def test_a_sample_enters_no_text_in_the_middle():
    cached = signature(Slot("ids", "int64", [2]), Slot("where", "int64", [2]), stateful=True)
    texts = [[torch.randint(50, (2,)), places] for _ in range(10) for places in torch.arange(8).split(2)]
    batches = Batches.of(texts, find_positions(texts, cached))
    held_out = batches.sample(7)
    assert max(held_out.places) >= 20
    for selection in (held_out, batches.without(held_out), batches.sample(1).with_hardest([38])):
        assert all(place % 4 == 0 or place - 1 in selection.places for place in selection.places)
    assert {place // 4 for place in held_out.places}.isdisjoint(
        place // 4 for place in batches.without(held_out).places
    )


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        ([[0, 1, 2], [3], [4], [0, 1], [2, 3], [1]], True),
        ([0, 1, 2, 0, 1], True),
        ([0, 160, 320, 0, 160], True),
        ([[0], [17], [42], [5], [9]], False),
        ([[0, 0], [1, 1], [0, 0]], False),
        ([4, 4, 4], False),
    ],
    ids=["positions", "steps", "offsets", "single tokens", "flags", "a constant"],
)
@pytest.mark.parametrize("name", ["position", "n"])
def test_positions_are_known_by_their_values_whatever_their_name(values, counts, name):
    slots = Slot("x", "float32", [4]), Slot(name, "int64")
    calls = [[torch.zeros(4), torch.tensor(one)] for one in values]
    assert find_positions(calls, signature(*slots, stateful=True)) == (1 if counts else None)
    assert find_positions(calls, signature(*slots)) is None


def test_batches_beyond_the_memory_for_them_come_back_from_a_file(monkeypatch):
    monkeypatch.setattr(store, "_MOST_BYTES_IN_MEMORY", 40)
    data, buffer = torch.randn(6, 4), torch.empty(4)
    kept = store.read_calibration((buffer.copy_(row) for row in data), ROWS)
    assert sum(isinstance(entry, slice) for entry in kept._entries) == 4
    assert torch.equal(torch.stack([kept[place][0] for place in reversed(range(6))]), data.flip(0))


@pytest.mark.parametrize("limit", ["_MOST_BATCHES", "_MOST_BYTES"])
def test_data_that_never_ends_is_refused(limit, monkeypatch):
    monkeypatch.setattr(store, limit, 100)
    with pytest.raises(LowerkitError, match="may never end"):
        store.read_calibration(itertools.repeat(torch.ones(4)), ROWS)


A, B = torch.arange(24.0).view(2, 4, 3)


@pytest.mark.parametrize(
    ("batches", "amount"),
    [
        ([[A], [B]], ""),
        ([[row] for row in A], ""),
        ([[torch.ones(4, 3), torch.tensor([step, 0])] for step in range(1, 5)], ""),
        ([[A], [A.clone()], [A * 0]], "one example"),
        ([[A[:1].expand(4, 3)], [B[:1].expand(4, 3)]], "2 rows of data"),
        ([[torch.full((2, 5), token), torch.ones(2, 5)] for token in range(9)], "constant inputs, such as zeros"),
    ],
)
def test_only_inputs_that_differ_count(batches, amount):
    assert describe_if_too_few(batches) == amount
