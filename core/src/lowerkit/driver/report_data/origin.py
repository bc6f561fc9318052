"""The part of the report that says which model was lowered, and with which versions."""

import platform
import re
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path

from torch import nn

from lowerkit.driver.method import Prepared
from lowerkit.protocols import Scripted

_PACKAGES = ("lowerkit", "torch", "executorch")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def name_model(methods: Sequence[Prepared]) -> str:
    """Return the class of each method's model, or of the model inside a wrapper such as `causal_lm` makes."""
    names = [_name_class(method.request.model) for method in methods if any(method.graph.ops())]
    return ", ".join(dict.fromkeys(names)) or _name_class(methods[0].request.model)


def list_versions(methods: Sequence[Prepared]) -> dict[str, str]:
    backends = {backend.name for method in methods for backend in method.backends}
    plugins = [entry.dist.name for entry in entry_points(group="lowerkit") if entry.name in backends and entry.dist]
    packages = [*_PACKAGES, *sorted(plugins)]
    modules = [part for method in methods for part in _list_modules(method.request.model)]
    if any(type(part).__module__.startswith("transformers.") for part in modules):
        packages.append("transformers")
    return {**{package: _find_version(package) for package in packages}, "python": platform.python_version()}


def _list_modules(model: object) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def _name_class(model: object) -> str:
    if isinstance(model, Scripted):
        model = next((part for part in _list_modules(model) if hasattr(part, "name_or_path")), model)
    # A model of transformers knows its name on the hub, or its folder, of which only the last part is told.
    if not isinstance(source := getattr(model, "name_or_path", None), str) or not source:
        return type(model).__name__
    is_on_the_hub = _HUB_NAME.fullmatch(source) and not Path(source).is_dir()
    return f"{source if is_on_the_hub else Path(source).name} ({type(model).__name__})"


def _find_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # It is run from its source.
        return "unknown"
