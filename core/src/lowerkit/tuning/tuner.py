"""Measures equal forms of an op on a device, and remembers their costs."""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata

import torch
from torch.fx import Node

from lowerkit.backends.hookspecs import Choice, Compiled
from lowerkit.devices.device import CostUnit, Device, RunFailed
from lowerkit.devices.host.host import Host
from lowerkit.errors import DeviceError, LowerkitError
from lowerkit.files import user_cache
from lowerkit.tuning.benchmark import MARGINS, find_costs
from lowerkit.upstream.file_outline import Pte
from lowerkit.verify.compare import DEFAULT_TOLERANCE

# One op may use up this share of verification's tolerance.
_ERROR_SHARE = 0.25
_LARGEST_CPU_CACHE = 64 << 20
# Random integers have this standard deviation, which fills most of the range of int8.
_INTEGER_SPREAD = 30


@dataclass(frozen=True)
class Trial:
    """A delegate call, with its `delegate_id` set. Of its results only the shapes and dtypes matter."""

    compiled: Compiled
    results: Sequence[torch.Tensor]


class Tuner:
    """This chooses among forms for a backend that the device runs for real. Put its `choices` in `Compiled.choices`."""

    def __init__(self, threads: int = 1, weight_bytes: int = 0, *, device: Device | None = None) -> None:
        """Make a tuner for one or several ops.

        Args:
            threads: The number of threads on which the forms are timed.
            weight_bytes: Those of the whole model, which decide how much stays in the CPU's caches.
            device: The `device` that the hook was given. By default it is this host.
        """
        self.choices: list[Choice] = []
        self._device = device or Host()
        # Instructions are counted on one thread, and know nothing of caches.
        is_timed = self._device.unit is CostUnit.MS
        self._threads = threads if is_timed else 1
        # The size is rounded down to a power of two, so that models of a similar size share their times.
        rounded = 2 ** (weight_bytes.bit_length() - 1) if weight_bytes and is_timed else 0
        self._other_bytes = min(rounded, _LARGEST_CPU_CACHE)

    def fastest(
        self,
        what: str,
        forms: Mapping[str, Callable[[], Trial | Node]],
        inputs: Sequence[torch.Tensor],
        *,
        key: object = "",
        error: float = DEFAULT_TOLERANCE * _ERROR_SHARE,
        avoid: Collection[str] = (),
    ) -> str:
        """Return the name of the form to use. The first is the usual one, and the others must agree with it.

        Args:
            what: The op and its shapes, for the report.
            forms: Each is built only if no costs are cached. A `Node` stands for the portable kernels.
            inputs: What each form takes. Only shapes and dtypes matter.
            key: Whatever else decides the costs.
            error: How far results may differ, as a share of their largest value.
            avoid: Forms that are measured, but not chosen.
        """
        shapes = [(list(x.shape), x.dtype) for x in inputs]
        cpu, unit = self._device.cpu, self._device.unit
        identity = repr([what, key, list(forms), shapes, cpu, _list_versions(), self._threads, self._other_bytes])
        entry = f"tuning/{hashlib.sha256(identity.encode()).hexdigest()}"
        usual = next(iter(forms))
        costs = _recall_costs(entry, forms)
        if usual not in costs:
            costs = self._measure_costs(forms, inputs, error)
            if not costs:
                return usual
            user_cache.write(entry, json.dumps(costs).encode())
        allowed = [name for name in costs if name == usual or name not in avoid]
        chosen = min(allowed, key=lambda name: costs[name] * (MARGINS[unit] if name == usual else 1))
        ms, instructions = (costs, {}) if unit is CostUnit.MS else ({}, costs)
        self.choices.append(Choice(what, chosen, ms, cpu.name, self._threads, instructions))
        return chosen

    def _measure_costs(
        self, forms: Mapping[str, Callable[[], Trial | Node]], inputs: Sequence[torch.Tensor], error: float
    ) -> dict[str, float]:
        """Return the cost of each form that agrees with the first, or nothing if the benchmark fails."""
        data = _make_up_inputs(inputs)
        try:
            ptes = {name: _write_trial(build(), data) for name, build in forms.items()}
            return find_costs(self._device, ptes, data, self._threads, self._other_bytes, error)
        except DeviceError:
            raise
        except (RunFailed, LowerkitError):
            return {}


def _recall_costs(entry: str, forms: Collection[str]) -> dict[str, float]:
    """Return the cached costs of the forms, or nothing if the entry is missing or damaged."""
    try:
        stored = json.loads(user_cache.read(entry) or b"{}")
    except (ValueError, RecursionError):
        return {}
    if not isinstance(stored, dict):
        return {}
    is_sound = all(name in forms and isinstance(x, float) and 0 < x < math.inf for name, x in stored.items())
    return stored if is_sound else {}


def _make_up_inputs(examples: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for example in examples:
        values = torch.randn(example.shape, generator=generator)
        if not example.is_floating_point():
            values *= _INTEGER_SPREAD
        inputs.append(values.to(example.dtype))
    return inputs


def _write_trial(form: Trial | Node, inputs: Sequence[torch.Tensor]) -> Pte:
    # This imports ExecuTorch's compiler, which a plugin that only simulates does without.
    from lowerkit.tuning import trials

    if isinstance(form, Node):
        return trials.of_kernels(form)
    return trials.of_delegate(form.compiled, inputs, form.results)


@cache
def _list_versions() -> list[str]:
    return [metadata.version(package) for package in ("executorch", "lowerkit")]
