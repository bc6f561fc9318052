"""Picks a token by its scores, with the settings of sampling as transformers understands them."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.run_method import Option
from lowerkit.tasks.generation.sampling import NO_TOKEN_LEFT
from lowerkit.tasks.tokenization.text import NotCompilable

# These filters are refused unless they have a value that switches them off.
_LACKING = {"top_h": (), "typical_p": (1,), "epsilon_cutoff": (0, 1), "eta_cutoff": (0, 1)}
# Sorting a whole vocabulary takes as long as a small model's token. So for `top_p`, this number of the likeliest tokens
# is sorted first, and then this many times as many.
_FIRST_SORTED, _MORE_SORTED = 256, 8
# Random numbers are those below this prime. Their squares fit in an int64, and their fifth powers are all different.
PRIME = 2**31 - 1
_ROUND_CONSTANTS = (0x243F_6A88, 0x1319_8A2E, 0x0370_7344, 0x299F_31D0)


def list_sampling_options(config: Mapping[str, Any]) -> list[Option]:
    for name, neutral in _LACKING.items():
        if name in config and config[name] not in neutral:
            raise NotCompilable(f"it cannot follow the checkpoint's generation setting {name}")
    temperature = config.get("temperature", 1) if config.get("do_sample") else 0
    return [
        Option("temperature", float(temperature), "At 0 the likeliest token is taken. Above it, tokens are drawn."),
        Option(
            "top_k", int(config.get("top_k", 0)), "Draw from this number of the likeliest tokens, or with 0 from all."
        ),
        Option("top_p", float(config.get("top_p", 1)), "Draw from the likeliest tokens that make up this probability."),
        Option(
            "min_p", float(config.get("min_p", 0)), "Draw no token below this share of the likeliest's probability."
        ),
        Option("seed", -1, "The same seed gives the same text. With a negative one, each text is drawn afresh."),
    ]


class RoutineSampler:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._key, self._draws = asm.kept(0), asm.kept(0)
        temperature = options["temperature"]
        asm.require((temperature >= 0) & (temperature < math.inf), "temperature must be a number of at least 0")
        asm.require(options["top_k"] >= 0, "top_k must be at least 0")
        for name in ("top_p", "min_p"):
            asm.require((options[name] >= 0) & (options[name] <= 1), f"{name} must be from 0 to 1")

    def start(self) -> None:
        """Start the random numbers of a new text."""
        seed = self._options["seed"]
        self._key.set(seed % PRIME)
        with asm.when(seed >= PRIME):
            self._key.set(scramble(seed // PRIME % PRIME, self._key))
        with asm.when(seed < 0):
            self._key.set(asm.draw_integer(PRIME))
        self._draws.set(0)

    def pick(self, scores: Array) -> Number:
        token = asm.variable(scores.argmax())
        best = scores[token]
        asm.require(best > -math.inf, NO_TOKEN_LEFT)
        with asm.when((self._options["temperature"] > 0) & (best < math.inf)):
            tokens, shares = self._weigh(scores, best)
            self._draws.set(self._draws + 1)
            sums = shares.to(torch.float64).cumsum()
            drawn = sums[-1] * (scramble(self._draws, self._key) / PRIME)
            token.set(tokens[(sums > drawn).positions()[0]])
        return token

    def _weigh(self, scores: Array, best: Number) -> tuple[Array, Array]:
        """Return the tokens that may be drawn, with numbers in proportion to their probabilities."""
        top_k, top_p, min_p = (self._options[name] for name in ("top_k", "top_p", "min_p"))
        scores, tokens = asm.variable(scores), asm.arange(scores.size, scores.room)
        with asm.when((top_k > 0) & (top_k < scores.size)):
            values, places = scores.topk(top_k + 1)
            tokens.set(places[:top_k])
            # All that tie with the last are kept too. That takes a further pass over the vocabulary, and is rare.
            with asm.when((values[-1] == values[-2]) & (values[-1] > -math.inf)):
                tokens.set((scores >= values[-1]).positions())
            scores.set(scores[tokens])
        shares = ((scores - best) / self._options["temperature"]).softmax()
        with asm.when(top_p < 1):
            count = asm.variable(_FIRST_SORTED)
            with asm.loop() as tries:
                ranked, order = shares.topk(asm.smaller(count, shares.size))
                sums = ranked.cumsum()
                with asm.when((sums[-1] >= top_p) | (count >= shares.size)):
                    kept = asm.larger(asm.sum_up(sums - ranked < top_p), 1)
                    tokens.set(tokens[order[:kept]])
                    shares.set(ranked[:kept])
                    tries.leave()
                count.set(count * _MORE_SORTED)
        return tokens, shares.fill_where(shares < min_p * shares.max(), 0)


def scramble(number: Any, key: Any) -> Any:
    """Return another number below the prime, by a few rounds of the cipher MiMC. Each key gives another permutation.

    It takes the numbers of a routine, or tensors of int64.
    """
    for constant in _ROUND_CONSTANTS:
        number = (number + key + constant) % PRIME
        square = number * number % PRIME
        number = square * square % PRIME * number % PRIME
    return (number + key) % PRIME
