"""The checks with which a program refuses a call that does not fit what its cache holds."""

import torch
from torch import Tensor, nn


def require_known_ids(ids: Tensor, vocabulary_size: int) -> None:
    torch._assert_async(
        ((ids >= 0) & (ids < vocabulary_size)).all(),
        f"A token id is outside the vocabulary, whose ids are 0 to {vocabulary_size - 1}.",
    )


class CacheChecks(nn.Module):
    """Counts the tokens in a cache. What lies behind them was left by an earlier text, and no call may read it."""

    # This is negative while the cache holds a text of the method `run`.
    length: Tensor
    # This is the highest position that has been written since the last call at position 0.
    highest: Tensor

    def __init__(
        self, max_length: int, vocabulary_size: int, *, can_go_back: bool, longest_step_back: int | None
    ) -> None:
        super().__init__()
        self._max_length, self._vocabulary_size, self._can_go_back = max_length, vocabulary_size, can_go_back
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64), persistent=False)
        self._longest_step_back = longest_step_back
        if longest_step_back:
            self.register_buffer("highest", torch.zeros(1, dtype=torch.int64), persistent=False)

    def forward(self, input_ids: Tensor, cache_position: Tensor) -> None:
        start, count = cache_position[:1], input_ids.shape[1]
        end = start + count
        if not input_ids.is_floating_point():  # Some models are given the tokens' embeddings.
            require_known_ids(input_ids, self._vocabulary_size)
        torch._assert_async(
            (cache_position == start + torch.arange(count)).all(),
            "The cache positions are not consecutive. Give one for each token, counting up by 1.",
        )
        torch._assert_async(start >= 0, "A cache position is negative.")
        torch._assert_async(
            end <= self._max_length,
            f"The text runs past the end of the cache, which holds {self._max_length} tokens. Start a new text at "
            "position 0.",
        )
        torch._assert_async(
            start <= self.length.clamp(min=0),
            "The cache position skips tokens that the cache has not been given, or that another method has replaced. "
            "Go on after the last call, or start a new text at position 0.",
        )
        if not self._can_go_back:
            torch._assert_async(
                (start == self.length) | (start == 0),
                "This model's recurrent state cannot go back to an earlier cache position. Go on after the last "
                "call, or give the text again from position 0.",
            )
        if self._longest_step_back:
            torch._assert_async(
                (start >= self.highest - self._longest_step_back) | (start == 0),
                "This model's cache keeps only a sliding window, so a call can start at most "
                f"{self._longest_step_back} positions before the highest one so far. Give the text again from "
                "position 0.",
            )
            self.highest.copy_(torch.maximum(self.highest * (start != 0), end - 1))
        self.length.copy_(end)
