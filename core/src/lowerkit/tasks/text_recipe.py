"""What the recipes share whose one method reads a whole text: they can pad it for a backend with fixed shapes."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from lowerkit.errors import LowerkitError
from lowerkit.settings import Method
from lowerkit.tasks.media.text import pad_to_listed_length
from lowerkit.tasks.recipe import Recipe

# Padding may move a result by this share of its norm, as the order of float32's additions does.
_MOST_CHANGE = 1e-3


class TextRecipe(Recipe):
    """A recipe whose `forward` is a `TextModel`, and whose settings have those of a `TextInput`."""

    def with_fixed_shapes(self, enumerated: Mapping[tuple[str, ...], Sequence[tuple[int, ...]]], /) -> "TextRecipe":
        """Return the recipe that reads one text at a time, and pads it to an enumerated length or else to the limit."""
        if enumerated and ("length",) not in enumerated:
            return self
        limit, method = self.stored.settings["max_length"], self.methods["forward"]
        lengths = sorted(length for (length,) in enumerated.get(("length",), [(limit,)]))
        if lengths[-1] < limit:
            raise LowerkitError(
                f"the longest of the enumerated lengths is {lengths[-1]}, and the task takes texts of {limit} tokens. "
                f"List {limit} too, or give the task max_length={lengths[-1]}"
            )
        names = list(dict.fromkeys(["input_ids", "attention_mask", *self.stored.settings["inputs"]]))
        settings = {**self.stored.settings, "inputs": names, "max_batch": 1, "lengths": lengths}
        module = copy.copy(method.module)
        module.has_mask = True
        # Half of the example is enough, and leaves room for padding however low the limit is.
        half = (method.inputs["input_ids"].shape[1] + 1) // 2
        tokens = [method.inputs.get(name, torch.ones_like(method.inputs["input_ids"]))[:, :half] for name in names]
        _require_padding_is_ignored(module, tokens, {**settings, "lengths": [2 * half]})

        example = dict(zip(names, pad_to_listed_length(settings, tokens), strict=True))
        shapes = {name: {1: Dim("length", max=limit)} for name in names} if enumerated else None
        twin = copy.copy(self)
        twin.stored = replace(self.stored, settings=settings)
        twin.methods = {"forward": Method(module, example, dynamic_shapes=shapes)}
        twin.in_float = [module if part is method.module else part for part in self.in_float]
        return twin


def _require_padding_is_ignored(module: Any, tokens: Sequence[torch.Tensor], settings: Mapping[str, Any]) -> None:
    with torch.no_grad():
        wanted, got = module(*tokens), module(*pad_to_listed_length(settings, tokens))
    if (got[:, : wanted.shape[1]] - wanted).norm() > _MOST_CHANGE * wanted.norm():
        raise LowerkitError(
            "padding changes this model's result, even with its attention mask, so its texts cannot be padded to fixed "
            "lengths. Lower it for a backend that takes dynamic shapes, such as xnnpack"
        )
