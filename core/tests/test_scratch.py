"""Large data lies in files of lowerkit's own, which do not outlive their use."""

import gc
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import lowerkit
from harness import ops_on, raising
from lowerkit import LowerkitError
from lowerkit.emit import container
from lowerkit.files import scratch
from lowerkit.ir.weights import move_to_disk
from toy import Scaler


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        return self.fc(x) * 2


def test_a_large_program_is_the_same_and_its_file_goes_with_it(empty_cache, monkeypatch, tmp_path):
    model, x = Scaled().eval(), torch.randn(2, 8)
    in_memory = lowerkit.lower(model, x, [Scaler()], verify=False).buffer
    monkeypatch.setattr(container, "_MOST_BYTES_IN_MEMORY", 0)
    program = lowerkit.lower(model, x, [Scaler()])
    [file] = (empty_cache / "scratch").iterdir()
    assert program.report.to_dict()["verification"]["status"] == "passed" and ops_on(program, "scaler") == ["mul"]
    assert type(program.buffer) is bytes and program.buffer == in_memory == file.read_bytes()
    torch.testing.assert_close(program(x), model(x))
    assert pickle.loads(pickle.dumps(program)).buffer == in_memory

    program.save(tmp_path / "whole.pte")
    program.save(tmp_path / "split.pte", weights=tmp_path / "split.ptd")
    assert (tmp_path / "whole.pte").read_bytes() == in_memory
    del program
    gc.collect()
    assert not list((empty_cache / "scratch").iterdir())


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_tensor_on_disk_has_its_values_and_leaves_no_name(empty_cache, is_transposed):
    data = torch.randn(1024, 1025).t() if is_transposed else torch.randn(1024, 1025)
    moved = move_to_disk(data)
    assert torch.equal(moved, data) and moved.stride() == data.stride() and moved.data_ptr() != data.data_ptr()
    assert not list((empty_cache / "scratch").iterdir())


def test_a_tensor_stays_in_memory_if_the_disk_is_full(empty_cache, monkeypatch):
    monkeypatch.setattr("tempfile.mkstemp", raising(OSError(28, "No space left on device")))
    data = torch.randn(1024, 1024)
    assert move_to_disk(data) is data


def test_the_files_of_a_process_that_has_ended_are_deleted_by_the_next(empty_cache):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    own = scratch.write([b"own"])
    abandoned = own.with_name(f"{scratch._name_host()}{ended.pid}-left")
    of_another_machine = own.with_name(f"lowerkit-scratch-elsewhere-process-{ended.pid}-left")
    abandoned.touch(), of_another_machine.touch()
    new = scratch.write([b"new"])
    assert set((empty_cache / "scratch").iterdir()) == {own, of_another_machine, new}


def test_a_full_disk_is_explained_and_leaves_nothing(empty_cache):
    def fill():
        yield b"some"
        raise OSError(28, "No space left on device")

    with pytest.raises(LowerkitError, match="scratch: No space left on device"):
        scratch.write(fill())
    assert not list((empty_cache / "scratch").iterdir())
