"""Chooses the sizes of the dynamic dims at which a program is verified, and makes inputs of those sizes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowerkit.runtime.signature import formulas
from lowerkit.runtime.signature.signature import Signature

# Beyond this many combinations of enumerated sizes, each size is tried, but not with every other.
_MOST_COMBINATIONS = 32
# A corner that the model's conditions rule out is moved by at most this number of steps.
_MOST_STEPS = 64
_SEVERAL = 2


def list_enumerated_sizes(signature: Signature, example: dict[str, int]) -> list[dict[str, int]]:
    """List the enumerated sizes to try, with every other dim as in the example."""
    groups = signature.enumerations
    if math.prod(map(len, groups)) <= _MOST_COMBINATIONS:
        combinations = list(itertools.product(*groups))
    else:
        combinations = [tuple(group[n % len(group)] for group in groups) for n in range(max(map(len, groups)))]
        for end in (min, max):
            combinations.append(tuple(end(group, key=lambda sizes: math.prod(sizes.values())) for group in groups))
    chosen = [example]
    for combination in combinations:
        sizes = example | {name: size for choice in combination for name, size in choice.items()}
        if sizes not in chosen and all(formulas.evaluate(condition, sizes) for condition in signature.conditions):
            chosen.append(sizes)
    return chosen[1:]


def list_corner_sizes(signature: Signature, example: dict[str, int]) -> list[dict[str, int]]:
    """List sizes with all dims at their smallest and their largest, each alone at its smallest, and the other parity.

    Enumerated dims stay as in the example.
    """
    fixed = {name: (example[name], example[name]) for choices in signature.enumerations for name in choices[0]}
    lows, highs = ({name: bounds[end] for name, bounds in {**signature.bounds, **fixed}.items()} for end in (0, 1))
    next_up = {name: size + 1 if size < highs[name] else max(size - 1, lows[name]) for name, size in example.items()}
    chosen = [example]
    for corner in [lows, highs, next_up, *({**example, name: low} for name, low in lows.items())]:
        # Step towards the example until the conditions hold.
        for steps in range(_MOST_STEPS + 1):
            sizes = {name: size + max(-steps, min(steps, example[name] - size)) for name, size in corner.items()}
            if all(formulas.evaluate(condition, sizes) for condition in signature.conditions):
                if sizes not in chosen:
                    chosen.append(sizes)
                break
    return chosen[1:]


def find_sizes_for_variety(signature: Signature, example: dict[str, int]) -> dict[str, int]:
    """Return the example's sizes, or near ones at which a batch has several rows and a sequence several places."""
    wanted = {name: min(max(size, _SEVERAL), signature.bounds[name][1]) for name, size in example.items()}
    for sizes in [wanted, *list_enumerated_sizes(signature, example), *list_corner_sizes(signature, example)]:
        fits = all(formulas.evaluate(condition, sizes) for condition in signature.conditions)
        if fits and all(wanted[name] <= size <= 2 * wanted[name] for name, size in sizes.items()):
            return sizes
    return example


def resize_example(signature: Signature, example: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
    """Return the example cut short or repeated, which keeps token ids and masks valid as random values would not."""
    inputs = []
    before = signature.sizes(example)
    for slot, leaf in zip(signature.inputs, example, strict=True):
        resized: Any = formulas.evaluate(slot.number, sizes) if slot.number else leaf
        for axis, formula in enumerate(slot.shape):
            if isinstance(formula, str):
                resized = _repeat_along(resized, axis, formulas.evaluate(formula, sizes))
        if _may_be_offsets(leaf) and resized.numel():
            resized = resized.sort().values
            # The last offset may be the length of the input that they divide up.
            if ends := [sizes[name] for name, size in before.items() if size == leaf[-1] and name not in slot.shape]:
                resized = resized.clamp(max=ends[0])
                resized[1:][-1:] = ends[0]
        inputs.append(resized)
    return signature.checked(inputs)


def _repeat_along(x: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    if x.shape[axis]:
        return x.index_select(axis, torch.arange(size) % x.shape[axis])
    # There is nothing to repeat. Of the integers, only 0 is sure to be valid.
    filled = x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :])
    return filled.normal_(generator=torch.Generator().manual_seed(0)) if x.is_floating_point() else filled


def _may_be_offsets(leaf: Any) -> bool:
    """Return whether the input is a vector of integers that starts at 0 and never falls."""
    is_vector = isinstance(leaf, torch.Tensor) and leaf.dim() == 1 and leaf.dtype in (torch.int32, torch.int64)
    return is_vector and len(leaf) > 1 and bool(leaf[0] == 0 and (leaf.diff() >= 0).all())
