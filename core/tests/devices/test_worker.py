"""The process that verifies is never the reason why an op is blamed, and never outlives its parent."""

import ctypes
import importlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitError
from lowerkit.devices import retry
from lowerkit.devices.host import sandbox
from lowerkit.plugin import Simulation
from lowerkit.runtime.loaded import Loadable
from toy import Scaler, simulate

X = torch.ones(3)


def lower_with(simulator, **options):
    program = lowerkit.lower(Fn(lambda x: x * 2), X, [Scaler(simulator)], **options)
    assert ops_on(program, "scaler") == ["mul"]
    return program


@pytest.fixture(scope="module")
def run():
    """Return a function that runs a program in the worker, with the given simulator for its one op."""
    pte = lower_with(simulate, verify=False).buffer
    return lambda simulator: sandbox.run(Loadable(pte, None, {"ScalerBackend": simulator}), [("forward", [X])], 600)[0][
        0
    ].tolist()


def make_mortal(tally, signals):
    """Return a simulator whose process gets each of the signals in turn, in the middle of a call."""
    tally.write_text("")

    def double(inputs):
        deaths = len(tally.read_text())
        if deaths < len(signals):
            tally.write_text("x" * (deaths + 1))
            os.kill(os.getpid(), signals[deaths])
        return [inputs[0] * 2]

    return lambda blob: Simulation(1, double)


def test_no_op_is_demoted_for_a_worker_that_is_killed_and_then_crashes_once(tmp_path):
    program = lower_with(make_mortal(tmp_path / "deaths", [signal.SIGKILL, signal.SIGSEGV]))
    assert program.report.to_dict()["verification"]["status"] == "passed"
    assert (tmp_path / "deaths").read_text() == "xx"


@pytest.mark.slow
def test_a_worker_that_is_always_killed_is_an_error_and_no_fault_of_the_program(run, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_MOST_KILLS", 2)
    with pytest.raises(LowerkitError, match=r"killed from outside 2 times.*memory"):
        run(make_mortal(tmp_path / "deaths", [signal.SIGTERM, signal.SIGKILL]))


@pytest.mark.slow
def test_a_worker_that_is_killed_while_it_starts_is_replaced(run):
    sandbox.stop()
    threading.Timer(0.1, sandbox.start().process.kill).start()
    assert run(simulate) == [2, 2, 2]


@pytest.mark.slow
def test_an_error_counts_only_in_a_fresh_worker(run):
    def spoil_the_process(blob):
        import toy

        if hasattr(toy, "spoiled"):
            raise RuntimeError("an earlier job left this behind")
        toy.spoiled = True
        return simulate(blob)

    assert run(spoil_the_process) == run(spoil_the_process) == [2, 2, 2]


@pytest.mark.slow
def test_the_worker_outlives_the_thread_that_started_it(run):
    sandbox.stop()
    thread = threading.Thread(target=sandbox.start)
    thread.start()
    thread.join()
    process = sandbox.start().process
    assert run(simulate) == [2, 2, 2]
    assert sandbox.start().process is process


def test_each_job_has_the_present_folder_variables_and_temporary_folder(run, tmp_path, monkeypatch):
    def check_surroundings(blob):
        assert Path("here").read_text() == os.environ["FACTOR"]
        tempfile.TemporaryFile().close()
        return Simulation(1, lambda inputs: [inputs[0] * int(os.environ["FACTOR"])])

    process = sandbox.start().process
    for factor in (3, 4):
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder, monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("FACTOR", str(factor))
            patch.setattr(tempfile, "tempdir", folder)
            Path("here").write_text(str(factor))
            assert run(check_surroundings) == [factor] * 3
    assert sandbox.start().process is process


def test_lowering_works_once_its_folder_is_gone(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert lower_with(simulate).report.to_dict()["verification"]["status"] == "passed"


@pytest.mark.slow
def test_the_worker_has_the_parents_version_of_a_module(run, tmp_path, monkeypatch):
    source = "import lowerkit.plugin as p\ndef load(blob): return p.Simulation(1, lambda inputs: [inputs[0] * {}])"
    for factor in (3, 4):
        (folder := tmp_path / str(factor)).mkdir()
        (folder / "my_simulator.py").write_text(source.format(factor))
        with monkeypatch.context() as patch:  # The folder is off the search path again by the time of the job.
            patch.syspath_prepend(folder)
            module = importlib.import_module("my_simulator")
        assert run(module.load) == [factor] * 3
        del sys.modules["my_simulator"]


def test_a_simulator_that_cannot_reach_the_worker_is_no_fault_of_the_program(run):
    lock = threading.Lock()
    with pytest.raises(LowerkitError, match=r"cannot send a simulator.*lock"):
        run(lambda blob: lock)


def hang_in_native_code(pipe):
    """Verify for ever, with a fork beside. The worker holds the pipe open, and tells when it is about to hang."""

    def hang(inputs):
        os.write(os.open(pipe, os.O_WRONLY), b"!")
        ctypes.PyDLL(None).sleep(600)  # A PyDLL keeps the interpreter's lock, so no thread can run.

    sandbox.start()
    if not os.fork():  # This is like a DataLoader's process, and lives until the test closes its standard input.
        os.read(0, 1)
        os._exit(0)
    lower_with(lambda blob: Simulation(1, hang))


@pytest.mark.parametrize(("kill", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGKILL)])
@pytest.mark.slow
def test_a_killed_lowering_leaves_no_worker_and_no_file(tmp_path, kill, number):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    script = f"import runpy; runpy.run_path({__file__!r})['hang_in_native_code']({str(pipe)!r})"
    variables = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True) as lowering:
        try:
            assert select.select([reader], [], [], 600)[0] and os.read(reader, 1) == b"!"
            [program] = tmp_path.glob("lowerkit-*")
        finally:
            kill(lowering.pid, number)
        assert select.select([reader], [], [], 300)[0] and os.read(reader, 1) == b""
        deadline = time.monotonic() + 300
        while program.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
    os.close(reader)
