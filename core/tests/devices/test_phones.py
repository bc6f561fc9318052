"""`device="adb:..."`, against Debian's adbd in a network namespace of its own."""

import shutil
import signal
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lowerkit
from harness import Fn
from lowerkit import LowerkitError
from lowerkit.cli.main import main
from lowerkit.devices import toolchain
from lowerkit.devices.emulated import find_qemu
from lowerkit.devices.link import Link
from phone import PHONE_PORT, SERIAL

MODEL, X = nn.Sequential(nn.Linear(8, 4), nn.Tanh()).eval(), torch.randn(2, 8)
OTHER_SERIAL = f"127.0.0.2:{PHONE_PORT}"
REMARK = "the Linux build of ExecuTorch's runtime on the phone's CPU"


def lower(device="adb:", model=MODEL):
    return lowerkit.lower(model, X, [], device=device)


def status(program):
    return program.report.to_dict()["verification"]["status"]


def before_each_call(monkeypatch, action):
    real = Link.call
    monkeypatch.setattr(Link, "call", lambda *arguments: (action(), real(*arguments))[1])


def assert_only_the_runner_is_on(phone):
    assert phone.files == ["lowerkit", f"lowerkit/{toolchain.name_runner()}-x86_64"]


@pytest.fixture
def fake_adb(tmp_path, monkeypatch):
    """This adb lists what it is told to, and notes each command. Debian's adbd cannot be in most states."""

    def install(listing, shell="exit 1"):
        script = f'echo "$@" >> {tmp_path}/commands\n[ "$1" = devices ] || {{ {shell}; exit; }}\nprintf "{listing}"'
        (tmp_path / "adb").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "adb").chmod(0o755)
        return tmp_path / "commands"

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    monkeypatch.delenv("ANDROID_HOME", raising=False)
    return install


def test_a_phone_verifies_and_keeps_only_the_runner(phone):
    program = lower(f"adb:{SERIAL}")
    assert (status(program), program.report.to_dict()["verification"]["device"]) == ("passed", f"adb:{SERIAL}")
    assert REMARK in str(program.report)
    assert_only_the_runner_is_on(phone)


def test_every_byte_arrives_as_it_was_sent(phone):
    """A terminal would change line ends, and adb would hang up at a tilde and a dot after one."""
    x = torch.tensor([*range(256), *b"\r\n~.\n~.\r~."], dtype=torch.uint8)
    assert status(lowerkit.lower(Fn(lambda x: x.flip(0)), x, [], device="adb:")) == "passed"


def test_bench_gives_latency_load_time_and_memory_and_says_what_ran(phone, tmp_path):
    lower(None).save(path := tmp_path / "model.pte")
    shown = CliRunner().invoke(main, ["bench", str(path), "--device", "adb:", "--threads", "2"]).output
    assert all(part in shown for part in ("Latency of forward on adb:", "Load: ", "Peak memory: ", REMARK))
    assert_only_the_runner_is_on(phone)


def test_a_damaged_runner_is_replaced_and_an_older_one_is_removed(phone):
    lower()
    [library] = phone.folder.glob("root/data/local/tmp/lowerkit/*/lib/libexecutorch.so")
    library.write_bytes(library.read_bytes()[:1000])
    library.parents[1].with_name("runner-older").mkdir()
    assert status(lower()) == "passed"
    assert_only_the_runner_is_on(phone)


def test_no_phone_is_named_before_the_model_is_exported(phone):
    phone.unplug()
    with pytest.raises(LowerkitError, match="adb finds none"):
        lower(model=Fn(lambda x: 1 / 0))


def test_one_of_several_phones_must_be_named(phone, monkeypatch):
    phone.plug_in(OTHER_SERIAL)
    with pytest.raises(LowerkitError, match=f"several phones are attached. The choices: .*adb:{OTHER_SERIAL}"):
        lower()
    assert status(lower(f"adb:{OTHER_SERIAL}")) == "passed"
    monkeypatch.setenv("ANDROID_SERIAL", SERIAL)
    assert status(lower()) == "passed"


@pytest.mark.parametrize("calls_before", [0, 2], ids=["on the example", "on derived inputs"])
def test_a_pulled_cable_is_an_error_and_demotes_nothing(phone, monkeypatch, calls_before):
    calls = iter(range(calls_before, -100, -1))
    before_each_call(monkeypatch, lambda: next(calls) or phone.unplug())
    with pytest.raises(LowerkitError, match="lost the connection to adb:"):
        lower()
    assert_only_the_runner_is_on(phone)


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGSEGV, r"the process died \(Segmentation fault\)"), (signal.SIGKILL, "was killed from outside")],
)
def test_a_crash_and_a_kill_are_told_from_a_pulled_cable(phone, monkeypatch, number, message):
    before_each_call(monkeypatch, lambda: phone.signal_runners(number))
    with pytest.raises(LowerkitError, match=message):
        lower()


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ("unauthorized", "allow USB debugging"),
        ("offline", "Plug it in again"),
        ("no permissions (missing udev rules?); see [a page]", "Give your user access"),
        ("recovery", "Wait until Android has started"),
    ],
)
def test_a_phone_that_is_not_ready_gets_advice(fake_adb, state, advice):
    fake_adb(rf"List of devices attached\nR5CT1\t{state}\n\n")
    with pytest.raises(LowerkitError, match=f"the phone R5CT1 as .*{advice}"):
        lower("adb:r5ct1")


@pytest.mark.parametrize("serial", ["-H", "--one-device=x", "a b", "a;b", "$(x)", "a\nb", "model:Pixel"])
def test_a_serial_that_adb_has_not_listed_never_reaches_it(fake_adb, serial):
    commands = fake_adb(r"R5CT1\tdevice\n")
    with pytest.raises(LowerkitError, match=r"no phone has the serial .*\. The choices: adb:R5CT1"):
        lower(f"adb:{serial}")
    assert commands.read_text() == "devices\n"


def test_a_phone_of_32_bits_is_named(fake_adb):
    fake_adb(r"R5CT1\tdevice\n", shell="echo armv7l")
    with pytest.raises(LowerkitError, match=r"runs on armv7l, .* only for a 64-bit system"):
        lower()


def test_adb_is_also_looked_for_in_the_sdk(fake_adb, tmp_path, monkeypatch):
    with pytest.raises(LowerkitError, match="apt-get install adb"):
        lower()
    fake_adb("")
    (tmp_path / "platform-tools").mkdir()
    shutil.move(tmp_path / "adb", tmp_path / "platform-tools")
    monkeypatch.setenv("ANDROID_HOME", str(tmp_path))
    with pytest.raises(LowerkitError, match="adb finds none"):
        lower()


@pytest.mark.usefixtures("emulator")
def test_the_runner_for_arm_starts_with_nothing_but_what_it_brings(tmp_path):
    """QEMU is given an empty folder for the system's libraries, as Android has none of glibc's."""
    bundle = toolchain.bundle_runner("aarch64")
    loader = [bundle / "lib" / toolchain.LOADERS["aarch64"], "--library-path", bundle / "lib"]
    with closing(Link([find_qemu(), "-L", tmp_path, *loader, bundle / "runner", tmp_path])) as link:
        assert "aten::tanh.out" in link.kernels
