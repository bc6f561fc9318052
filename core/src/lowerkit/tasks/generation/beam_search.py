"""Beam search as transformers does it: several texts grow side by side, and the likeliest whole one wins."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.sampling import NO_TOKEN_LEFT
from lowerkit.tasks.generation.token_rules import TokenRules


@dataclass(frozen=True)
class _Beam:
    score: float
    tokens: list[int]


def search_beams(
    prompt: Sequence[int],
    predict: Callable[[list[int]], torch.Tensor],
    has_ended: Callable[[list[int]], object],
    rules: TokenRules,
) -> list[int]:
    """Return the prompt with the best text after it. `predict` gives the logits of the token that follows a text."""
    width, penalty = rules.config["num_beams"], rules.config.get("length_penalty", 1)
    beams, finished = [_Beam(0, list(prompt))], list[_Beam]()
    while beams:
        # In this order, each beam shares as long a start as can be with the one that the cache holds.
        beams.sort(key=lambda beam: beam.tokens)
        scores = [beam.score + rules.apply(predict(beam.tokens).float().log_softmax(-1), beam.tokens) for beam in beams]
        # There are enough to go on with, even if each beam's best tokens are those that end it.
        candidates = _list_best(beams, torch.stack(scores), max(2, 1 + len(rules.ends)) * width)
        beams, written = [], len(beams[0].tokens) + 1 - len(prompt)
        for rank, candidate in enumerate(candidates):
            if not has_ended(candidate.tokens):
                beams.append(candidate)
            elif rank < width:
                finished.append(_Beam(candidate.score / written**penalty, candidate.tokens))
        beams, finished = beams[:width], sorted(finished, key=lambda beam: -beam.score)[:width]
        if beams and len(finished) == width:
            longest = rules.max_length - len(prompt)
            if not _may_improve(rules.config, beams[0].score, finished[-1].score, written, longest):
                break
    if not finished:
        raise LowerkitError(NO_TOKEN_LEFT)
    return finished[0].tokens


def _list_best(beams: Sequence[_Beam], scores: torch.Tensor, count: int) -> list[_Beam]:
    """Return the best beams with one more token, best first. `scores` has a row for each beam."""
    best, vocabulary = scores.flatten().topk(min(count, scores.numel())), scores.shape[1]
    return [
        _Beam(score, [*beams[place // vocabulary].tokens, place % vocabulary])
        for score, place in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        if score > -math.inf
    ]


def _may_improve(config: Mapping[str, Any], best_open: float, worst_finished: float, written: int, most: int) -> bool:
    """Return whether an open beam is thought able to beat a finished one, by the setting `early_stopping`."""
    stopping, penalty = config.get("early_stopping", False), config.get("length_penalty", 1)
    length = most if stopping == "never" and penalty > 0 else written
    return stopping is not True and bool(best_open / length**penalty > worst_finished)
