"""Lowering mutes the libraries that it calls, and lets the user's code and the plugins be heard."""

import logging
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitWarning
from lowerkit.logs import quiet
from lowerkit.plugin import Simulation, hookimpl
from toy import Scaler, simulate

X = torch.ones(3)


@pytest.fixture(autouse=True)
def _no_dumps(monkeypatch):
    monkeypatch.delenv("LOWERKIT_DUMP", raising=False)


def run_as_library(source):
    """Run the source as if it were a module of torch."""
    exec(compile(source, "/site-packages/torch/chatty.py", "exec"), {"logging": logging, "warnings": warnings})


def run_script(script, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)


def test_a_forward_prints_and_logs(capsys, caplog):
    def forward(x):
        print("to stdout")
        print("to stderr", file=sys.stderr)
        logging.getLogger("my.model").warning("to the log")
        return x * 2

    program = lowerkit.lower(Fn(forward), X, [Scaler()], verify=False)
    out, err = capsys.readouterr()
    assert (set(out.splitlines()), set(err.splitlines())) == ({"to stdout"}, {"to stderr"})
    assert set(caplog.messages) == {"to the log"}
    assert ops_on(program, "scaler") == ["mul"]


class Talkative(Scaler):
    @hookimpl
    def lowerkit_op_support(self, node):
        print("asked about", node.target)
        warnings.warn("this chip is slow", LowerkitWarning, stacklevel=1)
        return super().lowerkit_op_support(node)


def test_a_hook_prints_and_its_warning_is_issued_once(capsys):
    with pytest.warns(LowerkitWarning) as caught:
        program = lowerkit.lower(Fn(lambda x: (x * 2).sin()), X, [Talkative()], verify=False)
    assert [(str(entry.message), entry.filename) for entry in caught] == [("this chip is slow", __file__)]
    assert set(capsys.readouterr().out.splitlines()) == {"asked about aten.mul.Tensor", "asked about aten.sin.default"}
    assert (ops_on(program, "scaler"), ops_on(program, "portable")) == (["mul"], ["sin"])


def test_a_warning_that_the_user_made_an_error_does_not_pass_for_a_bug_in_the_hook():
    with warnings.catch_warnings(action="error"), pytest.raises(LowerkitWarning, match=r"^this chip is slow$"):
        lowerkit.lower(Fn(lambda x: x * 2), X, [Talkative()], verify=False)


def test_a_simulator_prints_from_the_worker_process(capsys):
    def load(blob):
        print("loading")
        simulation = simulate(blob)

        def run(inputs):
            print("running in", os.getpid(), file=sys.stderr)
            run_as_library("logging.getLogger('torch').error('noise')")
            return simulation.run(inputs)

        return Simulation(1, run)

    program = lowerkit.lower(Fn(lambda x: x * 2), X, [Scaler(load)])
    out, err = capsys.readouterr()
    [line] = set(err.splitlines())
    assert out == "loading\n"
    assert line.startswith("running in ") and line != f"running in {os.getpid()}"
    assert ops_on(program, "scaler") == ["mul"]


def test_the_last_words_of_a_simulator_that_crashes_get_through(capsys):
    def load(blob):
        print("last words")
        os._exit(1)

    with pytest.warns(LowerkitWarning, match="the process died"):
        program = lowerkit.lower(Fn(lambda x: x * 2), X, [Scaler(load)])
    assert set(capsys.readouterr().out.splitlines()) == {"last words"}
    assert ops_on(program, "portable") == ["mul"]


def test_a_plugin_is_heard_while_it_is_imported_though_logging_is_not_configured(tmp_path):
    (tmp_path / "loud-1.dist-info").mkdir()
    (tmp_path / "loud-1.dist-info/METADATA").write_text("Name: loud\nVersion: 1\n")
    (tmp_path / "loud-1.dist-info/entry_points.txt").write_text("[lowerkit]\nloud = loud:backend\n")
    (tmp_path / "loud.py").write_text(
        "import logging, toy\nprint('printed')\nlogging.getLogger('loud').warning('logged')\nbackend = toy.Toy()\n"
    )
    script = """if True:
        import logging, torch, lowerkit
        lowerkit.lower(torch.nn.ReLU(), torch.ones(3), ["loud"], verify=False)
        assert not logging.root.handlers
    """
    done = run_script(script, tmp_path)
    assert (done.stdout, done.stderr) == ("printed\n", "logged\n")


def test_only_the_user_may_configure_logging(tmp_path):
    script = """if True:
        import logging
        from lowerkit.logs import quiet
        library = lambda source: exec(compile(source, "/site-packages/executorch/chatty.py", "exec"))
        with quiet():
            library("logging.basicConfig(level=logging.WARNING); logging.warning('noise')")
            logging.basicConfig(level=logging.INFO, format="mine: %(message)s")
            logging.info("during")
        library("logging.info('after')")
    """
    assert run_script(script, tmp_path).stderr == "mine: during\nmine: after\n"


NOISE = """
logging.getLogger("any.name").error("logged")
warnings.warn("warned")
"""


def test_a_library_is_muted_even_in_nested_blocks(caplog, recwarn):
    with quiet(), quiet():
        run_as_library(NOISE)
        logging.getLogger("torch.mine").error("mine")
    assert (caplog.messages, recwarn.list) == (["mine"], [])


def test_nothing_is_muted_while_graphs_are_dumped(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("LOWERKIT_DUMP", str(tmp_path))
    with pytest.warns(UserWarning, match="warned"), quiet():
        run_as_library(NOISE)
    assert caplog.messages == ["logged"]


def test_blocks_that_overlap_in_two_threads_leave_the_settings_as_they_were():
    def read_settings():
        return logging.getLogRecordFactory(), logging.basicConfig, list(warnings.filters)

    before, first, second = read_settings(), quiet(), quiet()
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        other_thread.submit(second.__exit__, None, None, None).result()
    assert read_settings() == before


def test_lowerings_in_two_threads_take_turns():
    def forward(x):
        if not others:
            others.append(
                pool.submit(lowerkit.lower, Fn(lambda x: turns.append("second") or x * 2), X, [], verify=False)
            )
            wait(others, timeout=0.5)
        turns.append("first")
        return x * 2

    others, turns = [], []
    with ThreadPoolExecutor(1) as pool:
        lowerkit.lower(Fn(forward), X, [], verify=False)
        others[0].result()
    assert turns == sorted(turns) and set(turns) == {"first", "second"}
