"""The layers of sentence-transformers that make one row of a text's token states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.protocols import QuantizationHints
from lowerkit.tasks.huggingface.inputs.text_input import TextModel

# Older files have a flag for each mode. The results of several modes are joined in this order.
MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# This is far below any state, and within the range of float16.
_HIDDEN = -1e4


class Pooling(nn.Module):
    """Makes one row of the states that a mask selects. Padding is on the right.

    If the prompt is not included, the mask leaves out the first tokens too.
    """

    def __init__(self, modes: Sequence[str], *, includes_prompt: bool = True) -> None:
        super().__init__()
        if not modes or not set(modes) <= set(MODES_BY_FLAG.values()):
            raise LowerkitError(f"the model is pooled by {list(modes)}, which lowerkit does not know")
        self.modes, self.includes_prompt = list(modes), includes_prompt

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        mask = mask.to(states.dtype)
        return torch.cat([self._pool(mode, states, mask) for mode in self.modes], dim=1)

    def _pool(self, mode: str, states: Tensor, mask: Tensor) -> Tensor:
        if mode == "cls" and self.includes_prompt:
            return states[:, 0]
        if mode == "max":
            return (states + (1 - mask[..., None]) * _HIDDEN).amax(1)
        count = mask.sum(1, keepdim=True).clamp(min=1)
        if mode == "mean":
            weights = mask / count
        elif mode == "mean_sqrt_len_tokens":
            weights = mask / count.sqrt()
        elif mode == "weightedmean":  # Each token counts by its position. A sum of positions would overflow float16.
            shares = mask * torch.ones_like(mask).cumsum(1) / count
            weights = shares / shares.sum(1, keepdim=True).clamp(min=1)
        else:
            weights = mask * (mask.cumsum(1) == (1 if mode == "cls" else count))
        return (weights[:, None] @ states)[:, 0]


class Dense(nn.Module):
    """Its parts have the names under which their weights are saved."""

    def __init__(self, linear: nn.Linear, activation: nn.Module, *, has_residual: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = linear, activation
        self.residual: nn.Module | None = None
        if has_residual:
            sizes = linear.in_features, linear.out_features
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        result = self.activation_function(self.linear(rows))
        return result if self.residual is None else result + self.residual(rows)


class Normalize(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.normalize(rows, dim=1)


class Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, rows: Tensor) -> Tensor:
        return rows[:, : self.width]


class PooledModel(TextModel):
    """An encoder, its pooling and the layers after that. Without a pooling, those layers take a classifier's logits."""

    def __init__(self, model: Any, pooling: Pooling | None, head: nn.Sequential) -> None:
        super().__init__(model, "logits" if pooling is None else "last_hidden_state")
        self.pooling, self.head = pooling, head

    def quantization_hints(self) -> QuantizationHints:
        return QuantizationHints()  # It returns no logits, and no row for each token.

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        return self._finish(super().forward(input_ids, attention_mask, token_type_ids), attention_mask)

    def _finish(self, output: Tensor, mask: Tensor | None) -> Tensor:
        return self.head(output if self.pooling is None else self.pooling(output, mask))


class PooledModelWithOwnMask(PooledModel):
    """The encoder reads a prompt that the pooling leaves out, so each has its own mask."""

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor, pooling_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        return self._finish(TextModel.forward(self, input_ids, attention_mask, token_type_ids), pooling_mask)
