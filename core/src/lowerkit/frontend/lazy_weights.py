"""Lets Dynamo trace a model with lazy weights, though it takes no subclass of Tensor that it does not know."""

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from lowerkit.ir.lazy import LazyTensor
from lowerkit.upstream.pytorch import registered_in, storage_of


def hide_lazy_weights(model: nn.Module) -> dict[int, Tensor]:
    """Put a plain tensor in the place of each lazy one, and return the lazy ones by the storage of those.

    The plain tensors are never read or written, so the system gives them no memory. The caller restores the model.
    """
    stand_ins: dict[int, Tensor] = {}
    hidden: dict[int, Tensor] = {}
    for table in (table for module in model.modules() for table in registered_in(module)):
        for name, held in table.items():
            if isinstance(held, LazyTensor):
                if id(held) not in stand_ins:  # Tied weights stay tied.
                    plain = torch.empty_strided(held.shape, held.stride(), dtype=held.dtype)
                    stand_ins[id(held)] = nn.Parameter(plain, False) if isinstance(held, nn.Parameter) else plain
                    hidden[storage_of(plain)] = held
                table[name] = stand_ins[id(held)]
    return hidden


def reveal_lazy_weights(program: ExportedProgram, hidden: dict[int, Tensor]) -> None:
    """Give the program the lazy tensors that `hide_lazy_weights` has taken out of its model."""
    for table in (program.state_dict, program.constants):
        for name, held in table.items():
            if isinstance(held, Tensor) and storage_of(held) in hidden:
                table[name] = hidden[storage_of(held)]
