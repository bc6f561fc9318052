"""What the report says of the ways in which a device's runtime, or another host's, differs from this one."""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, check
from lowerkit import Method
from lowerkit.runtime import bridge, reading
from lowerkit.targets import portable
from lowerkit.upstream import runtime

X = torch.randn(3)


def counter(total):
    return Method(Fn(lambda m, x: m.total.add_(x) * 2, total=total), X)


def test_state_that_methods_share_is_warned_of():
    total = nn.Buffer(torch.zeros(3))
    reader = Method(Fn(lambda m: m.total * 1, total=total), ())
    methods = {"add": counter(total), "read": reader, "apart": counter(nn.Buffer(torch.zeros(3)))}
    report = lowerkit.lower(methods, backends=[], verify=False).report
    assert report.to_dict()["share_state"] == ["add", "read"]
    assert "WARNING: the methods add, read share state, so they run only from C++" in str(report)
    assert "share_memory_arenas" in str(report) and "Kotlin or Swift" in report.to_html()


def test_methods_that_each_have_their_own_state_are_not_warned_of():
    methods = {name: counter(nn.Buffer(torch.zeros(3))) for name in ("one", "other")}
    report = lowerkit.lower(methods, backends=[], verify=False).report
    assert "share" not in str(report) and report.to_dict()["share_state"] == []


def test_every_kernel_that_embedded_builds_lack_is_known():
    listed = re.findall(
        r"^- (?:op|func): ([\w:.]+)", (runtime.HOME / "kernels/portable/functions.yaml").read_text(), re.M
    )
    everywhere = {name if "::" in name else f"aten::{name}" for name in listed}
    built_in = {"aten::_local_scalar_dense", "aten::sym_numel", "aten::sym_size.int"}
    here = {name.rstrip(".") for name in runtime.kernels() if name.startswith("aten::")}
    assert here - everywhere - built_in == portable.OPTIMIZED_ONLY - everywhere  # A later release may add one.


def test_a_kernel_that_embedded_builds_lack_is_noted():
    long, short = (check(lambda x: torch.fft.rfft(x).abs(), (length,), backends=[]) for length in (1024, 16))
    assert "aten._fft_r2c.default needs ExecuTorch's optimized kernels" in str(long.report)
    assert not short.report.to_dict()["notes"]


def test_a_linear_layer_needs_only_the_portable_kernels():
    program = check(nn.Linear(4, 4), (2, 3, 4), backends=[])
    assert not reading.read(program.buffer, "").kernels & portable.OPTIMIZED_ONLY


@pytest.fixture
def like_windows(monkeypatch):
    """Its wheel of ExecuTorch 1.5 has no shared library of the runtime."""
    monkeypatch.setattr(runtime, "library", lambda: None)
    monkeypatch.setattr(runtime, "can_set_options", lambda _version: False)
    bridge.library.cache_clear()


def test_a_host_that_cannot_simulate_says_so(like_windows):
    with pytest.raises(lowerkit.LowerkitError, match=r"cannot be simulated on this host.*Use Linux"):
        bridge.library()


def test_a_host_whose_runtime_does_not_load_is_told_what_it_needs():
    script = "import sys, lowerkit; sys.modules['executorch.extension.pybindings._C'] = None; lowerkit.load(b'')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "LowerkitError: ExecuTorch's runtime does not load" in done.stderr and "macOS on Apple" in done.stderr


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with pytest.raises(lowerkit.LowerkitError, match=r"cannot write the program to .*No space.*TMPDIR"):
        lowerkit.lower(nn.ReLU(), X, [])
