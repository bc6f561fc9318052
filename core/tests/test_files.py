import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit import LowerkitError
from lowerkit.testing import assert_agrees

X, MODEL = torch.randn(2, 64), nn.Linear(64, 64)


@pytest.fixture(scope="module")
def program():
    return lowerkit.lower(MODEL, X, [], verify=False)


def test_a_runner_outlives_its_file(program, tmp_path):
    program.save(path := tmp_path / "a model.pte")
    runner = lowerkit.load(str(path))
    path.write_bytes(bytes(len(program.buffer)))
    assert_agrees(runner(X), MODEL(X))


def test_a_program_can_be_pickled_after_it_has_run(program):
    assert_agrees(program(X), pickle.loads(pickle.dumps(program))(X))


def test_a_failed_save_keeps_the_old_file_and_leaves_nothing_else(program, tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.pte").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LowerkitError, match=r"model\.pte: No space"):
        program.save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("model.pte", b"old")]


@pytest.mark.parametrize("where", ["absent/model.pte", "."])
def test_saving_to_no_place_names_it(program, tmp_path, where):
    with pytest.raises(LowerkitError, match="cannot save"):
        program.save(tmp_path / where)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"PK\x03\x04" + bytes(100), "not an ExecuTorch program"),
        (lambda data: data[:20], "damaged or truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:64] + b"\xff" * 400 + data[464:], "damaged"),
        (lambda data: data.replace(b'"version": 1', b'"version": 9'), "newer lowerkit"),
    ],
)
def test_a_bad_file_is_named(program, tmp_path, spoil, message):
    (path := tmp_path / "model.pte").write_bytes(spoil(program.buffer))
    with pytest.raises(LowerkitError, match=rf"model\.pte .*{message}"):
        lowerkit.load(path)


def test_a_missing_file_is_named():
    with pytest.raises(LowerkitError, match=r"absent\.pte: No such file"):
        lowerkit.load("absent.pte")


def test_a_file_from_executorch_itself_loads_with_flat_inputs():
    from executorch.exir import to_edge_transform_and_lower

    shapes = (({0: torch.export.Dim("n", max=4)}, None),)
    exported = torch.export.export(Fn(lambda x, n: (x * n, x.sum())), (X, 3), dynamic_shapes=shapes)
    runner = lowerkit.load(to_edge_transform_and_lower(exported).to_executorch().buffer)
    assert_agrees(runner(X[:1], 3), (X[:1] * 3, X[:1].sum()))
    with pytest.raises(LowerkitError, match="size 5 in dimension 0"):
        runner(torch.randn(5, 64), 3)


def test_the_bare_runtime_runs_the_file(program):
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(program.buffer)
    assert loaded.method_names == {"forward"}
    assert_agrees(loaded.load_method("forward").execute([X]), [MODEL(X)])


def test_format_1_still_opens():
    """Written by lowerkit 0.1: a running total of `x * scale`, with a dynamic batch and a dict for its output."""
    runner = lowerkit.load(Path(__file__).with_name("released") / "format1.pte")
    assert runner(torch.ones(3, 2), scale=2.0)["total"].tolist() == [7, 7]
    assert runner(x=torch.ones(1, 2), scale=2.0)["total"].tolist() == [9, 9]


@pytest.mark.parametrize("threads", [0, "2", 1.5, True])
def test_threads_must_be_a_count(program, threads):
    with pytest.raises(LowerkitError, match="threads must be"):
        lowerkit.load(program.buffer, threads=threads)


def test_a_report_of_version_1_still_opens():
    stored = json.loads((Path(__file__).parent / "released/report1.json").read_text(encoding="utf-8"))
    report = lowerkit.Report(stored)
    assert report.to_dict() == stored
    assert str(report).startswith("Verified") and "<h1>Verified" in report.to_html()
    assert report.check(max_bytes=stored["size_bytes"], min_sqnr=10) is None
