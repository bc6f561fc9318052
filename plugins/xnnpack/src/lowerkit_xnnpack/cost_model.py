"""Estimates what each form of a float32 convolution costs on a class of CPU, so that no device is needed to choose.

A form's cost is a weighted sum of the kinds of work that `count_work` lists. `costs.json` has the weights for each
class and form. `benchmarks/fit_costs.py` fits them to measurements.
"""

import json
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib import resources

from lowerkit.plugin import Stored, example
from lowerkit_xnnpack.convolutions import read_windows
from lowerkit_xnnpack.form_choice import Group, apply_best_forms, count_products, list_large_layers
from lowerkit_xnnpack.graph import may_be_float16
from lowerkit_xnnpack.layer_forms import DIRECT, Form
from lowerkit_xnnpack.options import ANY_CPU, ARM_CPUS, X86_CPUS

# Unless the user says otherwise, the weights may grow by this factor.
DEFAULT_GROWTH = 1.4
# A form must save this many multiply-adds for each byte that it adds, since that is shipped, loaded and read.
_PRODUCTS_FOR_A_BYTE = 12
# A form must cost at most this share of the direct one's. Arm's costs are instructions, which miss memory traffic.
_ARM_MARGIN, _X86_MARGIN = 0.85, 0.95
# A matrix kernel computes about this many rows at once, and this many columns on Arm and with AVX-512.
_KERNEL_ROWS, _NARROW_KERNEL, _WIDE_KERNEL = 6, 8, 32
# About this many floats fit in a core's own cache.
_CACHED_FLOATS = 1 << 18


def count_work(layer: Stored, form: Form) -> dict[str, float]:
    """Return how much there is of each kind of work, when a convolution takes this form."""
    batch, height, width, outputs = map(example, layer.shape)
    inputs = example(layer.inputs[0].shape[3])
    rows, columns = (math.ceil(size / step) for size, step in zip((height, width), form.tile, strict=True))
    # Each place of a tile has a product of its own, over the taps of the dims that are not tiled.
    places = math.prod(step + 2 for step in form.tile if step > 1)
    taps = math.prod(window.kernel for window, step in zip(read_windows(layer), form.tile, strict=True) if step == 1)
    tiles = batch * rows * columns
    for_each_column = places * _round_up(tiles, _KERNEL_ROWS) * taps * inputs
    image = math.prod(map(example, layer.inputs[0].shape))
    return {
        "calls": 1,
        "narrow_products": for_each_column * _round_up(outputs, _NARROW_KERNEL),
        "wide_products": for_each_column * _round_up(outputs, _WIDE_KERNEL),
        "weights": places * taps * inputs * outputs,
        "image": image,
        "taps": places * tiles * taps,
        "taps_of_columns": places * tiles * taps * outputs,
        "inputs": places * tiles * taps * inputs,
        "outputs": places * tiles * outputs,
        # Tiles along the width alone are put together from short runs, one for each tile.
        "runs": tiles if form.tile[1] > 1 else batch * rows,
        "uncached": max(image + places * tiles * (inputs + outputs) - _CACHED_FLOATS, 0),
    }


def estimate(weights: Mapping[str, float], work: Mapping[str, float]) -> float:
    return sum(weight * work[kind] for kind, weight in weights.items())


def estimate_shares(layer: Stored, forms: Mapping[str, Form], cpu: str) -> dict[str, float]:
    """Return the cost of each form on a class of CPU, as a share of the direct form's."""
    costs = {name: estimate(_read_weights()[cpu][name], count_work(layer, form)) for name, form in forms.items()}
    return {name: cost / costs[DIRECT] for name, cost in costs.items()}


class _EstimatedGroup(Group):
    """A convolution that takes the form with the least estimated cost."""

    def __init__(self, layers: Sequence[Stored], forms: Mapping[str, Form], cpu: str) -> None:
        super().__init__(layers, forms)
        [layer] = layers
        margins = _list_margins(cpu)
        shares = {one: estimate_shares(layer, forms, one) for one in margins}
        deciding = ARM_CPUS if cpu == ANY_CPU else [cpu]
        # For each form that wins, this has the multiply-adds of the direct form that would take the time it saves.
        self._savings = {DIRECT: 0.0} | {
            name: count_products(layer) * (1 - statistics.mean(shares[one][name] for one in deciding))
            for name in forms
            if all(shares[one][name] <= margin for one, margin in margins.items())
        }

    def find_best_form(self, ruled_out: Collection[str]) -> tuple[str, float]:
        allowed = [name for name in self._savings if name not in ruled_out]
        best = max(allowed, key=lambda name: self._savings[name] - _PRODUCTS_FOR_A_BYTE * self.count_added_bytes(name))
        return best, self._savings[best]


def use_estimated_forms(
    outputs: Sequence[Stored], cpu: str, max_growth: float | None
) -> tuple[list[Stored], list[str]]:
    """Give each large convolution its best form, in place. Return the new outputs, and a note if any changed.

    A convolution in float16 stays direct. Its other forms err more, which only a device can show.
    """
    groups = [
        _EstimatedGroup(layers, forms, cpu)
        for layers, forms in list_large_layers(outputs)
        if DIRECT in forms and not may_be_float16(layers[0])
    ]
    outputs = apply_best_forms(outputs, groups, max_growth or DEFAULT_GROWTH)
    if all(group.chosen == DIRECT for group in groups):
        return outputs, []
    where = "most CPUs" if cpu == ANY_CPU else f"the class {cpu}"
    return outputs, [f"XNNPACK's large convolutions take the forms that are estimated to be fastest on {where}."]


def _list_margins(cpu: str) -> dict[str, float]:
    """Return the classes on which a form is judged, each with the largest share of the direct form's cost."""
    if cpu == ANY_CPU:  # Phones decide, and x86 only may not lose.
        return dict.fromkeys(ARM_CPUS, _ARM_MARGIN) | dict.fromkeys(X86_CPUS, 1)
    return {cpu: _X86_MARGIN if cpu in X86_CPUS else _ARM_MARGIN}


@cache
def _read_weights() -> dict[str, dict[str, dict[str, float]]]:
    text = resources.files("lowerkit_xnnpack").joinpath("costs.json").read_text(encoding="utf-8")
    return json.loads(text)


def _round_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step
