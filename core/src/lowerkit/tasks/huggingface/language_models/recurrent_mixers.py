"""Runs the recurrent layers of a language model, such as Mamba's, in a loop over the tokens of a call.

Their own code for a prompt loops in Python, which export would unroll for one length. Their code for a single token
does not. So that is the body of a `scan`, while the projections before and after it still take all tokens at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lowerkit.tasks.huggingface.language_models.cache_buffers import CacheSlot, copy_cache
from lowerkit.upstream.exporting import scan
from lowerkit.upstream.pytorch import pytree


@dataclass(frozen=True)
class Mixer:
    """A module that updates the recurrent state of one layer. It and its parts are known by their names."""

    name: str
    layer: int
    # These linear layers read the mixer's input, and those give its output.
    first: Sequence[str]
    last: Sequence[str]


@contextmanager
def watching_for_mixers(model: nn.Module, cache: Any) -> Iterator[list[Mixer]]:
    """Yield a list, to which a call in the block adds the mixers of the model. The caller restores the model."""
    mixers: list[Mixer] = []
    # These are the modules that are running, from the outermost in, and the layers whose state each has updated.
    running: list[tuple[nn.Module, list[int]]] = []
    projections: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def leave(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        _, layers = running.pop()
        x = next(iter(_list_tensors((args, kwargs))), None)
        if isinstance(module, nn.Linear) and x is not None:
            projections[module] = x, output
        if layers and x is not None and isinstance(output, Tensor) and output.shape[:2] == x.shape[:2]:
            parts = {part: projections[child] for part, child in module.named_children() if child in projections}
            first = [part for part, (operand, _) in parts.items() if operand is x]
            mixers.append(Mixer(name, layers[0], first, [part for part, (_, y) in parts.items() if y is output]))

    def update(state: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        running[-1][1].append(layer_idx)
        return type(cache).update_recurrent_state(cache, state, layer_idx, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(cache, "update_recurrent_state", update, create=True))
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda module, _: running.append((module, []))))
            stack.enter_context(module.register_forward_hook(partial(leave, name), with_kwargs=True))
        yield mixers


@contextmanager
def token_by_token(model: nn.Module, mixers: Sequence[Mixer], cache: Any, slots: Sequence[CacheSlot]) -> Iterator[None]:
    """Have the mixers loop over the tokens, for a call in the block that has this cache."""
    with ExitStack() as stack:
        for mixer in mixers:
            module = model.get_submodule(mixer.name)
            state = [slot for slot in slots if slot.layer == mixer.layer and slot.is_running_state]
            counts = [slot for slot in slots if slot.layer == mixer.layer and slot.counts_tokens]
            loop = _Loop(module, module.forward, mixer, cache, state, counts)
            stack.enter_context(patch.object(module, "forward", loop.run))
        yield


@dataclass(frozen=True)
class _Loop:
    """Stands for the `forward` of one mixer during one call."""

    module: nn.Module
    forward: Callable[..., Tensor]
    mixer: Mixer
    cache: Any
    state: Sequence[CacheSlot]
    counts: Sequence[CacheSlot]

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        x = _list_tensors((args, kwargs))[0]
        sequences = [x, *(self.module.get_submodule(name)(x) for name in self.mixer.first)]
        outside = (*self.mixer.first, *self.mixer.last)
        named = [*self.module.named_parameters(), *self.module.named_buffers()]
        weights = {name: weight for name, weight in named if name.partition(".")[0] not in outside}

        def step(*operands: Tensor) -> list[Tensor]:
            given = iter(operands)
            cache = copy_cache(self.cache)
            for slot in self.state:
                slot.write(cache, next(given).clone())
            for slot in self.counts:
                slot.write(cache, torch.zeros((), dtype=torch.int64))
            token, *projected = (next(given).unsqueeze(1) for _ in sequences)

            def substitute(argument: Any) -> Any:
                if argument is x or argument is self.cache:
                    return token if argument is x else cache
                return None if _list_tensors(argument) else argument  # One token has no use for a mask or a position.

            own_args, own_kwargs = tuple(map(substitute, args)), {key: substitute(one) for key, one in kwargs.items()}
            y = self._mix_one_token(dict(zip(weights, given, strict=True)), projected, own_args, own_kwargs)
            return [*(slot.read(cache).contiguous() for slot in self.state), y.squeeze(1).clone()]

        start = [slot.read(self.cache) for slot in self.state]
        *end, y = scan(step, start, [sequence.transpose(0, 1) for sequence in sequences], weights.values())
        for slot, tensor in zip(self.state, end, strict=True):
            slot.write(self.cache, tensor)
        y = y.transpose(0, 1)
        for name in self.mixer.last:
            y = self.module.get_submodule(name)(y)
        return y

    def _mix_one_token(self, weights: Mapping[str, Tensor], projected: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
        """Call the mixer with these weights, with its first projections already made, and without its last."""
        forwards: dict[str, Callable[..., Tensor]] = {"": self.forward}
        forwards |= {name: partial(lambda y, _x: y, y) for name, y in zip(self.mixer.first, projected, strict=True)}
        forwards |= dict.fromkeys(self.mixer.last, lambda x: x)
        with ExitStack() as stack:
            for name, forward in forwards.items():
                stack.enter_context(patch.object(self.module.get_submodule(name), "forward", forward))
            return torch.func.functional_call(self.module, dict(weights), args, kwargs)


def _list_tensors(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
