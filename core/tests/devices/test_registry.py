"""A package adds a kind of device through the hook `lowerkit_devices`."""

from importlib import metadata

import pytest
import torch
from torch import nn

import lowerkit
from harness import Fn, ops_on
from lowerkit import LowerkitError, LowerkitWarning, plugin
from toy import Scaler

X = torch.arange(4.0)


class Desk(plugin.Device):
    """It runs programs in this process, and adds its argument to the results of those with a delegate."""

    cpu = plugin.Cpu("a desk's CPU", "", adds_in_float16=False)

    def __init__(self, offset):
        self.name, self.offset = f"desk:{offset}", float(offset)

    def run(self, program, calls, seconds):
        runner = lowerkit.Runner(program.pte, "the program", simulators=program.simulators)
        offset = self.offset if runner.contents.delegates else 0
        return [[y + offset for y in runner.call_flat(method, inputs)] for method, inputs in calls]

    def list_caveats(self, program):
        return ["A desk is no phone."]


@plugin.hookimpl
def lowerkit_devices():
    return [plugin.DeviceSpec("desk", Desk, ["OFFSET"])]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    entries, real = [metadata.EntryPoint("desk", __name__, "lowerkit.devices")], metadata.entry_points
    monkeypatch.setattr(
        metadata, "entry_points", lambda group: entries if group == "lowerkit.devices" else real(group=group)
    )
    return entries


def test_a_program_is_verified_on_it_and_the_hooks_are_given_it():
    given = []

    class Watching(Scaler):
        @plugin.hookimpl
        def lowerkit_op_support(self, node, device):
            given.append(device.name)
            return plugin.Claim((node,))

    report = lowerkit.lower(Fn(lambda x: x * 2), X, [Watching()], device=" Desk:0").report
    verification = report.to_dict()["verification"]
    assert (verification["status"], verification["device"], set(given)) == ("passed", "desk:0", {"desk:0"})
    assert "A desk is no phone." in str(report)


def test_an_op_that_is_wrong_on_it_is_demoted():
    with pytest.warns(LowerkitWarning, match="mul.* was taken off scaler"):
        program = lowerkit.lower(Fn(lambda x: x * 2), X, [Scaler()], device="desk:1")
    assert ops_on(program, "portable") == ["mul"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("desk:0", "desk:0 cannot profile a program"),
        ("desk:high", "the plugin of the device 'desk:high' raised ValueError"),
        (
            "table",
            r"The choices: host, emulated:cortex-a53, .*, ssh:\[USER@\]HOST\[:PORT\], adb:\[SERIAL\], desk:OFFSET$",
        ),
    ],
)
def test_what_it_cannot_do_is_named(name, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.lower(nn.ReLU(), X, [], verify=False).profile(X, device=name)


def test_a_broken_package_leaves_the_other_devices_working(installed):
    installed.append(metadata.EntryPoint("bad", "its_sdk_is_missing", "lowerkit.devices"))
    with pytest.warns(LowerkitWarning, match="the plugin 'bad' of lowerkit.devices is left out"):
        program = lowerkit.lower(nn.ReLU(), X, [], device="desk:0")
    assert program.report.to_dict()["verification"]["device"] == "desk:0"
