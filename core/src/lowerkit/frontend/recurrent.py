"""Traces an LSTM, GRU or RNN whose length is not fixed as a loop. Export would unroll it for the example's length."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowerkit.ir.recurrent import CELLS, Cell, Layers, stack_layers, take_step
from lowerkit.upstream.exporting import scan

# To be quantized, a layer is taken apart into its steps. With more than this in all, that would take too long.
_MOST_STEPS_TO_UNROLL = 256


class RecurrentTracer:
    """Stands in for the recurrent layers and for packing, in one trace.

    A packed sequence keeps its meaning, and is also remembered in its padded form, on which the layers run.
    """

    def __init__(self, *, takes_layers_apart: bool) -> None:
        """If the layers are to be taken apart later, a long one is traced as a loop even if its length is fixed."""
        self._takes_layers_apart = takes_layers_apart
        # By the id of a `batch_sizes`, this has that tensor and the [steps, batch] mask of the steps that exist.
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}
        # By the id of a packed sequence's data, this has that tensor and its padded form, with zeros as padding.
        self._padded: dict[int, tuple[Tensor, Tensor]] = {}

    def list_substitutes(self) -> dict[Any, Callable[..., Any]]:
        """Return the substitute for each function, as `substitutes` describes them."""
        return {
            **{getattr(torch, name): partial(self._run_layers, cell) for name, cell in CELLS.items()},
            torch._pack_padded_sequence: self._pack,
            torch._pad_packed_sequence: self._pad,
            Tensor.__getitem__: self._read_batch_size,
        }

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        mask = torch.arange(x.shape[0]).unsqueeze(1) < lengths
        longest: Any = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[0])
        batch_sizes = mask.sum(1).narrow(0, 0, longest)
        self._masks[id(batch_sizes)] = batch_sizes, mask
        return self._select_steps(x, mask), batch_sizes

    def _select_steps(self, x: Tensor, mask: Tensor) -> Tensor:
        data = x[mask]
        self._padded[id(data)] = data, torch.where(mask.reshape(*mask.shape, *[1] * (x.dim() - 2)), x, 0)
        return data

    def _as_padded(self, data: Tensor, mask: Tensor) -> Tensor:
        if id(data) in self._padded:
            return self._padded[id(data)][1]
        rows = torch.cat([data.new_zeros(1, *data.shape[1:]), data])
        places = mask.flatten().long().cumsum(0) * mask.flatten()
        return rows.index_select(0, places).unflatten(0, mask.shape)

    def _pad(self, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: Any) -> Any:
        if id(batch_sizes) not in self._masks:
            return NotImplemented
        mask = self._masks[id(batch_sizes)][1]
        x = self._as_padded(data, mask)
        if padding:
            x = torch.where(mask.reshape(*mask.shape, *[1] * (x.dim() - 2)), x, padding)
        if isinstance(length, int) and isinstance(x.shape[0], int) and length > x.shape[0]:
            x = torch.cat([x, x.new_full((length - x.shape[0], *x.shape[1:]), padding)])
        x = x.narrow(0, 0, length)
        return x.transpose(0, 1) if batch_first else x, mask.sum(0)

    def _read_batch_size(self, x: Tensor, index: Any) -> Any:
        """Give the layers `batch_sizes[0]`, which they need as a number."""
        is_batch_size = id(x) in self._masks and isinstance(index, int) and index == 0
        return self._masks[id(x)][1].shape[1] if is_batch_size else NotImplemented

    def _run_layers(self, cell: Cell, x: Tensor, *arguments: Any) -> Any:
        if id(arguments[0]) in self._masks:
            batch_sizes, start, *settings = arguments
            mask = self._masks[id(batch_sizes)][1]
            y, *ends = stack_layers(partial(_loop, cell, mask), self._as_padded(x, mask), start, Layers(*settings))
            return self._select_steps(y, mask), *ends
        start, *settings, batch_first = arguments
        is_packed_elsewhere = not isinstance(settings[1], bool)
        if is_packed_elsewhere or not self._needs_a_loop(x.shape[1 if batch_first else 0], Layers(*settings)):
            return NotImplemented
        x = x.transpose(0, 1) if batch_first else x
        y, *ends = stack_layers(partial(_loop, cell, None), x, start, Layers(*settings))
        return y.transpose(0, 1) if batch_first else y, *ends

    def _needs_a_loop(self, length: int | torch.SymInt, layers: Layers) -> bool:
        if isinstance(length, torch.SymInt):
            return True
        return self._takes_layers_apart and length * layers.depth * layers.directions > _MOST_STEPS_TO_UNROLL


def _loop(
    cell: Cell,
    mask: Tensor | None,
    start: Sequence[Tensor],
    projected: Tensor,
    weights: Mapping[str, Tensor],
    is_backwards: bool,
) -> list[Tensor]:
    """Return the last state and all the outputs. `mask` is False at each step that leaves the state as it is."""
    sequences = [projected] if mask is None else [projected, mask.unsqueeze(-1).to(projected.dtype)]
    if is_backwards:
        sequences = [sequence.flip(0) for sequence in sequences]

    def step(*arguments: Tensor) -> list[Tensor]:
        state, (x, *exists) = arguments[: len(start)], arguments[len(start) : -len(weights)]
        new = take_step(cell, x, state, dict(zip(weights, arguments[-len(weights) :], strict=True)))
        if exists:  # Unlike `where`, this arithmetic can stay in the delegate.
            new = [exists[0] * after + (1 - exists[0]) * before for before, after in zip(state, new, strict=True)]
        return [*new, new[0].clone()]

    *end, y = scan(step, [part.clone() for part in start], sequences, weights.values())
    return [*end, y.flip(0) if is_backwards else y]
