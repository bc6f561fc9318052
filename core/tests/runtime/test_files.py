import os
import pickle
import pty
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn
from lowerkit import LowerkitError, files
from lowerkit.plugin import Simulation
from lowerkit.testing import assert_agrees
from toy import Scaler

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


def flipped(data, part):
    changed = bytearray(data)
    changed[data.rindex(part) + len(part) - 1] ^= 1
    return changed


WEIGHT = MODEL.bias.detach().numpy().tobytes()


@pytest.mark.parametrize("part", [WEIGHT, b'"shape": [2'], ids=["weight", "signature"])
def test_a_flipped_bit_is_refused(program, part):
    with pytest.raises(LowerkitError, match=r"the data is damaged.*checksum"):
        lowerkit.load(flipped(program.buffer, part))
    assert_agrees(lowerkit.load(program.buffer + bytes(9))(X), MODEL(X))  # A packager may pad the file.


def test_a_flipped_bit_beside_a_ptd_or_in_it_is_refused(program, tmp_path):
    program.save(pte := tmp_path / "m.pte", weights=(ptd := tmp_path / "m.ptd"))
    assert_agrees(lowerkit.load(pte, weights=ptd)(X), MODEL(X))
    with pytest.raises(LowerkitError, match="the data is damaged"):
        lowerkit.load(flipped(pte.read_bytes(), b'"shape": [2'), weights=ptd)
    ptd.write_bytes(flipped(ptd.read_bytes(), WEIGHT))
    with pytest.raises(LowerkitError, match=r"m\.ptd is damaged"):
        lowerkit.load(pte, weights=ptd)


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
    runner = lowerkit.load(Path(__file__).parents[1] / "released" / "format1.pte")
    assert runner(torch.ones(3, 2), scale=2.0)["total"].tolist() == [7, 7]
    assert runner(x=torch.ones(1, 2), scale=2.0)["total"].tolist() == [9, 9]


@pytest.mark.parametrize("threads", [0, "2", 1.5, True])
def test_threads_must_be_a_count(program, threads):
    with pytest.raises(LowerkitError, match="threads must be"):
        lowerkit.load(program.buffer, threads=threads)


SAVERS = {
    "save": (lambda program, path: program.save(path), lambda program: program.buffer),
    "to_html": (lambda program, path: program.report.to_html(path), lambda program: program.report.to_html().encode()),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_written_into_if_it_has_a_reader_and_never_replaced(program, tmp_path, saver, name):
    save, contents = SAVERS[saver]
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    with pytest.raises(LowerkitError, match="a pipe that nothing reads"):
        save(program, tmp_path / name)
    # While the test holds the writing end too, the reader does not take the pipe for finished.
    holder = os.open(pipe, os.O_RDWR)
    with pipe.open("rb") as reader, ThreadPoolExecutor() as pool:
        received = pool.submit(reader.read)
        try:
            save(program, tmp_path / name)
        finally:
            os.close(holder)
        assert received.result() == contents(program)
    assert pipe.is_fifo() and (tmp_path / "link").is_symlink()


def test_a_character_device_is_written_into():
    screen, terminal = pty.openpty()
    files.write({os.ttyname(terminal): b"text"})
    assert os.read(screen, 99) == b"text"
    os.close(screen)
    os.close(terminal)


def test_a_socket_is_refused_before_anything_is_written(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        with pytest.raises(LowerkitError, match="it is a socket"):
            program.save("model.pte", weights="socket")
    assert [path.is_socket() for path in tmp_path.iterdir()] == [True]


def test_standard_output_is_appended_to_even_if_it_is_a_plain_file(capfdbinary):
    os.write(1, b"before ")
    files.write({"/dev/fd/1": b"saved"})
    os.write(1, b" after")
    assert capfdbinary.readouterr().out == b"before saved after"


@pytest.mark.parametrize("other", ["./model.pte", "folder/../model.pte", "soft", "hard"])
def test_two_outputs_never_go_to_one_file(program, tmp_path, monkeypatch, other):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Path("model.pte").write_bytes(b"old")
    Path("soft").symlink_to("model.pte")
    Path("hard").hardlink_to("model.pte")
    with pytest.raises(LowerkitError, match="must be different files"):
        program.save("model.pte", weights=other)
    assert Path("model.pte").read_bytes() == b"old"


@pytest.mark.parametrize("name", ["loop", "null\0byte", "~no such user/model.pte"])
def test_a_path_that_leads_nowhere_is_refused(program, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    with pytest.raises(LowerkitError, match=r"^cannot "):
        program.save(name)


def test_a_save_keeps_links_and_permissions(program, tmp_path):
    (target := tmp_path / "model.pte").touch(0o600)
    (tmp_path / "link").symlink_to(target)
    program.save(tmp_path / "link")
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (program.buffer, 0o600)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "model.pte"]


def test_a_new_file_has_the_permissions_of_any_other(tmp_path):
    (tmp_path / "plain").touch()
    files.write({tmp_path / "saved": b""})
    assert (tmp_path / "saved").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_no_file_is_replaced_unless_all_are_written(tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        if os.fstat(descriptor).st_size > 3:
            raise OSError(28, "No space left on device")

    (path := tmp_path / "model.pte").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(LowerkitError, match=r"model\.ptd: No space"):
        files.write({path: b"new", tmp_path / "model.ptd": b"weights"})
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


STALLED_SAVE = """
import os, sys
from lowerkit import files
os.fsync = lambda descriptor: input("stalled\\n")
files.write({sys.argv[1]: b"new"})
"""


def test_a_killed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "model.pte").write_bytes(b"old")
    command = [sys.executable, "-c", STALLED_SAVE, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as saving:
        assert saving.stdout.readline() == b"stalled\n"
        saving.kill()
    assert path.read_bytes() == b"old"


def test_dumps_and_reproducers_go_where_they_were_asked_for_though_the_model_changes_folder(tmp_path, monkeypatch):
    def forward(x):
        os.chdir(tmp_path / "elsewhere")
        return x * 2

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWERKIT_DUMP", "graphs")
    wrong = Scaler(lambda blob: Simulation(1, lambda inputs: inputs))
    with pytest.warns(lowerkit.LowerkitWarning, match="taken off scaler"):
        lowerkit.lower(Fn(forward), X, [wrong], verify=lowerkit.Verify(reproducers="faults"))
    [reproducer] = (tmp_path / "faults").iterdir()
    assert_agrees(torch.export.load(reproducer).module()(X), X * 2)
    assert list((tmp_path / "graphs/forward").iterdir())
    assert not list((tmp_path / "elsewhere").iterdir())
