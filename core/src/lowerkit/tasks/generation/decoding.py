"""The loop that writes one token after another, on a method with a cache."""

import math
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from lowerkit.tasks.generation.beam_search import search_beams
from lowerkit.tasks.generation.drafts import DRAFT_MARK, find_draft
from lowerkit.tasks.generation.json_constraint import JsonConstraint
from lowerkit.tasks.generation.prefixes import count_common_prefix
from lowerkit.tasks.generation.sampling import Sampler
from lowerkit.tasks.generation.settings import read_stop_strings
from lowerkit.tasks.generation.streams import FinishReason, Stream
from lowerkit.tasks.generation.token_rules import TokenRules
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.media.text import UNFINISHED, Tokenizer
from lowerkit.tasks.stored import GENERATION_CONFIG, StoredTask

# A prompt is read in calls of at most this many tokens. A longer call is slower for each token, since attention scores
# each of them against all of the others before it masks the later ones.
LONGEST_CHUNK = 256


class Decoder:
    """Calls a method with a cache, and knows which tokens that holds.

    So a conversation reads only its new turn, and two texts that are written by turns both come out right.

    Attributes:
        config: The file's settings of generation.
        capacity: The most tokens that a text can have, with its prompt.
    """

    def __init__(self, stored: StoredTask, methods: Methods, method: str, tokenizer: Tokenizer) -> None:
        self.config = stored.read_json(GENERATION_CONFIG)
        self.capacity: int = stored.settings["cache_length"]
        self._per_call: int = min(stored.settings["max_tokens_per_call"], LONGEST_CHUNK)
        self._can_go_back: bool = stored.settings.get("cache_can_go_back", False)
        self._longest_step_back: int = stored.settings.get("longest_step_back") or self.capacity
        self._longest_draft: int = stored.settings.get("max_draft_tokens", 0)
        self._method, self._tokenizer = methods[method], tokenizer
        self._lock = threading.Lock()
        self._cached: list[int] = []
        # These are the logits after each of the cache's last tokens, which are a draft and the token before it.
        self._logits = torch.empty(0)
        # This is the greatest length that the cache has had since its last call at position 0.
        self._reached = 0
        self._encoded: Any = None

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        sampler: Sampler | None,
        encoded: Any = None,
        source: Sequence[int] = (),
        config: Mapping[str, Any] | None = None,
        constraint: JsonConstraint | None = None,
    ) -> Stream[int]:
        """Yield new tokens up to the one that ends the text.

        Args:
            prompt: The tokens with which the text starts.
            max_new_tokens: The text also ends when the cache is full.
            sampler: It picks each token. Without one, they are found by beam search, and come all at the end.
            encoded: What `predict` takes under this name.
            source: The tokens that the encoder has read.
            config: The settings, if they are not the file's.
            constraint: It holds the text to a JSON schema.
        """
        longest = len(prompt) + max_new_tokens
        rules = TokenRules(config or self.config, len(prompt), min(longest, self.capacity), source, constraint)
        ending = _Ending(rules, "length" if longest <= self.capacity else "cache_full", self._tokenizer)
        return Stream(self._write(list(prompt), rules, ending, sampler, encoded))

    def _write(
        self,
        tokens: list[int],
        rules: TokenRules,
        ending: "_Ending",
        sampler: Sampler | None,
        encoded: Any,
    ) -> Generator[int, None, FinishReason | None]:
        if len(tokens) >= rules.max_length:
            return ending.at_limit
        if sampler is None:
            best = search_beams(tokens, partial(self.predict, encoded=encoded), ending.find_reason, rules)
            yield from best[len(tokens) :]
            return ending.find_reason(best)
        longest_draft = min(self._longest_draft, rules.config.get("max_draft_tokens", self._longest_draft))
        while True:
            logits = self.predict(tokens, encoded, min(longest_draft, rules.max_length - len(tokens) - 1))
            tokens.append(sampler.pick(rules.apply(logits, tokens)))
            yield tokens[-1]
            if reason := ending.find_reason(tokens):
                return reason

    def predict(self, tokens: list[int], encoded: Any = None, longest_draft: int = 0) -> torch.Tensor:
        """Return the logits of the token that follows these.

        Args:
            tokens: The whole text. Those that the cache holds already are not read again.
            encoded: The encoder's result, if there is one.
            longest_draft: The call to the model may also read a draft of up to this number of tokens. While the text
                follows the draft, no further call is needed.
        """
        with self._lock:
            if encoded is not self._encoded:
                self._cached, self._encoded = [], encoded
            ahead = len(self._cached) - len(tokens)  # If the text ends in a part of the last draft, this is the rest.
            if 0 <= ahead < len(self._logits) - 1 and self._cached[: len(tokens)] == tokens:
                return self._logits[-1 - ahead]
            known = self._count_known(tokens[:-1])
            draft = find_draft(tokens, longest_draft) if longest_draft and known == len(tokens) - 1 else []
            self._read(tokens, draft, known)
            return self._logits[0]

    def _read(self, tokens: list[int], draft: list[int], known: int) -> None:
        """Give the model the tokens after the known ones, and then the draft, in calls of a length that it takes."""
        marked, start = tokens + [token + DRAFT_MARK for token in draft], known
        self._cached = []  # A call that is interrupted leaves the cache unknown.
        while start < len(marked):
            end = self._find_end_of_call(marked, start)
            self._logits = self._method(*self._make_inputs(marked[start:end]), torch.arange(start, end))
            start = end
        self._cached, self._reached = tokens + draft, max(len(marked), self._reached if known else 0)

    def _find_end_of_call(self, tokens: list[int], start: int) -> int:
        return min(start + self._per_call, len(tokens))

    def _make_inputs(self, tokens: list[int]) -> list[torch.Tensor]:
        """Return what the method takes before the positions."""
        return [torch.tensor([tokens]), *([] if self._encoded is None else [self._encoded])]

    def _count_known(self, tokens: list[int]) -> int:
        """Return how many of these need not be read again.

        A recurrent cache can only go on, or start anew. One that keeps only a window can go back a few tokens.
        """
        if tokens[: len(self._cached)] == self._cached:
            return len(self._cached)
        # Comparing whole lists is far quicker, and serves after a draft that was wrong.
        known = len(tokens) if self._cached[: len(tokens)] == tokens else count_common_prefix(tokens, self._cached)
        return known if self._can_go_back and self._reached - known <= self._longest_step_back else 0


