"""Tells whether a model's own branch for an empty tensor gives another result than the code for any other tensor.

Most such branches only save work, so a trace leaves them out. One that matters has to become a `cond`.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.evaluate import run
from lowerkit.model_state.restore import restored_after_calls
from lowerkit.upstream.pytorch import pytree
from lowerkit.verify.compare import compare
from lowerkit.verify.control_flow import count_affordable_calls, list_candidates, loops_for_long
from lowerkit.verify.derived import Deriver
from lowerkit.verify.reference import Reference

# A result that is off by more than this share comes from other code, and not from rounding.
_TOLERANCE = 0.01


def takes_another_way_if_empty(method: Reference) -> bool:
    """Return whether the graph differs from the model on the first input that is found to leave a tensor empty."""
    model, signature = method.model, method.signature
    if not (method.shortcuts and isinstance(model, nn.Module)):
        return False
    if signature.stateful or signature.written or any(map(ir.is_random, method.exported.ops())):
        return False  # Verification knows how to compare these, and refuses a branch that matters.
    derived = itertools.islice(
        list_candidates(method.exported, Deriver(method)), count_affordable_calls(method.exported)
    )
    for inputs in itertools.chain([method.example], derived):
        if loops_for_long(method.exported, inputs):
            continue
        meets_empty, results = _run(method.exported, inputs)
        if meets_empty:
            with suppress(Exception), restored_after_calls([model], ()):  # The model may refuse such an input.
                args, kwargs = pytree.tree_unflatten(list(inputs), method.input_spec)
                expected = pytree.tree_leaves(model(*args, **kwargs))
                return results is None or come_from_other_code(results, expected)
    return False


def come_from_other_code(results: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Return whether any result is far from the model's. One empty tensor is as good as another."""

    def is_empty(x: Any) -> bool:
        return isinstance(x, torch.Tensor) and not x.numel()

    pairs = zip(results, expected, strict=True)
    return any(compare(a, b, _TOLERANCE).fault for a, b in pairs if not (is_empty(a) and is_empty(b)))


def _run(graph: MethodGraph, inputs: Sequence[Any]) -> tuple[bool, list[Any] | None]:
    """Return whether an op finds a size of 0, and the results unless the graph fails."""
    sizes = []

    def observe(node: Node, result: Any) -> None:
        if isinstance(result, torch.Tensor) and ir.has_mark(node, ir.Mark.FINDS_A_SIZE):
            sizes.append(result.numel())

    try:
        results = run(graph, inputs, {}, observe=observe)
    except (RuntimeError, IndexError):
        results = None
    return 0 in sizes, results
