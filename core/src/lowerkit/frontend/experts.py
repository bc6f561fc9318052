"""Traces the experts of a transformers model so that each is a pair of linear layers, run on its own tokens only.

Of transformers' own forms, one loops in Python over the experts that were chosen, and the others copy an expert's
weights for each token or need a grouped product, which no backend has.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowerkit.ir.conditions import upper_bound

# transformers gives these to each module that holds all the experts of a layer in its common layout.
_ATTRIBUTES = ("has_gate", "has_bias", "is_transposed", "down_proj", "_apply_gate")


def route_to_experts(model: nn.Module) -> None:
    """Give each module of experts in the model another `forward`. The caller restores the model."""
    for module in model.modules():
        if all(hasattr(module, name) for name in _ATTRIBUTES):
            module.forward = partial(_run_experts, module)


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    total = torch.zeros_like(hidden_states)
    choices, shares = top_k_index.reshape(-1), top_k_weights.reshape(-1, 1).to(hidden_states.dtype)
    owners = torch.arange(choices.shape[0]) // top_k_index.shape[-1]
    # A router chooses an expert once at most for each token, so memory is planned for one row a token.
    largest = upper_bound(hidden_states.shape[0])
    most_rows = largest if isinstance(largest, int) else hidden_states.shape[0]
    for number in range(experts.down_proj.shape[0]):
        chosen = (choices == number).nonzero().select(1, 0)
        torch._check(chosen.shape[0] <= most_rows)
        tokens = owners.index_select(0, chosen)
        x = hidden_states.index_select(0, tokens)
        if experts.has_gate:
            x = experts._apply_gate(_project(experts, "gate_up_proj", number, x))
        else:
            x = experts.act_fn(_project(experts, "up_proj", number, x))
        x = _project(experts, "down_proj", number, x)
        if getattr(experts, "has_post_expert_norm", False):
            x = experts._apply_post_expert_norm(x, torch.full_like(tokens, number))
        total = total.index_add(0, tokens, x * shares.index_select(0, chosen))
    return total


def _project(experts: Any, name: str, number: int, x: Tensor) -> Tensor:
    weight = getattr(experts, name)[number]
    bias = getattr(experts, f"{name}_bias")[number] if experts.has_bias else None
    return F.linear(x, weight.t() if experts.is_transposed else weight, bias)
