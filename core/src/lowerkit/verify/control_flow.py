"""Follows a method's branches and loops in PyTorch, to choose the inputs that verification derives.

Some inputs must reach the branches that the other calls miss, and none may keep a `while_loop` from ending. A selection
by a mask counts as two branches, since the program jumps over what follows one that is empty.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.evaluate import run
from lowerkit.ir.provenance import Origin
from lowerkit.verify.derived import Deriver
from lowerkit.verify.input_roles import Integers, Mask, Positions, Signal, Tokens

_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
_SELECTING = frozenset({"index", "masked_select", "nonzero"})
_FACTORS = (1, -1, 1e-3, -1e-3, 100, -100)
_DRAWS = 8
# A call may take this number of steps in its loops, all together.
_MOST_STEPS = 2048
# The search for an empty selection takes about this number of operations, which is a few seconds.
_MOST_WORK = 1e11
# Calling an op from Python takes as long as this number of them.
_WORK_OF_AN_OP = 3e6


@dataclass(frozen=True)
class Selection:
    """A line whose ops give a size that depends on data, and whether that is 0. A loop over classes counts once."""

    origin: Origin
    is_empty: bool


Branch: TypeAlias = Graph | Selection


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


def list_branches(method: MethodGraph) -> dict[Branch, str]:
    """Return each branch of each `cond`, and both outcomes of each selection, with their descriptions."""
    names: dict[Branch, str] = {}
    for node in method.ops():
        if node.target is torch.ops.higher_order.cond:
            for side, body in zip(("true", "false"), ir.bodies(node), strict=True):
                names[body] = f"the {side} branch of the cond {ir.origin(node)}"
        elif _selects(node):
            names[Selection(ir.origin(node), is_empty=True)] = f"a selection of nothing {ir.origin(node)}"
            names[Selection(ir.origin(node), is_empty=False)] = f"a selection of something {ir.origin(node)}"
    return names


def trace_branches(method: MethodGraph, inputs: Sequence[Any], state: dict[str, torch.Tensor]) -> dict[Branch, bool]:
    """Make one call, which updates `state`, and return the branches that it reached. One that fails reaches none.

    Each graph comes with whether it got a float that is not zero, since zeros hide most faults.
    """
    reached: dict[Branch, bool] = {}

    def observe(node: Node, result: Any) -> None:
        if node.op == "placeholder" and isinstance(result, torch.Tensor) and result.is_floating_point():
            reached[node.graph] = reached.get(node.graph, False) or bool(result.any())
        elif node.op != "placeholder":
            reached.setdefault(node.graph, True)  # It takes no floats.
        if _selects(node):
            reached[Selection(ir.origin(node), is_empty=not result.numel())] = True

    try:
        run(method, inputs, state, observe=observe)
    except (RuntimeError, IndexError):
        return {}
    return reached


def selects_nothing(method: MethodGraph, inputs: Sequence[Any]) -> bool:
    """Return whether any selection is empty in this call."""
    return any(isinstance(branch, Selection) and branch.is_empty for branch in trace_branches(method, inputs, {}))


def list_candidates(method: MethodGraph, deriver: Deriver) -> Iterator[list[Any]]:
    """Yield inputs that are likely to change a condition: of either sign, small, large, and around its thresholds."""
    fresh = deriver.draw_fresh()
    for factor in _FACTORS:
        yield deriver.change(fresh, Signal, lambda x, _, by=factor: x.abs() * by)
    for threshold in _list_thresholds(method):
        for value in (threshold + 1, threshold - 1, threshold):
            yield deriver.change(fresh, Signal, lambda x, _, at=value: at + x / (2 * x.abs().max().clamp(min=1)))
            for role in (Positions | Integers, Tokens, Signal):
                yield deriver.change(fresh, role, lambda x, _, at=value: torch.full(x.shape, at))
    yield from _flip_each_mask(fresh, deriver)
    for _ in range(_DRAWS):
        yield deriver.draw_fresh()


def count_affordable_calls(method: MethodGraph) -> int:
    """Return how many calls to spend on the search for an empty selection. In a large detector, few can be empty."""
    work = sum(op_info.flops(node) + _WORK_OF_AN_OP for node in method.ops())
    return max(int(_MOST_WORK / max(work, 1)), 2)


def _selects(node: Node) -> bool:
    return ir.has_mark(node, ir.Mark.FINDS_A_SIZE) and op_info.family(node) in _SELECTING


def _flip_each_mask(inputs: Sequence[Any], deriver: Deriver) -> Iterator[list[Any]]:
    flipped = deriver.change(inputs, Mask, lambda x, mask: torch.where(x == mask.shown, mask.hidden, mask.shown))
    for index, x in enumerate(flipped):
        if isinstance(x, torch.Tensor) and not torch.equal(x, inputs[index]):
            yield [*inputs[:index], x, *inputs[index + 1 :]]


def _list_thresholds(method: MethodGraph) -> list[float]:
    """List the single numbers with which the method compares anything."""
    thresholds = {0.0}
    for node in method.ops():
        for operand in node.args if op_info.family(node) in _COMPARISONS else ():
            data = ir.constant(operand) if isinstance(operand, Node) else operand
            if isinstance(data, int | float) or (isinstance(data, torch.Tensor) and data.numel() == 1):
                thresholds.add(float(data))
    return sorted(value for value in thresholds if abs(value) < 1e9)
