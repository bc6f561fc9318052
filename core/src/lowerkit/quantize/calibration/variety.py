"""Tells whether some batches are varied enough to stand for the inputs that a method will get."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.ir.weights import content_key
from lowerkit.quantize.calibration.batches import Batch, Batches
from lowerkit.wording import counted

# A loss says something of other inputs only if it was measured in this number of different calls.
_FEWEST_CALLS = 2
# Those calls must have this number of different rows.
_FEWEST_ROWS = 4
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})


def is_constant(batch: Batch) -> bool:
    """Return whether each tensor repeats one value, as those of `torch.zeros` and `torch.ones` do."""
    tensors = [x for x in ir.tensors(batch) if x.numel() > 1]
    return bool(tensors) and not any(map(_varies, tensors))


def describe_if_too_few(batches: Iterable[Batch]) -> str:
    """Return what the batches amount to if that is too little, such as "one example", and else an empty string."""
    calls: set[Hashable] = set()
    rows: set[Hashable] = set()
    for batch in batches:
        tensors = sorted((x for x in ir.tensors(batch) if x.numel()), key=torch.numel)
        if not tensors or is_constant(batch):
            continue
        *others, largest = tensors
        context = tuple(map(content_key, others))
        calls.add((content_key(largest), context))
        rows.update((content_key(row), context) for row in torch.atleast_2d(largest))
        if len(calls) >= _FEWEST_CALLS and len(rows) >= _FEWEST_ROWS:
            return ""
    if not calls:
        return "constant inputs, such as zeros"
    return "one example" if len(calls) == 1 else f"{counted(len(rows), 'row')} of data"


def find_constant_inputs(batches: Batches, inputs: Sequence[Node]) -> list[int]:
    """Return the places of the float inputs that are used, and hold nothing but one value in each batch."""
    if not batches:
        return []
    first = next(iter(batches))
    constant = [
        place
        for place, (node, x) in enumerate(zip(inputs, first, strict=True))
        if node.users and _has_floats(x) and (x.numel() > 1 or len(batches) > 1)
        # A mask that hides nothing is typical, and the model takes ones or zeros for that.
        if not (x.numel() > 1 and float(x.flatten()[0]) in (0, 1) and _is_used_as_mask(node))
    ]
    for batch in batches:
        constant = [place for place in constant if not _has_varied(batch[place], first[place])]
        if not constant:
            break
    return constant


def _is_used_as_mask(tensor: Node) -> bool:
    """Return whether a tensor selects values, is added to attention scores, or multiplies each of many features."""
    if any(user.target in op_info.WEIGHTED for user in tensor.users):
        return False
    for user in tensor.users:
        family, variables = op_info.family(user), [x for x in user.all_input_nodes if ir.constant(x) is None]
        if variables == [tensor]:
            is_mask = family in _COMPARISONS or _is_used_as_mask(user)
        elif family == "mul":
            is_mask = math.prod(ir.largest_shape(tensor)) < math.prod(ir.largest_shape(user))
        elif family == "add":
            is_mask = any("softmax" in op_info.family(reader) for reader in user.users)
        else:
            is_mask = bool(family) and any(
                ir.arguments(user).get(x) is tensor for x in ("attn_mask", "condition", "mask")
            )
        if is_mask:
            return True
    return False


def _has_varied(x: torch.Tensor, first: torch.Tensor) -> bool:
    """A single number can vary only from batch to batch."""
    return not torch.equal(x, first) if x.numel() == 1 else x.numel() > 1 and _varies(x)


def _varies(x: torch.Tensor) -> bool:
    values = x.flatten()
    return bool((values != values[0]).any())


def _has_floats(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 0
