"""`device="ssh:..."`, against an sshd on loopback."""

import getpass
import shutil
import signal
import socket

import pytest
import torch
from torch import nn

import lowerkit
from board import SSHD, serve
from harness import Fn
from lowerkit import LowerkitError
from lowerkit.devices import toolchain
from lowerkit.devices.link import Link
from lowerkit.devices.ssh import Board

pytestmark = pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="OpenSSH is not installed")
MODEL, X = nn.Sequential(nn.Linear(8, 4), nn.Tanh()).eval(), torch.randn(2, 8)


@pytest.fixture(scope="module")
def running_board(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("board"), has_compiler=False) as board:
        yield board


@pytest.fixture
def board(running_board, monkeypatch):
    monkeypatch.setenv("PATH", running_board.search_path)
    return running_board


def lower(device="ssh:board"):
    return lowerkit.lower(MODEL, X, [], device=device)


def before_each_call(monkeypatch, action):
    real = Link.call
    monkeypatch.setattr(Link, "call", lambda *arguments: (action(), real(*arguments))[1])


def assert_only_the_runner_is_on(board):
    [folder, runner] = board.files
    assert (folder, runner.rpartition("-")[0]) == ("cache/lowerkit", f"cache/lowerkit/{toolchain.name_runner()}")


def test_a_board_verifies_and_gives_real_times_and_keeps_only_the_runner(board):
    program = lower()
    verification = program.report.to_dict()["verification"]
    assert (verification["status"], verification["device"]) == ("passed", "ssh:board")
    assert "on ssh:board" in str(program.report)
    profile = program.profile(X, device="ssh:board")
    facts = profile.to_dict()
    assert min(profile.latency_ms, facts["load_ms"], *(step["ms"] for step in facts["steps"])) > 0
    assert "Latency of forward on ssh:board" in str(profile) and "Peak memory" in str(profile)
    assert_only_the_runner_is_on(board)


def test_peak_memory_is_that_of_the_program(board):
    x = torch.ones(4_000_000)
    peak = lowerkit.lower(nn.Tanh(), x, [], verify=False).profile(x, device="ssh:board").to_dict()["peak_memory_bytes"]
    assert 2.9 * x.nbytes < peak < 3.3 * x.nbytes  # The app's input, the program's copy of it, and the output.


@pytest.mark.slow
def test_a_board_with_a_compiler_builds_its_own_runner(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(toolchain, "build_runner", None)
    with serve(tmp_path, has_compiler=True) as board:
        monkeypatch.setenv("PATH", board.search_path)
        assert lower().report.to_dict()["verification"]["status"] == "passed"
        assert_only_the_runner_is_on(board)


def test_a_system_of_32_bits_is_named(tmp_path, monkeypatch):
    with serve(tmp_path, has_compiler=False) as board:
        (tmp_path / "tools/getconf").write_text("#!/bin/sh\necho 32\n")
        (tmp_path / "tools/getconf").chmod(0o755)
        monkeypatch.setenv("PATH", board.search_path)
        with pytest.raises(LowerkitError, match="runs a 32-bit system on a 64-bit kernel"):
            lower()


def test_a_user_and_a_port_may_be_given(board):
    name = f"ssh:{getpass.getuser()}@127.0.0.1:{board.port}"
    assert lower(name).report.to_dict()["verification"]["device"] == name


def test_a_damaged_runner_is_replaced(board):
    lower()
    [library] = board.folder.glob("board/cache/lowerkit/*/lib/libexecutorch.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert lower().report.to_dict()["verification"]["status"] == "passed"


def test_a_board_that_does_not_answer_is_named_before_the_model_is_exported(board):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        name = f"ssh:127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(LowerkitError, match=f"cannot connect to {name}: .*refused"):
            lowerkit.lower(Fn(lambda x: 1 / 0), X, [], device=name)


@pytest.mark.parametrize("calls_before", [0, 2], ids=["on the example", "on derived inputs"])
def test_a_lost_connection_is_an_error_and_demotes_nothing(board, monkeypatch, calls_before):
    calls = iter(range(calls_before, -100, -1))
    before_each_call(monkeypatch, lambda: next(calls) or board.signal_sessions(signal.SIGKILL))
    with pytest.raises(LowerkitError, match="lost the connection to ssh:board"):
        lower()
    assert_only_the_runner_is_on(board)


def test_a_runner_that_is_killed_is_an_error_and_demotes_nothing(board, monkeypatch):
    before_each_call(monkeypatch, lambda: board.signal_runners(signal.SIGKILL))
    with pytest.raises(LowerkitError, match="on ssh:board was killed from outside"):
        lower()


def test_a_runner_that_is_killed_and_then_crashes_once_is_replaced(board, monkeypatch):
    signals = [signal.SIGSEGV, signal.SIGKILL]
    before_each_call(monkeypatch, lambda: signals and board.signal_runners(signals.pop()))
    verification = lower().report.to_dict()["verification"]
    assert (verification["status"], verification["demoted"], signals) == ("passed", [], [])


def test_a_crash_on_the_board_is_told_from_a_lost_connection(board, monkeypatch):
    before_each_call(monkeypatch, lambda: board.signal_runners(signal.SIGSEGV))
    with pytest.raises(LowerkitError, match=r"the process died \(Segmentation fault\)"):
        lower()


@pytest.mark.parametrize(
    "address",
    ["", "-oProxyCommand=x", "-x@board", "me@-v", "a b", "a;b", "$(x)", "`x`@board", "a\nb", "a:0", "a:70000", "::1"],
)
def test_an_address_that_could_be_a_flag_or_a_shell_word_is_refused(address, monkeypatch):
    monkeypatch.setattr(Board, "connect", None)
    with pytest.raises(LowerkitError, match="is no address of a board"):
        lower(f"ssh:{address}")


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("Pi.local", ["--", "Pi.local"]),
        ("me@corp.example@my_board-2:22", ["-l", "me@corp.example", "-p", "22", "--", "my_board-2"]),
        ("[::1]:2222", ["-p", "2222", "--", "::1"]),
    ],
)
def test_the_parts_of_an_address_are_words_of_their_own(address, words):
    assert Board(address)._make_command("true")[-len(words) - 1 : -1] == words


def test_without_ssh_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(LowerkitError, match="apt-get install openssh-client"):
        lower()
