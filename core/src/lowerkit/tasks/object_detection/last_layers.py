"""Finds the layers that give a detector's scores and boxes, which stay in float.

Among thousands of candidates only a few are objects. To calibration their logits and offsets are outliers, so the range
of int8 may end below them. The quantizer itself knows only not to clip what a sigmoid reads.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lowerkit.upstream.trees import pytree


class _Sources(TorchFunctionMode):
    """Knows for each tensor the layers whose results reach it through no other layer."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: Any = WeakIdKeyDictionary()

    def find(self, values: Any) -> set[nn.Module]:
        return {layer for tensor in _list_tensors(values) for layer in self._layers.get(tensor, ())}

    def note_layer(self, layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        self._layers[output] = {layer}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, layers = function(*args, **kwargs or {}), self.find((args, kwargs))
        for tensor in _list_tensors(args[0] if function is Tensor.__setitem__ else result):
            self._layers[tensor] = layers
        return result


def find_last_layers(module: nn.Module, arguments: Sequence[Tensor]) -> list[nn.Module]:
    """Return the convolutions and linear layers behind which the module's results pass through no other."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear)]
    with ExitStack() as hooks, _Sources() as sources:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(sources.note_layer))
        last = sources.find(module(*arguments))
    return [layer for layer in layers if layer in last]


def _list_tensors(values: Any) -> list[Tensor]:
    return [value for value in pytree.tree_leaves(values) if isinstance(value, Tensor)]
