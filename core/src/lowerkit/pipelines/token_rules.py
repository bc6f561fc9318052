"""The settings of generation that forbid, force or discourage a token, as transformers understands them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# These are the settings that are stored in a file, and followed.
SETTINGS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "bos_token_id",
    "decoder_start_token_id",
    "encoder_no_repeat_ngram_size",
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "suppress_tokens",
)


def as_list(ids: Any) -> list[int]:
    """Return the tokens of a setting that may have none, one, or a list."""
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


@dataclass(frozen=True)
class TokenRules:
    """The rules for one text. Its lengths count the prompt too.

    Attributes:
        source: The tokens that an encoder has read, if there is one.
    """

    config: Mapping[str, Any]
    prompt_length: int
    max_length: int
    source: Sequence[int] = ()

    @property
    def ends(self) -> list[int]:
        return as_list(self.config.get("eos_token_id"))

    def apply(self, logits: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
        """Return the scores of the token that follows these."""
        scores = logits.clone()
        if (penalty := self.config.get("repetition_penalty", 1)) != 1:
            seen = torch.tensor(tokens)
            scores[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        scores[[token for token in self._list_forbidden(tokens) if token < len(scores)]] = -math.inf
        if forced := self._list_forced(tokens):
            scores.fill_(-math.inf)
            scores[forced] = 0
        return scores

    def _list_forced(self, tokens: Sequence[int]) -> list[int]:
        last = as_list(self.config.get("forced_eos_token_id")) if len(tokens) == self.max_length - 1 else []
        first = as_list(self.config.get("forced_bos_token_id")) if len(tokens) == 1 else []
        return last or first

    def _list_forbidden(self, tokens: Sequence[int]) -> Iterator[int]:
        config, written = self.config, len(tokens) - self.prompt_length
        yield from config.get("suppress_tokens", ())
        if written == 0:
            yield from config.get("begin_suppress_tokens", ())
        if len(tokens) < config.get("min_length", 0) or written < config.get("min_new_tokens", 0):
            yield from self.ends
        phrases = [
            phrase for phrase in config.get("bad_words_ids", ()) if len(phrase) > 1 or phrase[0] not in self.ends
        ]
        phrases += _list_ngrams(tokens, config.get("no_repeat_ngram_size", 0))
        phrases += _list_ngrams(self.source, config.get("encoder_no_repeat_ngram_size", 0))
        for *start, last in phrases:
            if not start or list(tokens[-len(start) :]) == start:
                yield last


def _list_ngrams(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[start : start + size] for start in range(len(tokens) - size + 1)] if size else []
