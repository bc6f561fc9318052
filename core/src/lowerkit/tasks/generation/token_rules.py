"""The settings of generation that forbid, force, favour or discourage a token, as transformers understands them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerkit.tasks.generation.json_constraint import JsonConstraint

RULE_SETTINGS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "eos_token_id",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "remove_invalid_values",
    "renormalize_logits",
    "repetition_penalty",
    "sequence_bias",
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
        source: The tokens that an encoder has read, or else those of the prompt.
        constraint: It holds the text to a JSON schema.
    """

    config: Mapping[str, Any]
    prompt_length: int
    max_length: int
    source: Sequence[int] = ()
    constraint: JsonConstraint | None = None

    @property
    def ends(self) -> list[int]:
        return as_list(self.config.get("eos_token_id"))

    @property
    def _start(self) -> int:
        """The text begins after its forced first token."""
        return self.prompt_length + (self.prompt_length == 1 and "forced_bos_token_id" in self.config)

    def is_complete(self, tokens: Sequence[int]) -> bool:
        """Return whether the constraint leaves the text nothing but to end."""
        return self.constraint is not None and self.constraint.is_complete(tokens[self._start :])

    def apply(self, logits: torch.Tensor, tokens: Sequence[int]) -> torch.Tensor:
        """Return the scores of the token that follows these. The rules apply in the order that transformers has."""
        config, scores = self.config, logits.clone()
        if self.constraint is not None:
            scores = self.constraint.restrict(scores, tokens[self._start :])
        for phrase, bias in config.get("sequence_bias", ()):
            if _is_one_short(tokens, phrase):
                scores[phrase[-1]] += bias
        _penalize(scores, self.source, 1 / config.get("encoder_repetition_penalty", 1))
        _penalize(scores, tokens, config.get("repetition_penalty", 1))
        _forbid(scores, self._list_forbidden(tokens))
        if forced := self._list_forced(tokens):
            scores.fill_(-math.inf)
            scores[forced] = 0
        if config.get("remove_invalid_values"):
            scores.nan_to_num_()
        self._favour_the_end(scores, len(tokens) - self.prompt_length)
        _forbid(scores, self._list_suppressed(tokens))
        return scores.log_softmax(-1) if config.get("renormalize_logits") else scores

    def _list_forced(self, tokens: Sequence[int]) -> list[int]:
        last = as_list(self.config.get("forced_eos_token_id")) if len(tokens) == self.max_length - 1 else []
        first = as_list(self.config.get("forced_bos_token_id")) if len(tokens) == 1 else []
        return last or first

    def _list_forbidden(self, tokens: Sequence[int]) -> Iterator[int]:
        config = self.config
        # The least number of new tokens takes the place of the least length.
        least = (
            self.prompt_length + config["min_new_tokens"] if "min_new_tokens" in config else config.get("min_length")
        )
        if len(tokens) < (least or 0):
            yield from self.ends
        phrases = [
            phrase for phrase in config.get("bad_words_ids", ()) if len(phrase) > 1 or phrase[0] not in self.ends
        ]
        phrases += _list_ngrams(tokens, config.get("no_repeat_ngram_size", 0))
        phrases += _list_ngrams(self.source, config.get("encoder_no_repeat_ngram_size", 0))
        yield from (phrase[-1] for phrase in phrases if _is_one_short(tokens, phrase))

    def _list_suppressed(self, tokens: Sequence[int]) -> Iterator[int]:
        yield from self.config.get("suppress_tokens", ())
        if len(tokens) == self._start:
            yield from self.config.get("begin_suppress_tokens", ())

    def _favour_the_end(self, scores: torch.Tensor, written: int) -> None:
        start, factor = self.config.get("exponential_decay_length_penalty", (math.inf, 1))
        if written > start:
            ends = scores[self.ends]
            gain = torch.tensor(factor, dtype=torch.float64) ** (written - start) - 1
            scores[self.ends] = torch.where(ends.isfinite(), ends + ends.abs() * gain, ends)


def _penalize(scores: torch.Tensor, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        seen = [token for token in set(tokens) if token < len(scores)]
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)


def _forbid(scores: torch.Tensor, tokens: Iterable[int]) -> None:
    scores[[token for token in tokens if 0 <= token < len(scores)]] = -math.inf


def _is_one_short(tokens: Sequence[int], phrase: Sequence[int]) -> bool:
    """Return whether the tokens end with all of the phrase but its last token."""
    return len(phrase) == 1 or list(tokens[1 - len(phrase) :]) == list(phrase[:-1])


def _list_ngrams(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[start : start + size] for start in range(len(tokens) - size + 1)] if size else []
