"""Finds by entry point what the installed backends offer to a program that is being loaded."""

import difflib
from importlib import metadata

import pluggy

from lowerkit.errors import LowerkitError, blamed_on, summary
from lowerkit.logs import quiet
from lowerkit.runtime.simulation import Simulator

# This is the group of entry points in which a backend goes by its name.
BACKENDS = "lowerkit"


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
