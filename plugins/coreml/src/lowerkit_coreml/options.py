"""The keywords of `lowerkit.backend("coreml", ...)`."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from lowerkit.plugin import one_of, read_enumerated_shapes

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
        object.__setattr__(self, "enumerated_shapes", read_enumerated_shapes(self.enumerated_shapes))
        if self.minimum_deployment_target is not None:
            object.__setattr__(
                self, "minimum_deployment_target", _TARGETS[choose("minimum_deployment_target", _TARGETS)]
            )

    @property
    def newest_target(self) -> int:
        return self.minimum_deployment_target or max(MACOS)


def specification(target: int) -> int:
    """Return Core ML's own number for a version of iOS."""
    return target - 9
