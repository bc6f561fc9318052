"""Reads `device=`."""

from contextlib import closing
from typing import Any

from lowerkit.devices.device import HOST, Device
from lowerkit.devices.emulated import CORES, Emulated
from lowerkit.devices.host.host import Host
from lowerkit.devices.ssh import Board
from lowerkit.errors import LowerkitError, one_of


def open_device(name: Any) -> "closing[Device]":
    """Return the device of that name, for a `with` block. Nothing is started or contacted until it is used."""
    if name is None:
        return closing(Host())
    kind, _, rest = name.strip().partition(":") if isinstance(name, str) else ("", "", "")
    if kind.lower() == HOST and not rest:
        return closing(Host())
    if kind.lower() == "emulated":
        return closing(Emulated(one_of("emulated core", rest, CORES)))
    if kind.lower() == "ssh":
        return closing(Board(rest.removeprefix("//")))
    choices = ", ".join([HOST, *(f"emulated:{core}" for core in CORES), "ssh:[USER@]HOST[:PORT]"])
    raise LowerkitError(f"no device {name!r}. It says where the program runs. The choices: {choices}")
