"""A transformers language model together with its cache, whose call takes only tokens and their positions."""

import inspect
import itertools
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.borrowing.loan import borrowed
from lowerkit.errors import LowerkitError, summary
from lowerkit.recipes.cache_buffers import CacheBuffers, make_empty_cache, trimmed
from lowerkit.recipes.recurrent_mixers import Mixer, token_by_token, watching_for_mixers
from lowerkit.upstream.pytorch import EagerMode, Op

# transformers has had these names for the argument, by version and by model.
CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")
# The calls of a trial end after so many tokens. No cache is shorter than that.
_TRIAL_ENDS = (2, 3)
# Logits that are off by this share of the largest are wrong. In half precision rounding alone does more.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 5e-2


class _Way(Enum):
    """How a model is called. The ways are tried in this order."""

    # It works out its mask and its positions from the cache.
    PLAIN = auto()
    # It is given its positions.
    POSITIONED = auto()
    # It is given both.
    GUIDED = auto()
    # It takes the length of the keys for the length of the text, so it is shown only the part that has been written.
    TRIMMED = auto()


@dataclass(frozen=True)
class _Trial:
    way: _Way
    cache: Any
    mixers: list[Mixer]
    is_right: bool
    # The model has turned its position into a Python number, which export may not be able to follow.
    reads_position: bool


class CachedModel(nn.Module):
    """Adds tokens to the cache, and returns the logits of each."""

    def __init__(self, model: Any, max_length: int, **context: Any) -> None:
        """Try the model on a few tokens, to learn what its cache holds and how it must be called.

        `context` has typical values for any further arguments that the model needs, here as in `forward`.
        """
        super().__init__()
        self.model, self._max_length = model, max_length
        self._parameter_names = list(inspect.signature(model.forward).parameters)
        try:
            with borrowed([model]):
                trial = self._choose_how_to_call(context)
        except Exception as error:
            raise LowerkitError(f"{type(model).__name__} does not run with a static cache: {summary(error)}") from error
        self._way, self._mixers, self.cache = trial.way, trial.mixers, CacheBuffers(trial.cache)
        self.training = self.cache.training = model.training

    def forward(self, input_ids: Tensor, cache_position: Tensor, **context: Any) -> Tensor:
        cache = self.cache.open(cache_position[0])
        with token_by_token(self.model, self._mixers if torch.compiler.is_exporting() else [], cache, self.cache.slots):
            logits = self._call_model(self._way, input_ids, cache_position, cache, context)
        self.cache.close(cache)
        return logits

    def _call_model(
        self, way: _Way, input_ids: Tensor, cache_position: Tensor, cache: Any, context: Mapping[str, Any]
    ) -> Tensor:
        keyword = next((name for name in CACHE_KEYWORDS if name in self._parameter_names), CACHE_KEYWORDS[-1])
        arguments = {"input_ids": input_ids, "use_cache": True, keyword: cache, **context}
        if "cache_position" in self._parameter_names:
            arguments["cache_position"] = cache_position
        if way is _Way.GUIDED:
            arguments["attention_mask"] = (torch.arange(self._max_length) <= cache_position[-1]).long().unsqueeze(0)
        if way in (_Way.POSITIONED, _Way.GUIDED) and "position_ids" in self._parameter_names:
            arguments["position_ids"] = cache_position.unsqueeze(0)
        with trimmed(cache, cache_position, self._max_length) if way is _Way.TRIMMED else nullcontext():
            logits: Tensor = self.model(**arguments).logits
        return logits

    def _choose_how_to_call(self, context: Mapping[str, Any]) -> _Trial:
        """Return the first way that gives the logits which the model has without a cache, or else one that runs."""
        ids = torch.arange(3, 3 + _TRIAL_ENDS[-1]).unsqueeze(0) % self.model.config.get_text_config().vocab_size
        wanted = self.model(input_ids=ids, use_cache=False, **context).logits[:, -1]
        trials, errors = [], []
        for way in _Way:
            try:
                trials.append(self._try(way, ids, wanted, context))
            except Exception as error:
                errors.append(error)
                continue
            if trials[-1].is_right and not trials[-1].reads_position:
                return trials[-1]
        if not trials:
            raise errors[0]
        return next((trial for trial in trials if trial.is_right), trials[0])  # Verification tells of a wrong one.

    def _try(self, way: _Way, ids: Tensor, wanted: Tensor, context: Mapping[str, Any]) -> _Trial:
        cache = make_empty_cache(self.model.config, self._max_length)
        with _WatchingForReads() as watcher:
            for start, end in itertools.pairwise((0, *_TRIAL_ENDS)):
                with watching_for_mixers(self.model, cache) as mixers:
                    logits = self._call_model(way, ids[:, start:end], torch.arange(start, end), cache, context)
        tolerance = _HALF_TOLERANCE if self.model.dtype.itemsize < 4 else _TOLERANCE
        is_right = bool((logits[:, -1] - wanted).abs().max() <= tolerance * wanted.abs().max())
        return _Trial(way, cache, mixers, is_right, watcher.has_read_a_position and way is not _Way.TRIMMED)


class _WatchingForReads(EagerMode):
    """Notes whether the model turns an integer that is kept in a tensor into a Python number."""

    def __init__(self) -> None:
        super().__init__()
        self.has_read_a_position = False

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].dtype == torch.int64:
            self.has_read_a_position = True
        return op(*args, **kwargs)
