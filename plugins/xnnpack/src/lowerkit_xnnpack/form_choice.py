"""Gives each large layer its best form, within a limit on the growth of the weights.

Which form is best is measured by `tune`, or estimated by `cost_model`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence

from lowerkit.plugin import Stored, example, in_order, rewrite_nodes
from lowerkit_xnnpack.layer_forms import Form, group_layers, list_forms

# With fewer multiply-adds than this a layer takes too little time to tell its forms apart.
_MANY_PRODUCTS = 1 << 19


class Group(ABC):
    """Layers that take a form together."""

    def __init__(self, layers: Sequence[Stored], forms: Mapping[str, Form]) -> None:
        self.layers, self.forms = layers, forms
        self.chosen = self.usual = next(iter(forms))
        self.saving = 0.0
        self._ruled_out: set[str] = set()

    @abstractmethod
    def find_best_form(self, ruled_out: Collection[str]) -> tuple[str, float]:
        """Return the name of the best form, and what it saves over the usual one, in a unit that all groups share."""

    def choose(self) -> None:
        self.chosen, self.saving = self.find_best_form(self._ruled_out)

    def choose_another(self) -> None:
        self._ruled_out.add(self.chosen)
        self.choose()

    def count_added_bytes(self, name: str) -> float:
        """Return what a form adds to the file. A weight that other ops use stays in it beside the form's own."""
        if name == self.usual:
            return 0
        growth, weights = self.forms[name].growth, [layer.inputs[1] for layer in self.layers]
        return sum(x.data.nbytes * (growth if x.shared else growth - 1) for x in weights if x.data is not None)


def list_large_layers(outputs: Sequence[Stored]) -> Iterator[tuple[list[Stored], dict[str, Form]]]:
    """Yield each group of layers that is worth a choice, with its forms."""
    for layers in group_layers(outputs):
        if count_products(layers[0]) >= _MANY_PRODUCTS and len(forms := list_forms(layers)) > 1:
            yield layers, forms


def count_products(layer: Stored) -> int:
    """Return the multiply-adds of a layer in its usual form."""
    return math.prod(map(example, layer.shape[:-1] + layer.inputs[1].shape))


def apply_best_forms(outputs: Sequence[Stored], groups: Sequence[Group], max_growth: float | None) -> list[Stored]:
    """Rewrite the graph in place, and return its new outputs."""
    for group in groups:
        group.choose()
    if max_growth is not None:
        # A shared constant is left out, since each partition that uses it would count it again.
        own_bytes = sum(node.data.nbytes for node in in_order(outputs) if node.data is not None and not node.shared)
        _limit_growth(groups, (max_growth - 1) * own_bytes)

    group_of = {layer: group for group in groups if group.chosen != group.usual for layer in group.layers}
    replacements: dict[Stored, Stored] = {}

    def apply_form(node: Stored) -> Stored | None:
        if (group := group_of.get(node)) and node not in replacements:  # The first layer of a group replaces them all.
            replacements.update(zip(group.layers, group.forms[group.chosen].build(node.inputs[0]), strict=True))
        return replacements.get(node)

    return rewrite_nodes(outputs, apply_form)


def _limit_growth(groups: Sequence[Group], most_bytes: float) -> None:
    """Rule out the forms that save least for their bytes, until the chosen ones add no more than `most_bytes`."""
    while True:
        added = {group: size for group in groups if (size := group.count_added_bytes(group.chosen)) > 0}
        if sum(added.values()) <= most_bytes:
            return
        min(added, key=lambda group: group.saving / added[group]).choose_another()
