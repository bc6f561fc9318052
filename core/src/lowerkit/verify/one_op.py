"""Makes a model of one op, with the operands that it gets in a failing call."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from lowerkit import files, ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph
from lowerkit.upstream.pytorch import pytree
from lowerkit.verify.calls import Probe
from lowerkit.verify.probes import replay


class OneOp(nn.Module):
    """A module that takes the op's run-time operands, holds its constants, and returns the results that are used."""

    def __init__(self, node: Node, arguments: Any) -> None:
        super().__init__()
        self.op: Callable[..., Any] = node.target  # type: ignore[assignment]
        self.used = sorted(getitem.args[1] for getitem in ir.getitems(node))  # type: ignore[type-var]
        self.leaves, self.spec = pytree.tree_flatten(arguments)
        sources = pytree.tree_leaves((node.args, node.kwargs))
        self.places = [
            place
            for place, (leaf, source) in enumerate(zip(self.leaves, sources, strict=True))
            if isinstance(leaf, torch.Tensor) and ir.constant(source) is None
        ]
        self.inputs = tuple(self.leaves[place].contiguous() for place in self.places)

    def forward(self, *inputs: torch.Tensor) -> Any:
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, inputs, strict=True):
            leaves[place] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        result = self.op(*args, **kwargs)
        return [result[index] for index in self.used] or result

    def save(self, path: Path) -> None:
        """Save it as a .pt2, with its inputs."""
        archive = io.BytesIO()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.export.save(torch.export.export(self, self.inputs), archive)
        except (OSError, RuntimeError) as error:
            raise LowerkitError(f"cannot save the reproducer {path}: {error}") from error
        files.write({path: archive.getvalue()})


def isolate_ops(
    methods: Sequence[MethodGraph], probes: Sequence[Probe], wanted: Callable[[Node], bool]
) -> dict[Node, OneOp]:
    """Return the wanted ops of `methods`, each as it runs in the last of the calls that reaches it."""
    isolated: dict[Node, OneOp] = {}

    def watcher(node: Node, arguments: Any) -> Any:
        if wanted(node):
            isolated[node] = OneOp(node, arguments)
        return arguments

    replay(probes, watcher, graphs=methods)
    return isolated
