"""Weights in a .ptd file."""

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit.testing import assert_agrees

IDS = torch.tensor([[3, 1, 4]])


def saved(folder):
    model = Fn(
        lambda m, ids: m.head(m.table(ids)) + m.seen.add_(1), table=nn.Embedding(512, 64), head=nn.Linear(64, 512)
    )
    model.head.weight, model.seen = model.table.weight, nn.Buffer(torch.ones(1))
    folder.mkdir(exist_ok=True)
    lowerkit.lower(model.eval(), IDS).save(folder / "model.pte", weights=folder / "model.ptd")
    return model, folder / "model.pte", folder / "model.ptd"


def test_the_weights_of_delegates_and_kernels_go_there_once(tmp_path):
    model, pte, ptd = saved(tmp_path)
    assert pte.stat().st_size < 8000
    assert 1 < ptd.stat().st_size / model.table.weight.nbytes < 1.05
    runner = lowerkit.load(pte, weights=ptd)
    for _ in range(2):
        assert_agrees(runner(IDS), model(IDS))


def test_missing_damaged_and_foreign_weights_are_named(tmp_path):
    (_, pte, ptd), (_, _, other) = saved(tmp_path), saved(tmp_path / "other")
    ptd.write_bytes(ptd.read_bytes()[:-9])
    faults = {
        None: "in a .ptd",
        ptd: "truncated",
        other: "another program",
        pte: "not a file of weights",
        "x": "cannot read",
    }
    for weights, message in faults.items():
        with pytest.raises(lowerkit.LowerkitError, match=message):
            lowerkit.load(pte, weights=weights)


def test_if_one_file_cannot_be_written_neither_is(tmp_path):
    with pytest.raises(lowerkit.LowerkitError, match="cannot save"):
        lowerkit.lower(nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "a.pte", weights=tmp_path / "no" / "a.ptd")
    assert not list(tmp_path.iterdir())
