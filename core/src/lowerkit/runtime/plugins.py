"""Finds by entry point what the installed backends offer to a program that is being loaded."""

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import TypeAlias

import pluggy

from lowerkit.errors import LowerkitError, LowerkitWarning, blamed_on, summary
from lowerkit.logs import quiet
from lowerkit.runtime.simulation import Simulator

# This is the group of entry points in which a backend goes by its name.
BACKENDS = "lowerkit"
# In this group a delegate goes by its id. Each entry is a dict with the fields of `DelegateInfo`, and not a hook,
# so that reading it imports neither the backend nor the compiler.
DELEGATES = "lowerkit.delegates"

# For each delegate id, this has run-time options by their keys.
DelegateOptions: TypeAlias = Mapping[str, Mapping[str, bool]]


@dataclass(frozen=True)
class DelegateInfo:
    """What a plugin tells of a delegate that ExecuTorch's own runtime has."""

    # This backend writes programs that are right with `app_options` and without. Of other writers nothing is known.
    backend: str
    # The builds for Android and Apple have these run-time options. Other builds have the opposite of each.
    app_options: Mapping[str, bool] = field(default_factory=dict)
    # A device's runner links these libraries of ExecuTorch's wheel, which are named as for the linker's `-l`.
    libraries: Sequence[str] = ()
    # A profile takes what this regular expression matches out of a kernel's name, and adds up those of one name.
    kernel_numbering: str = ""
    # For a payload, this returns what in it needs a later release of ExecuTorch, as in `{"the node Sin": (1, 1)}`.
    # It raises an exception if it cannot tell. Without it, the oldest release that a file needs is unknown.
    find_needs: Callable[[bytes | memoryview], Mapping[str, tuple[int, int]]] | None = None
    # This is for a delegate that runs on this host only on its vendor's emulator. Before each load, it is given the
    # payloads in a copy of the program, which it may change. It gets the emulator ready, or raises a LowerkitError.
    emulate: Callable[[Sequence[memoryview]], None] | None = None


@cache
def list_delegates() -> Mapping[str, DelegateInfo]:
    """Return what the installed plugins tell of delegates, by id."""
    delegates = {}
    for entry in sorted(metadata.entry_points(group=DELEGATES), key=lambda entry: entry.name):
        try:
            delegates[entry.name] = DelegateInfo(**entry.load())
        except Exception as error:
            message = f"the plugin {entry.name!r} of {DELEGATES} is left out: {summary(error)}"
            warnings.warn(message, LowerkitWarning, stacklevel=2)
    return delegates


def list_emulated() -> list[str]:
    """Return the ids of the delegates that this host runs on an emulator."""
    return [delegate_id for delegate_id, info in list_delegates().items() if info.emulate]


def choose_options(as_in_apps: Callable[[str], bool] = lambda _: True) -> DelegateOptions:
    """Return the options of apps' builds for each delegate id that `as_in_apps` accepts, and else their opposites."""
    return {
        delegate_id: {key: value if as_in_apps(delegate_id) else not value for key, value in info.app_options.items()}
        for delegate_id, info in list_delegates().items()
    }


def load_backend(name: str) -> object:
    """Import the installed backend of that name, and return what implements its hooks."""
    entries = {entry.name: entry for entry in metadata.entry_points(group=BACKENDS)}
    name = name.strip().lower()
    if name not in entries:
        close = difflib.get_close_matches(name, entries, n=1)
        advice = f"Did you mean {close[0]!r}? Otherwise install" if close else "Install"
        raise LowerkitError(
            f"no backend named {name!r}. Installed backends: {', '.join(sorted(entries)) or 'none'}. "
            f"{advice} its package, which by convention is lowerkit-{name}; backends=[] needs none."
        )
    try:
        with quiet():
            return entries[name].load()
    except LowerkitError:
        raise  # The plugin says why it cannot work here.
    except Exception as error:
        raise LowerkitError(f"backend {name!r} is installed but fails to import: {summary(error)}") from error


def find_simulator(delegate_id: str, name: str | None) -> Simulator:
    """Return the simulator of the installed backend `name`, or without a name that of the backend the id suggests."""
    name = name or delegate_id.lower().removesuffix("backend")
    if name not in metadata.entry_points(group=BACKENDS).names:
        raise LowerkitError(f"If a plugin can simulate it, install that: by convention its package is lowerkit-{name}")
    manager, plugin = pluggy.PluginManager("lowerkit"), load_backend(name)
    with blamed_on(f"the hook lowerkit_runner of backend {name!r}"):
        manager.register(plugin)
        if ask := getattr(manager.hook, "lowerkit_runner", None):
            [info] = manager.hook.lowerkit_backend()
            for runner in ask(options=info.options()):
                if delegate_id in runner.simulators:
                    return runner.simulators[delegate_id]
    raise LowerkitError(f"The plugin {name!r} cannot simulate it either: it runs only on the device")
