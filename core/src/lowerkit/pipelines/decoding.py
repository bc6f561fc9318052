"""The loop that writes one token after another, on a method with a cache."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowerkit.pipelines.handler import Methods
from lowerkit.pipelines.options import read_amount, read_count
from lowerkit.pipelines.token_rules import TokenRules
from lowerkit.pte.stored_task import GENERATION_CONFIG, StoredTask

_SEEDS = 2**64


class Sampler:
    """Picks a token by its scores. It takes the best, unless it is given a temperature or a `top_p`."""

    def __init__(self, temperature: Any = None, top_p: Any = None, seed: Any = None) -> None:
        self._top_p = 1.0 if top_p is None else read_amount("top_p", top_p, most=1)
        if temperature is None:
            temperature = 0 if top_p is None else 1
        self._temperature = read_amount("temperature", temperature)
        self._generator = torch.Generator()  # The process's own random numbers are left alone.
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(read_count("seed", seed, least=0) % _SEEDS)

    def pick(self, scores: torch.Tensor) -> int:
        if not self._temperature:
            return int(scores.argmax())
        shares = ((scores.double() - scores.max()) / self._temperature).softmax(-1)
        if self._top_p < 1:
            ranked, order = shares.sort(descending=True)
            # A token stays if the likelier ones do not make up `top_p` without it. So the best always stays.
            shares[order[1:][ranked.cumsum(0)[:-1] >= self._top_p]] = 0
        return int(torch.multinomial(shares, 1, generator=self._generator))


class Decoder:
    """Calls a method with a cache, and knows which tokens that holds.

    So a conversation reads only its new turn, and two texts that are written by turns both come out right.
    """

    def __init__(self, stored: StoredTask, methods: Methods, method: str) -> None:
        self.config = stored.read_json(GENERATION_CONFIG)
        self.capacity: int = stored.settings["cache_length"]
        self._per_call: int = stored.settings["max_tokens_per_call"]
        self._method = methods[method]
        self._lock = threading.Lock()
        self._cached: list[int] = []
        self._encoded: torch.Tensor | None = None

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        sampler: Sampler,
        encoded: torch.Tensor | None = None,
        source: Sequence[int] = (),
    ) -> Iterator[int]:
        """Yield new tokens until one ends the text, there are enough, or the cache is full."""
        tokens = list(prompt)
        rules = TokenRules(self.config, len(tokens), min(len(tokens) + max_new_tokens, self.capacity), source)
        while len(tokens) < rules.max_length:
            tokens.append(sampler.pick(rules.apply(self.predict(tokens, encoded), tokens)))
            yield tokens[-1]
            if tokens[-1] in rules.ends:
                return

    def predict(self, tokens: list[int], encoded: torch.Tensor | None = None) -> torch.Tensor:
        """Return the logits of the token that follows these. `encoded` is the encoder's result, if there is one."""
        context = [] if encoded is None else [encoded]
        with self._lock:
            # A recurrent model's cache cannot go back, so any other text is read from its start.
            known = len(self._cached)
            goes_on = encoded is self._encoded and known < len(tokens) and tokens[:known] == self._cached
            self._cached, self._encoded = [], encoded  # A call that is interrupted leaves the cache unknown.
            for start in range(known if goes_on else 0, len(tokens), self._per_call):
                ids = tokens[start : start + self._per_call]
                logits = self._method(torch.tensor([ids]), *context, torch.arange(start, start + len(ids)))
            self._cached = list(tokens)
        return logits[0]
