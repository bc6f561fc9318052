"""`lowerkit backends`."""

import dataclasses
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from lowerkit.backends.backend import Backend, backend
from lowerkit.errors import LowerkitError, summary
from lowerkit.runtime import bridge
from lowerkit.runtime.plugins import BACKENDS, list_emulated


def describe_plugins() -> list[dict[str, Any]]:
    entries = sorted(metadata.entry_points(group=BACKENDS), key=lambda entry: entry.name)
    return [_describe_plugin(entry) for entry in entries]


def format_plugins(rows: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join([*map(_format_plugin, rows), "portable (ExecuTorch's own kernels): runs here: real"])


def _describe_plugin(entry: metadata.EntryPoint) -> dict[str, Any]:
    row = {"name": entry.name, "package": f"{entry.dist.name} {entry.dist.version}" if entry.dist else None}
    try:
        plugin = Backend(backend(entry.name))
        runner, quantizer = plugin.runner(), plugin.quantizer()
    except Exception as error:
        why = str(error) if isinstance(error, LowerkitError) else summary(error)
        return {**row, "runs": None, "modes": [], "options": [], "error": why}
    runs = None
    if runner and plugin.delegate_id in bridge.native_delegates():
        runs = "emulated" if plugin.delegate_id in list_emulated() else "real"
    elif runner and runner.simulators:
        runs = "simulated"
    return {
        **row,
        "runs": runs,
        "modes": list(quantizer.modes) if quantizer else [],
        "options": [option.name for option in dataclasses.fields(plugin.options)],
        "error": None,
    }


def _format_plugin(row: Mapping[str, Any]) -> str:
    title = f"{row['name']} ({row['package']})"
    if row["error"]:
        return f"{title}: BROKEN: {row['error']}"
    modes = ", ".join(row["modes"]) or "none"
    options = ", ".join(["skip", *row["options"]])
    return f"{title}: runs here: {row['runs'] or 'no'}; quantization: {modes}; options: {options}"
