"""Finds the device that `device=` names. lowerkit's own kinds come through the same hook as those of a package."""

from contextlib import closing
from typing import Any

from lowerkit.devices.adb import Phone
from lowerkit.devices.device import HOST, Device, DeviceSpec
from lowerkit.devices.emulated import CORES, Emulated
from lowerkit.devices.host.older_host import open_host
from lowerkit.devices.ssh import Board
from lowerkit.errors import LowerkitError, blamed_on
from lowerkit.runtime.extensions import collect, hookimpl, hookspec

ENTRY_POINT_GROUP = "lowerkit.devices"


@hookspec
def lowerkit_devices() -> list[DeviceSpec]:  # type: ignore[empty-body]
    """Return the kinds of device that the package offers."""


class _BuiltInDevices:
    def __init__(self, wheel: str | None) -> None:
        self._wheel = wheel

    @hookimpl
    def lowerkit_devices(self) -> list[DeviceSpec]:
        return [
            DeviceSpec(HOST, lambda _: open_host(self._wheel)),
            DeviceSpec("emulated", Emulated, list(CORES)),
            DeviceSpec("ssh", Board, ["[USER@]HOST[:PORT]"]),
            DeviceSpec("adb", Phone, ["[SERIAL]"]),
        ]


def open_device(name: Any, wheel: str | None = None) -> "closing[Device]":
    """Return the device of that name, for a `with` block. Nothing is started or contacted until it is used.

    If `wheel` is an older version of ExecuTorch than the installed one, this host verifies programs on that.
    """
    if name is None:  # Most lowerings name none, and need not import the packages that offer devices.
        return closing(open_host(wheel))
    specs = collect(lowerkit_devices, _BuiltInDevices(wheel), ENTRY_POINT_GROUP).values()
    kind, _, argument = name.strip().partition(":") if isinstance(name, str) else ("", "", "")
    for spec in specs:
        if spec.name.lower() == kind.lower() and (spec.arguments or not argument):
            with blamed_on(f"the plugin of the device {name!r}"):
                return closing(spec.open(argument))
    choices = [f"{spec.name}:{form}".rstrip(":") for spec in specs for form in spec.arguments or [""]]
    raise LowerkitError(f"no device {name!r}. It says where the program runs. The choices: {', '.join(choices)}")
