"""The settings of generation that forbid, force, favour or discourage a token, and those that end a text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.generation.settings import read_stop_strings
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.tokenization.detokenizer import CompiledDetokenizer
from lowerkit.tasks.tokenization.text import find_literal


class Ending(IntEnum):
    """Why a text has ended. `run` returns this as its third output."""

    NOT_YET = 0
    END_TOKEN = 1
    STOP_STRING = 2
    LENGTH = 3
    CACHE_FULL = 4


@dataclass(frozen=True)
class RoutineRules:
    """The rules for one text. Its lengths count the prompt too.

    Attributes:
        at_limit: The `Ending` of a text that reaches `max_length`.
        source: The tokens that an encoder has read, or else those of the prompt.
    """

    config: Mapping[str, Any]
    detokenizer: CompiledDetokenizer
    repetition_penalty: Number
    prompt_length: Number
    max_length: Number
    at_limit: Number
    source: Array

    @property
    def ends(self) -> list[int]:
        return as_list(self.config.get("eos_token_id"))

    def apply(self, scores: Array, tokens: Array) -> Array:
        """Change in place the scores of the token that follows these. The order of the rules is transformers'."""
        config = self.config
        for phrase, bias in config.get("sequence_bias", ()):
            completing = _complete_phrases(tokens, [phrase])
            scores[completing] = scores[completing] + float(bias)
        if (penalty := config.get("encoder_repetition_penalty", 1)) != 1:
            _penalize(scores, self.source, 1 / penalty)
        with asm.when(self.repetition_penalty != 1):
            _penalize(scores, tokens, self.repetition_penalty)
        self._forbid_phrases(scores, tokens)
        for name, length in (("forced_bos_token_id", 1), ("forced_eos_token_id", self.max_length - 1)):
            if forced := [given] if isinstance(given := config.get(name), Number) else as_list(given):
                with asm.when(tokens.size == length):
                    scores.set(asm.full(scores.size, -math.inf, scores.dtype, scores.room))
                    scores[asm.array(forced)] = 0
        if config.get("remove_invalid_values"):
            largest = torch.finfo(scores.dtype).max
            scores.set(scores.fill_where(scores != scores, 0).clamp(-largest, largest))  # noqa: PLR0124
        self._favour_the_end(scores, tokens.size - self.prompt_length, tokens.room)
        _forbid(scores, asm.array(config.get("suppress_tokens", ())))
        if suppressed := config.get("begin_suppress_tokens"):
            # The text begins after its forced first token.
            has_forced_first = (self.prompt_length == 1) & ("forced_bos_token_id" in config)
            with asm.when(tokens.size == self.prompt_length + asm.where(has_forced_first, 1, 0)):
                _forbid(scores, asm.array(suppressed))
        return scores.log_softmax() if config.get("renormalize_logits") else scores

    def find_ending(self, tokens: Array) -> Number:
        """Return why the text ends with its last token, if it does."""
        is_at_limit = tokens.size >= self.max_length
        ending = asm.where(is_at_limit, self.at_limit, int(Ending.NOT_YET))
        for text in read_stop_strings("stop_strings", self.config.get("stop_strings", ())):
            with asm.when(self._completes(tokens, text.encode())):
                ending.set(int(Ending.STOP_STRING))
        # An end token that was forced at the limit does not make the text whole.
        was_forced = is_at_limit & ("forced_eos_token_id" in self.config)
        with asm.when((asm.array(self.ends) == tokens[-1]).any() & ~was_forced):
            ending.set(int(Ending.END_TOKEN))
        return ending

    def _completes(self, tokens: Array, text: bytes) -> Number:
        """Return whether the text ends in the last token. It may start in earlier ones, and in the prompt."""
        last_tokens = tokens.narrow(-len(text), None, len(text))
        data, sources = self.detokenizer.spell(self.detokenizer.keep_shown(last_tokens, shows_special_tokens=True))
        ends_in_last = asm.shift(sources == last_tokens.size - 1, len(text) - 1, False)
        return (find_literal(data, text.decode("latin-1")) & ends_in_last).any()

    def _forbid_phrases(self, scores: Array, tokens: Array) -> None:
        config = self.config
        # The least number of new tokens takes the place of the least length.
        if "min_new_tokens" in config or "min_length" in config:
            least = (
                self.prompt_length + config["min_new_tokens"] if "min_new_tokens" in config else config["min_length"]
            )
            with asm.when(tokens.size < least):
                _forbid(scores, asm.array(self.ends))
        phrases = [one for one in config.get("bad_words_ids", ()) if len(one) > 1 or one[0] not in self.ends]
        for length in sorted(set(map(len, phrases))):
            _forbid(scores, _complete_phrases(tokens, [one for one in phrases if len(one) == length]))
        for name, text in (("no_repeat_ngram_size", tokens), ("encoder_no_repeat_ngram_size", self.source)):
            if size := config.get(name):
                count = asm.larger(text.size - size + 1, 0)
                _forbid(scores, _complete(tokens, [text[place : count + place] for place in range(size)]))

    def _favour_the_end(self, scores: Array, written: Number, most: int) -> None:
        if "exponential_decay_length_penalty" in self.config and self.ends:
            start, factor = self.config["exponential_decay_length_penalty"]
            with np.errstate(over="ignore"):
                gains = np.minimum(float(factor) ** (np.arange(most + 1) - start), torch.finfo(scores.dtype).max) - 1
            with asm.when(written > start):
                ends = scores[asm.array(self.ends)]
                raised = ends + ends.abs() * asm.constant(gains, torch.float64)[written]
                scores[asm.array(self.ends)] = asm.where(ends.abs() < math.inf, raised, ends)


def _complete_phrases(tokens: Array, phrases: Iterable[Sequence[int]]) -> Array:
    return _complete(tokens, [asm.array(column) for column in zip(*phrases, strict=True)])


def _complete(tokens: Array, columns: Sequence[Array]) -> Array:
    """Return the last token of each phrase with whose others the text ends. A column has a token of each phrase."""
    *earlier, last = columns
    padded, matches = asm.cat(asm.array([-1] * len(columns)), tokens), last >= 0
    for place, column in enumerate(earlier, -len(earlier)):
        matches &= column == padded[place]
    return last[matches]


def _penalize(scores: Array, tokens: Array, penalty: Number | float) -> None:
    tokens = tokens[tokens < scores.size]
    seen = scores[tokens]
    scores[tokens] = asm.where(seen < 0, seen * penalty, seen / penalty)


def _forbid(scores: Array, tokens: Array) -> None:
    scores[tokens[(tokens >= 0) & (tokens < scores.size)]] = -math.inf