class _Ending:
    """Tells whether a text ends with its last token, and why.

    Attributes:
        at_limit: The reason of a text that has reached its greatest length.
    """

    def __init__(self, rules: TokenRules, at_limit: FinishReason, tokenizer: Tokenizer) -> None:
        self._rules, self._tokenizer = rules, tokenizer
        self.at_limit: FinishReason = at_limit
        self._stop_strings = read_stop_strings("stop_strings", rules.config.get("stop_strings", ()))
        self._deadline = time.monotonic() + rules.config.get("max_time", math.inf)

    def find_reason(self, tokens: list[int]) -> FinishReason | None:
        is_at_limit = len(tokens) >= self._rules.max_length
        # An end token that was forced at the limit does not make the text whole.
        if tokens[-1] in self._rules.ends and not (is_at_limit and "forced_eos_token_id" in self._rules.config):
            return "end_token"
        if tokens[-1] not in self._rules.ends and self._rules.is_complete(tokens):
            return "end_token"
        if any(self._completes(tokens, text) for text in self._stop_strings):
            return "stop_string"
        # Unlike those of `stop_strings`, these cannot start in the prompt.
        if any(
            self._completes(tokens[self._rules.prompt_length :], text) for text in self._rules.config.get("stop", ())
        ):
            return "stop_string"
        if is_at_limit:
            return self.at_limit
        return "time" if time.monotonic() > self._deadline else None

    def _completes(self, tokens: list[int], text: str) -> bool:
        """Return whether the text ends in the last token. It may start in earlier ones, and in the prompt."""
        # A token has at least one byte, and the first one that is decoded may lose a space.
        tail = tokens[-len(text.encode()) - 1 :]
        before, after = (self._tokenizer.backend.decode(ids, skip_special_tokens=False) for ids in (tail[:-1], tail))
        return text in after[max(len(before.rstrip(UNFINISHED)) - len(text) + 1, 0) :]
