"""Keeps verification from waiting for a `while_loop` that never ends on inputs which the user did not choose."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.ir.evaluate import run

# A call may take this number of steps in its loops, all together.
_MOST_STEPS = 2048


class _TooLong(Exception):
    pass


def loops_for_long(method: MethodGraph, inputs: Sequence[Any]) -> bool:
    """Return whether a call would go on for longer than is worth waiting for, judged from the starting state."""
    loops = [node for node in method.ops() if node.target is torch.ops.higher_order.while_loop]
    starts = {next(iter(ir.bodies(loop)[0].nodes)) for loop in loops}
    steps = 0

    def count(node: Node, _result: Any) -> None:
        nonlocal steps
        steps += node in starts
        if steps > _MOST_STEPS:
            raise _TooLong

    if loops:
        with suppress(_TooLong, RuntimeError, IndexError):  # An input that fails is the model's to refuse.
            run(method, inputs, {}, observe=count)
    return steps > _MOST_STEPS
