"""The nodes of a backend's own graph, and the ways to walk and rewrite a graph of them.

A graph is known by its outputs, since each node holds its inputs.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from lowerkit.ir.quantized import QParams, QuantizedWeight
from lowerkit.ir.types import Shape

# These are the `bounds` of a kernel that does not clamp its result.
UNBOUNDED = (-math.inf, math.inf)


@dataclass(eq=False)
class Stored:
    """A tensor as it lies in memory, with the kernel that computes it.

    Attributes:
        kind: "Input", "Constant", or the backend's name for the kernel.
        shape: The sizes, from the outermost dim in memory to the innermost.
        params: The kernel's settings.
        bounds: A clamp that the kernel applies to its result.
        data: The values of a constant.
        shared: Whether other ops use the constant too, so that a changed copy of it would be stored twice.
        scales: The scales of a quantized weight that has no zero points.
        qparams: The scale and zero point of a tensor of integers that stands for floats.
        factors: What has been folded into a weight. `data` is yet to be multiplied by these, which `scaled` does.
        quantized: The integers that the floats in `data` stand for, if the constant is a quantized weight.
    """

    kind: str
    shape: Shape
    dtype: torch.dtype
    inputs: tuple["Stored", ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    bounds: tuple[float, float] = UNBOUNDED
    data: torch.Tensor | None = None
    shared: bool = False
    scales: torch.Tensor | None = None
    qparams: QParams | None = None
    factors: tuple[torch.Tensor, ...] = ()
    quantized: QuantizedWeight | None = None

    def scaled(self) -> torch.Tensor:
        """Return the data of a constant, times all its factors."""
        assert self.data is not None
        return reduce(torch.mul, self.factors, self.data)


def in_order(outputs: Sequence[Stored]) -> Iterator[Stored]:
    """Yield every node that `outputs` need, each after its inputs."""
    seen: set[Stored] = set()
    stack = [(node, False) for node in reversed(outputs)]
    while stack:
        node, has_inputs_done = stack.pop()
        if has_inputs_done:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))


def count_readers(outputs: Sequence[Stored]) -> Counter[Stored]:
    """Return how often each node is read. Being an output counts as being read."""
    readers = Counter(outputs)
    for node in in_order(outputs):
        readers.update(node.inputs)
    return readers


def rewrite_nodes(outputs: Sequence[Stored], rewrite: Callable[[Stored], Stored | None]) -> list[Stored]:
    """Offer each node to `rewrite`, which returns its replacement or None, and return the graph's new outputs.

    The graph changes in place. A node's inputs have been replaced by the time it is offered.
    """
    replacements: dict[Stored, Stored] = {}
    for node in list(in_order(outputs)):
        node.inputs = tuple(replacements.get(operand, operand) for operand in node.inputs)
        replacements[node] = rewrite(node) or node
    return [replacements[node] for node in outputs]


def own_outputs(results: Sequence[Stored], copy_kind: str) -> list[Stored]:
    """Return outputs that are each written by a kernel of their own, as most runtimes need.

    A result that is an input, a constant or an earlier result is put through a kernel of `copy_kind`.
    """
    outputs: list[Stored] = []
    for node in results:
        if node.inputs and node not in outputs:
            outputs.append(node)
        else:
            outputs.append(Stored(copy_kind, node.shape, node.dtype, (node,)))
    return outputs
