"""The table of rewrites."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from torch.fx import Node

F = TypeVar("F", bound=Callable[..., Any])
_REWRITES: dict[Any, list[Callable[..., Any]]] = defaultdict(list)


def rewrites_of(node: Node) -> list[Callable[..., Any]]:
    return _REWRITES.get(node.target, [])
