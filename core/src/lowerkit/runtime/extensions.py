"""Finds what installed packages add to lowerkit beside backends, such as tasks and devices.

Each kind of extension has one pluggy hook, which returns a list of things that have a `name`. lowerkit's own come
through the same hook.
"""

import warnings
from collections.abc import Callable
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import pluggy

from lowerkit.errors import LowerkitError, LowerkitWarning, summary

hookspec = pluggy.HookspecMarker("lowerkit")
# This decorator marks the function with which a package offers its tasks or devices.
hookimpl = pluggy.HookimplMarker("lowerkit")


def collect(hook: Callable[[], Any], built_in: object, group: str) -> dict[str, Any]:
    """Return by name what `built_in` and the entry points of the group answer to the hook, in that order.

    A package that fails, or that offers a name which is taken, is left out with a warning. The others still work.
    """
    found = _ask(hook, built_in)
    for entry in sorted(metadata.entry_points(group=group), key=lambda entry: entry.name):
        try:
            offered = _ask(hook, entry.load())
            if taken := sorted(offered.keys() & found.keys()):
                raise LowerkitError(f"the name {taken[0]!r} is taken")
        except Exception as error:
            message = f"the plugin {entry.name!r} of {group} is left out: {summary(error)}"
            warnings.warn(message, LowerkitWarning, stacklevel=2)
        else:
            found |= offered
    return found


def _ask(hook: Callable[[], Any], plugin: object) -> dict[str, Any]:
    manager = pluggy.PluginManager("lowerkit")
    manager.add_hookspecs(SimpleNamespace(**{hook.__name__: hook}))  # type: ignore[arg-type]
    manager.register(plugin)
    answers = getattr(manager.hook, hook.__name__)()
    if not answers:
        raise LowerkitError(f"it has no {hook.__name__} that is decorated with hookimpl and returns a list")
    return {item.name: item for answer in answers for item in answer}
