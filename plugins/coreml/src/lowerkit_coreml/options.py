"""The keywords of `lowerkit.backend("coreml", ...)`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from typing import Any

from torch.export import Dim

from lowerkit import LowerkitError
from lowerkit.plugin import one_of

# This maps each version of iOS to that of macOS which came out beside it.
MACOS = {15: 12, 16: 13, 17: 14, 18: 15}
# This is the oldest that ExecuTorch's own Apple packages support.
USUAL_TARGET = 17
_TARGETS = {name: ios for ios, macos in MACOS.items() for name in (f"iOS{ios}", f"macOS{macos}")}
_PRECISIONS = {"fp16": "float16", "fp32": "float32", "float16": "float16", "float32": "float32"}


@dataclass(frozen=True)
class CoreMLOptions:
    """Each of the first three takes a name in any letter case, or the value of coremltools' own enum."""

    compute_units: Any = "all"
    precision: Any = "float16"
    # None is iOS17, or iOS18 for a model that needs it.
    minimum_deployment_target: Any = None
    # The sizes of dynamic dims, by name or by Dim: {"batch": [1, 4], ("height", "width"): [(224, 224), (240, 320)]}.
    # Once read, each key is a tuple of names and each entry a tuple of sizes.
    enumerated_shapes: Any = None

    def __post_init__(self) -> None:
        def choose(option: str, allowed: Any) -> str:
            given = getattr(self, option)
            return one_of(option, given.name if isinstance(given, Enum) else str(given).removeprefix("torch."), allowed)

        units = choose("compute_units", ["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"])
        object.__setattr__(self, "compute_units", units)
        object.__setattr__(self, "precision", _PRECISIONS[choose("precision", _PRECISIONS)])
        object.__setattr__(self, "enumerated_shapes", _read_enumerated_shapes(self.enumerated_shapes))
        if self.minimum_deployment_target is not None:
            object.__setattr__(
                self, "minimum_deployment_target", _TARGETS[choose("minimum_deployment_target", _TARGETS)]
            )

    @property
    def newest_target(self) -> int:
        return self.minimum_deployment_target or max(MACOS)


def _read_enumerated_shapes(given: Any) -> dict[tuple[str, ...], list[tuple[int, ...]]]:
    usage = (
        "enumerated_shapes maps the name of a dynamic Dim to a list of its sizes, as in {'length': [32, 64]}, or a "
        "tuple of names to a list of tuples, as in {('height', 'width'): [(224, 224), (240, 320)]}"
    )
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise LowerkitError(f"{usage}. It is a {type(given).__name__}")
    groups = {}
    seen: set[str] = set()
    for key, entries in given.items():
        dims = key if isinstance(key, tuple) else (key,)
        if not dims or not all(isinstance(dim, str | Dim) for dim in dims):
            raise LowerkitError(f"{usage}. It has the key {key!r}")
        names = tuple(dim if isinstance(dim, str) else dim.__name__ for dim in dims)
        for name in names:
            if name in seen:
                raise LowerkitError(f"enumerated_shapes names the dim {name!r} twice")
            seen.add(name)
        rows = []
        for entry in entries if isinstance(entries, Iterable) else ():
            row = entry if isinstance(key, tuple) else (entry,)
            if not isinstance(row, list | tuple) or len(row) != len(names) or not all(map(_is_size, row)):
                raise LowerkitError(f"{usage}. A size is a whole number from 1 up, and {key!r} has {entry!r}")
            rows.append(tuple(map(int, row)))
        if not rows:
            raise LowerkitError(f"{usage}. For {key!r} it has {entries!r}")
        groups[names] = sorted(set(rows))
    return groups


def _is_size(size: object) -> bool:
    return isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 1


def specification(target: int) -> int:
    """Return Core ML's own number for a version of iOS."""
    return target - 9
