"""A lowering that cannot fit is refused before it starts, and a large one says what it will take."""

import logging
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lowerkit
from lowerkit import LowerkitError, Method, Quantize
from lowerkit.driver import resources
from lowerkit.protocols import Lowerable, Scripted

BILLION = 10**9


class Large(Scripted):
    """It has a billion weights and 400 MB of state, which take no memory. Calling it ends the lowering."""

    tokens_in_script = 1024

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16).expand(BILLION), requires_grad=False)
        self.register_buffer("cache", torch.zeros(1).expand(BILLION // 10))

    def write_script(self, is_taken):
        raise NotImplementedError


class Task(Lowerable):
    def list_methods(self):
        return [Method(Large())]

    def plan(self, given, verify):
        raise LowerkitError("the work has started")


@pytest.fixture
def machine(monkeypatch):
    def give(memory_gb, available_gb, disk_gb):
        memory = SimpleNamespace(total=memory_gb * BILLION, available=available_gb * BILLION)
        monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=disk_gb * BILLION))
        monkeypatch.setattr(resources, "_measure_own_memory", lambda: 0)
        monkeypatch.setattr(resources, "_CGROUP_LIMITS", ())

    return give


def estimate(*methods, is_verifying=True):
    return resources.estimate_needs(methods, is_verifying=is_verifying)


def test_fewer_bits_and_no_verification_take_less_and_a_shared_module_counts_once():
    model = Large()
    in_float, in_int8 = estimate(Method(model)), estimate(Method(model, quantize="int8-dynamic"))
    nearest = Method(model, quantize=Quantize("int4", rounding="nearest"))
    assert in_float.disk_bytes == 4.4 * BILLION
    assert in_float.memory_bytes > in_int8.memory_bytes > estimate(nearest).memory_bytes
    assert estimate(nearest).memory_bytes > estimate(nearest, is_verifying=False).memory_bytes
    assert estimate(Method(model, quantize="int4")).flops > estimate(nearest).flops > 0
    assert estimate(nearest, nearest) == estimate(nearest)
    assert estimate(Method(nn.Linear(8, 8)), Method(nn.LazyLinear(8))) is None


@pytest.mark.parametrize("model", [Task(), Large(), {"forward": Method(Large()), "size": 3}], ids=type)
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, 4, 100), r"GB more memory, and this machine has at most 4\.0 GB"),
        ((16, 16, 3), r"about 4\.4 GB of disk in .*, where 3\.0 GB are free"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(machine, model, sizes, message):
    machine(*sizes)
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(model)


def test_a_containers_limit_counts(machine, monkeypatch, tmp_path):
    machine(64, 64, 100)
    (tmp_path / "none").write_text("max\n"), (tmp_path / "limit").write_text(f"{2 * BILLION}\n")
    monkeypatch.setattr(resources, "_CGROUP_LIMITS", [tmp_path / name for name in ("absent", "none", "limit")])
    with pytest.raises(LowerkitError, match=r"has at most 2\.0 GB"):
        lowerkit.lower(Task())


@pytest.mark.parametrize(("available_gb", "will_swap"), [(16, False), (1, True)])
def test_what_fits_is_announced(machine, caplog, available_gb, will_swap):
    machine(16, available_gb, 100)
    with caplog.at_level(logging.INFO, "lowerkit"), pytest.raises(LowerkitError, match="the work has started"):
        lowerkit.lower(Task(), backends=[], quantize="int4")
    [message] = caplog.messages
    assert "more memory and 2.0 GB of disk, and roughly" in message and ("will swap" in message) == will_swap
