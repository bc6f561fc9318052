"""Draws a token by its scores, with the settings of sampling as transformers understands them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.options import read_amount, read_count

NO_TOKEN_LEFT = "no token can be picked: the scores are NaN, or the settings forbid every token"
_SEEDS = 2**64
# `top_h` looks only at this number of the likeliest tokens.
_TOP_H_CANDIDATES = 100


def _measure_entropy(shares: Tensor) -> Tensor:
    return torch.special.entr(shares).sum()


def _keep_top_h(shares: Tensor, top_h: float) -> Tensor:
    """Keep the likeliest tokens that account for this part of the entropy."""
    ranked, order = shares.topk(min(_TOP_H_CANDIDATES, len(shares)))
    entropies = torch.special.entr(ranked / ranked.sum()).cumsum(0)
    return torch.zeros_like(shares, dtype=torch.bool).scatter(0, order, entropies <= top_h * entropies[-1])


def _keep_top_k(shares: Tensor, top_k: float) -> Tensor:
    return shares >= shares.topk(min(int(top_k), len(shares))).values[-1]


def _keep_top_p(shares: Tensor, top_p: float) -> Tensor:
    """Keep a token if the likelier ones do not make up `top_p` without it."""
    ranked, order = shares.sort(descending=True)
    return torch.zeros_like(shares, dtype=torch.bool).scatter(0, order, ranked.cumsum(0) - ranked < top_p)


def _keep_min_p(shares: Tensor, min_p: float) -> Tensor:
    return shares >= min_p * shares.max()


def _keep_typical(shares: Tensor, typical_p: float) -> Tensor:
    """Keep the tokens whose surprisal is closest to the entropy, until they make up `typical_p`."""
    distances = (shares.log() + _measure_entropy(shares)).abs()
    ranked, order = distances.sort()
    last = int((shares[order].cumsum(0) < typical_p).sum())
    return distances <= ranked[min(last, len(ranked) - 1)]


def _keep_above_epsilon(shares: Tensor, epsilon: float) -> Tensor:
    return shares >= epsilon


def _keep_above_eta(shares: Tensor, eta: float) -> Tensor:
    return shares >= min(eta, math.sqrt(eta) * math.exp(-_measure_entropy(shares)))


# In the order in which they apply, each filter with the values that switch it off.
_FILTERS: dict[str, tuple[Callable[[Tensor, float], Tensor], tuple[int, ...]]] = {
    "top_h": (_keep_top_h, ()),
    "top_k": (_keep_top_k, (0,)),
    "top_p": (_keep_top_p, (1,)),
    "min_p": (_keep_min_p, (0,)),
    "typical_p": (_keep_typical, (1,)),
    "epsilon_cutoff": (_keep_above_epsilon, (0, 1)),
    "eta_cutoff": (_keep_above_eta, (0, 1)),
}
SAMPLING_SETTINGS = ("temperature", *_FILTERS)


class Sampler:
    """Picks a token by its scores. At a temperature of 0 it takes the best."""

    def __init__(self, temperature: Any = 0, *, seed: Any = None, **filters: Any) -> None:
        """`filters` are any of the other `SAMPLING_SETTINGS`."""
        self._temperature = read_amount("temperature", temperature)
        self._filters = {
            name: read_count(name, value, least=0) if name == "top_k" else read_amount(name, value, most=1)
            for name, value in filters.items()
        }
        self._generator = torch.Generator()  # The process's own random numbers are left alone.
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(read_count("seed", seed, least=0) % _SEEDS)

    def pick(self, scores: Tensor) -> int:
        if not scores.max() > -math.inf:
            raise LowerkitError(NO_TOKEN_LEFT)
        if not self._temperature:
            return int(scores.argmax())
        return int(torch.multinomial(self.weigh(scores), 1, generator=self._generator))

    def weigh(self, scores: Tensor) -> Tensor:
        """Return the probability with which each token is drawn."""
        scores = scores.double().clamp(max=torch.finfo(torch.float32).max)
        shares = ((scores - scores.max()) / self._temperature).softmax(-1)
        for name, (keep, neutral) in _FILTERS.items():
            if name in self._filters and self._filters[name] not in neutral:
                is_kept = keep(shares, self._filters[name])
                if not is_kept.any():
                    is_kept[shares.argmax()] = True
                shares = shares * is_kept / shares[is_kept].sum()
        return shares
