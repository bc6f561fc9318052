"""Lets a mapping that pytree does not know, such as a tokenizer's `BatchEncoding`, be an argument of a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from lowerkit.upstream.trees import pytree


class MappingStandIn(dict[Any, Any]):
    """Has the items of such a mapping. It gives each as an attribute too, and has the methods of its class."""

    def __init__(self, kind: type, items: Iterable[tuple[Any, Any]]) -> None:
        super().__init__(items)
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._kind(dict(self)), name)


pytree.register_pytree_node(
    MappingStandIn,
    lambda held: (list(held.values()), (held._kind, tuple(held))),
    lambda values, context: MappingStandIn(context[0], zip(context[1], values, strict=True)),
    flatten_with_keys_fn=lambda held: (
        [(pytree.MappingKey(key), value) for key, value in held.items()],
        (held._kind, tuple(held)),
    ),
)


def with_stand_ins(inputs: Any) -> Any:
    """Return the inputs with a stand-in for each mapping that pytree does not know."""
    return pytree.tree_map_only(Mapping, lambda x: MappingStandIn(type(x), with_stand_ins(dict(x)).items()), inputs)


def with_plain_dicts(inputs: Any) -> Any:
    """Return the inputs with a dict for each such mapping or stand-in, which is how `dynamic_shapes` sees them."""
    return pytree.tree_map_only(
        Mapping, lambda x: with_plain_dicts(dict(x)), inputs, is_leaf=lambda x: isinstance(x, MappingStandIn)
    )
