"""What the user asks for: the methods, how to quantize them, and how to verify them."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from lowerkit.backends.backend import Backend
from lowerkit.errors import LowerkitError
from lowerkit.targets.releases import DEFAULT_RUNTIME, Release

if TYPE_CHECKING:
    from lowerkit.evaluation.validation import Validation

INT8, W8A16, INT8_DYNAMIC, INT4, FP16, FLOAT = "int8", "w8a16", "int8-dynamic", "int4", "fp16", "float32"
# In these modes calibration fixes the range of each activation, which is held in this dtype.
STATIC_MODES = {INT8: torch.int8, W8A16: torch.int16}
INTEGER_MODES = (*STATIC_MODES, INT8_DYNAMIC, INT4)
MODES = (*INTEGER_MODES, FP16)
AUTO = "auto"
BEST, NEAREST = "best", "nearest"
_SYNONYMS = {"float16": FP16, "fp32": FLOAT}


@dataclass(frozen=True)
class Quantize:
    """How to quantize, for `lower(quantize=...)`.

    Attributes:
        mode: "int8" and "w8a16", which are static and need `calibration`; "int8-dynamic", "int4" and "fp16"; or
            "auto", which takes the fastest program within the bound.
        skip: What stays in float, in the patterns of `backend(skip=...)`.
        overrides: Another mode for what a pattern matches. The last that matches counts.
        min_sqnr: In dB against the float model. The most sensitive layers are kept in higher
            precision, as few as it takes for every output to reach it. Small values beside far larger
            ones, as scores are beside boxes, must reach it by themselves. "fp16" has a default of 45,
            and "auto" one of 25.
        max_kl: In place of SQNR, for logits: the most KL divergence from the float model, as a mean
            in nats. For `causal_lm`, "auto" has a default of 0.05.
        metric: In place of SQNR: takes a function that is called like the model, and returns a
            score for which higher is better.
        min_metric: The score that `metric` must reach.
        validation: Data as `evaluate` takes it. The report then leads with the task's own measure on it, beside the
            float model's.
        max_drop: In place of SQNR: the most by which that measure may be worse than the float model's, in points.
        pictures: The number of inputs from `validation` that the report shows, of those on which the two differ
            most. They are your data, so by default it only names them.
        max_bytes: For "auto": the largest size of the program.
        rounding: "best" uses the calibration data to lose less, and has `causal_lm` write its own if
            there is none. "nearest" rounds each value by itself, which is quick.
        group_size: How many int4 weights share a scale.
        int8_inputs: Take int8 where a float input would be quantized at once. The report has the qparams.
        int8_outputs: Return int8 where an output would be dequantized last.
    """

    mode: str
    _: KW_ONLY
    skip: Any = ()
    overrides: Mapping[Any, str] = field(default_factory=dict)
    min_sqnr: float | None = None
    metric: Callable[[Callable[..., Any]], float] | None = None
    min_metric: float | None = None
    group_size: int = 32
    int8_inputs: bool = False
    int8_outputs: bool = False
    max_kl: float | None = None
    max_bytes: float | None = None
    rounding: str = BEST
    validation: Any = None
    max_drop: float | None = None
    pictures: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.overrides, Mapping):
            raise LowerkitError("overrides must be a mapping from patterns to modes")
        object.__setattr__(self, "mode", _mode(self.mode, (*MODES, AUTO)))
        object.__setattr__(self, "overrides", {key: _mode(x, (*MODES, FLOAT)) for key, x in self.overrides.items()})
        for name in ("min_sqnr", "min_metric", "max_kl", "max_bytes", "max_drop"):
            number = getattr(self, name)
            if number is not None and (not isinstance(number, int | float) or math.isnan(number)):
                raise LowerkitError(f"{name} must be a number, not {number!r}")
            if number is not None and name.startswith("max_") and number <= 0:
                raise LowerkitError(f"{name} must be above 0, not {number!r}")
        if (self.metric is None) != (self.min_metric is None) or (self.metric and not callable(self.metric)):
            raise LowerkitError("metric, a function, and min_metric, the score that it must reach, go together")
        bounds = [name for name in ("min_sqnr", "max_kl", "metric", "max_drop") if getattr(self, name) is not None]
        if len(bounds) > 1:
            raise LowerkitError(f"give {bounds[0]} or {bounds[1]}, not both")
        if (read_picture_count(self.pictures) or self.max_drop) and self.validation is None:
            asked = "max_drop" if self.max_drop else "pictures"
            raise LowerkitError(
                f"{asked} needs validation, the data on which the program and the float model are compared"
            )
        if self.validation is not None and self.int8_inputs:
            raise LowerkitError(
                "validation gives the program the float model's inputs, so it does not go with int8_inputs"
            )
        if self.max_bytes is not None and self.mode != AUTO:
            raise LowerkitError(f"max_bytes is for the mode 'auto', which can choose a smaller mode than {self.mode!r}")
        rounding = self.rounding.strip().lower() if isinstance(self.rounding, str) else ""
        if rounding not in (BEST, NEAREST):
            raise LowerkitError(f"rounding must be {BEST!r} or {NEAREST!r}, not {self.rounding!r}")
        object.__setattr__(self, "rounding", rounding)
        if type(self.group_size) is not int or self.group_size <= 0 or self.group_size % 32:
            raise LowerkitError(f"group_size must be a multiple of 32, not {self.group_size!r}")
        if (self.int8_inputs or self.int8_outputs) and (INT8 not in self.modes or self.mode == AUTO):
            raise LowerkitError("int8 inputs and outputs need the static mode, 'int8'")

    @property
    def modes(self) -> set[str]:
        """Every mode that it asks for."""
        return {self.mode, *self.overrides.values()} - {FLOAT}

    @property
    def static_mode(self) -> str | None:
        """One of those modes that cannot do without calibration, if there is any."""
        return next((mode for mode in STATIC_MODES if mode in self.modes), None)


def read_quantize(given: Any) -> Quantize | None:
    """Return the settings that the argument `quantize` stands for."""
    if isinstance(given, Quantize):
        return given
    return None if given in (None, False) else Quantize(given)


def read_picture_count(given: Any) -> int:
    if type(given) is not int or given < 0:
        raise LowerkitError(f"pictures must be the number of inputs to show, such as 8, not {given!r}")
    return given


def _mode(given: Any, allowed: tuple[str, ...]) -> str:
    mode = given.strip().lower().replace("_", "-") if isinstance(given, str) else ""
    mode = _SYNONYMS.get(mode, mode)
    if mode not in allowed:
        raise LowerkitError(f"no quantization mode {given!r}. The modes: {', '.join(allowed)}")
    return mode


@dataclass(frozen=True)
class Method:
    """One method of a program. An argument left at None takes the value given to `lower`.

    `quantize=False` keeps a method in float when `lower` quantizes the others.
    """

    module: nn.Module | ExportedProgram
    inputs: Any = None
    backends: Any = None
    dynamic_shapes: Any = None
    quantize: str | Quantize | Literal[False] | None = None
    calibration: Iterable[Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Verify:
    """How `lower` checks the program against PyTorch.

    Attributes:
        inputs: More calls to try, each in the form of `lower`'s `inputs`. With several methods,
            a mapping from a method's name to its calls.
        tolerance: The largest error allowed, as a share of the largest value in an element's region of its
            output. By default it follows the model's precision and conditioning.
        reproducers: A folder in which to save each demoted op as a one-op `.pt2` with its inputs.
    """

    inputs: Iterable[Any] | Mapping[str, Iterable[Any]] = ()
    tolerance: float | None = None
    reproducers: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.tolerance is not None and not (isinstance(self.tolerance, int | float) and self.tolerance >= 0):
            raise LowerkitError(f"tolerance must be a number of at least 0, not {self.tolerance!r}")


@dataclass(frozen=True)
class Request:
    name: str
    model: nn.Module | ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backends: tuple[Backend, ...] = ()
    dynamic_shapes: Any = None
    quantize: Quantize | None = None
    calibration: Any = None
    # By overload, these are the user's own functions.
    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    # The oldest release of ExecuTorch that must run the method.
    runtime: Release = DEFAULT_RUNTIME
    # This is what `Quantize.validation` becomes. The methods of a task share one.
    validation: "Validation | None" = None


def as_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that `inputs` stands for."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, list | tuple):
        return tuple(inputs), {}
    if isinstance(inputs, torch.Tensor | np.ndarray):
        return (inputs,), {}
    raise LowerkitError(
        "inputs must be a tuple or list of example arguments, one tensor, or a mapping of keyword "
        f"arguments, not {'None' if inputs is None else type(inputs).__name__}"
    )
