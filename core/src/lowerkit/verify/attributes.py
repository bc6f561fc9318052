"""Finds the Python attributes in which a model keeps something from call to call. Its program has none of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lowerkit.model_state.restore import RestorePoint
from lowerkit.model_state.snapshot import Snapshot
from lowerkit.upstream.pytorch import pytree


def find_drifting_attributes(
    model: nn.Module, restore_point: RestorePoint, call_again: Callable[[], object]
) -> list[str]:
    """Return the attributes that change if the model's last call is repeated, as a counter or a history does.

    A cache that is filled once does not, and nor does the latest result, which a model may keep to be looked at.
    The gradients that a `backward` adds up in the parameters are left out, since only an optimizer reads them.
    """
    changed = [path.removesuffix(".data") for path in restore_point.changed_attributes()]

    def find_owner(path: str) -> str | None:
        return next((one for one in changed if path == one or path.startswith((f"{one}.", f"{one}["))), None)

    snapshot = Snapshot([model])
    contents = {path: (x, x.clone()) for path, x in snapshot.tensors.items() if find_owner(path)}
    call_again()
    changed += restore_point.changed_attributes()
    # A tensor that gets other memory is judged by its contents.
    paths = [path for path, old, new in snapshot.list_changes() if not (path.endswith(".data") or _are_alike(old, new))]
    paths += [path for path, (now, before) in contents.items() if not _are_alike(before, now)]
    owners = dict.fromkeys(filter(None, map(find_owner, paths)))
    return [owner for owner in owners if not owner.endswith(".grad")]


def _are_alike(old: Any, new: Any) -> bool:
    """Compare numbers, tensors and their containers. Of any other object only the type is known."""
    (old_leaves, old_form), (new_leaves, new_form) = pytree.tree_flatten(old), pytree.tree_flatten(new)
    return old_form == new_form and all(map(_are_leaves_alike, old_leaves, new_leaves))


def _are_leaves_alike(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        is_comparable = old.layout == torch.strided and (old.shape, old.dtype) == (new.shape, new.dtype)
        return bool(torch.isclose(old, new, equal_nan=True).all()) if is_comparable else old.shape == new.shape
    return type(old) is type(new) and (not isinstance(old, int | float | str | bytes) or bool(old == new))
