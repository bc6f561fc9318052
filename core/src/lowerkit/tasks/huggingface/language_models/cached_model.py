"""A transformers language model together with its cache, whose call takes only tokens and their positions."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError, summary
from lowerkit.model_state.restore import restored_after_calls
from lowerkit.tasks.checkpoint import import_transformers
from lowerkit.tasks.huggingface.language_models.cache_buffers import (
    CacheBuffers,
    list_windows,
    make_empty_cache,
    trimmed,
)
from lowerkit.tasks.huggingface.language_models.cache_checks import CacheChecks
from lowerkit.tasks.huggingface.language_models.recurrent_mixers import Mixer, token_by_token, watching_for_mixers
from lowerkit.tasks.huggingface.language_models.rope import find_original_context, original_frequencies
from lowerkit.upstream.pytorch import EagerMode, Op

# transformers has had these names for the argument, by version and by model.
CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")
# The lengths of the text after each call of a trial. No cache is shorter than that.
_TRIAL_ENDS = (2, 3)
# Logits that are off by this share of the largest are wrong. In half precision rounding alone does more.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 5e-2
# A ring has room to go back by at least this number of positions, as a draft that was turned down does.
_SHORTEST_STEP_BACK = 16
# A mask subtracts its window from the positions, or divides them by its chunk.
_WINDOWING = (torch.ops.aten.sub, torch.ops.aten.floor_divide)


class _CallStyle(Enum):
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
class _TrialCall:
    way: _CallStyle
    # The layers with a sliding window keep only this number of positions.
    ring: int | None
    cache: Any
    mixers: list[Mixer]
    is_right: bool
    # The model has turned its position into a Python number, which export may not be able to follow.
    reads_position: bool
    # Its masks follow its windows. Otherwise only transformers' own cache does, by dropping what is older.
    slides: bool


class CachedModel(nn.Module):
    """Adds tokens to the cache, and returns the logits of each."""

    def __init__(self, model: Any, max_length: int, max_tokens: int | None = None, **context: Any) -> None:
        """Try the model on a few tokens, to learn what its cache holds and how it must be called.

        `max_tokens` is the most tokens in one call. With it, a layer that has a sliding window can keep just that.
        `context` has typical values for any further arguments that the model needs, here as in `forward`.
        """
        super().__init__()
        self.model, self.max_length = model, max_length
        self._parameter_names = list(inspect.signature(model.forward).parameters)
        self._tolerance = _HALF_TOLERANCE if model.dtype.itemsize < 4 else _TOLERANCE
        self.vocabulary_size: int = model.config.get_text_config().vocab_size
        if max_length > (longest := find_original_context(model)):
            raise LowerkitError(
                f"max_length is {max_length}, but past its original context of {longest} tokens the model's rope has "
                f"other rotary frequencies, also for the keys that are in the cache already. Give max_length={longest} "
                "or less"
            )
        step = max(max_tokens or max_length, _SHORTEST_STEP_BACK)
        try:
            with restored_after_calls([model]), original_frequencies(model):
                self._windows = list_windows(model.config, max_length)
                ring = max(self._windows, default=max_length) + step
                ids = torch.arange(3, 3 + _TRIAL_ENDS[-1]).unsqueeze(0) % self.vocabulary_size
                wanted = model(input_ids=ids, use_cache=False, **context).logits
                trial = self._choose_how_to_call(ids, wanted, ring if ring < max_length else None, context)
                # A right trial has given the first tokens their logits before it saw the last.
                is_causal = trial.is_right or self._is_causal(ids, wanted, context)
        except Exception as error:
            raise LowerkitError(f"{name_model(model)} does not run with a static cache: {summary(error)}") from error
        if not is_causal:
            raise LowerkitError(
                f"{name_model(model)} is not causal: a token attends to later ones, so no cache can hold it. See "
                "is_causal, is_decoder and use_bidirectional_attention in its configuration"
            )
        self._way, self._mixers, self.cache = trial.way, trial.mixers, CacheBuffers(trial.cache)
        # A call may start inside the text that the cache holds and replace the rest, unless some state sums that up.
        self.can_go_back = not any(slot.is_running_state for slot in self.cache.slots)
        # A call starts at 0, or at most this many positions before the highest one that has been written since the
        # last call at 0. None means that there is no limit.
        self.longest_step_back: int | None = step if trial.ring and self.can_go_back else None
        self._most_tokens = step + 1 if trial.ring else None
        self.checks = CacheChecks(
            max_length, self.vocabulary_size, can_go_back=self.can_go_back, longest_step_back=self.longest_step_back
        )
        self.training = self.cache.training = self.checks.training = model.training

    def forward(self, input_ids: Tensor, cache_position: Tensor, **context: Any) -> Tensor:
        if self._most_tokens:  # More would overwrite the window of the call's own first token.
            torch._check(input_ids.shape[1] <= self._most_tokens)
        self.checks(input_ids, cache_position)
        cache = self.cache.open(cache_position[0])
        mixers = self._mixers if torch.compiler.is_exporting() else []
        with original_frequencies(self.model), token_by_token(self.model, mixers, cache, self.cache.slots):
            logits = self._call_model(self._way, input_ids, cache_position, cache, context)
        self.cache.close(cache)
        return logits

    def predict(self, ids: Tensor, rows: Sequence[int], **context: Any) -> dict[int, Tensor]:
        """Return the logits that the model itself gives at these positions of a text, in one call without a cache."""
        logits = self.model(input_ids=ids, use_cache=False, **self._ask_for(rows, context)).logits
        return _pick(logits, rows, 0)

    def predict_with_own_cache(
        self, ids: Tensor, passes: Sequence[range], rows: Sequence[int], **context: Any
    ) -> dict[int, Tensor]:
        """Return them from the cache with which transformers itself generates, in a call for each of the `passes`."""
        first, *later = passes
        if self._mixers and max(map(len, later), default=1) > 1 and not self._continues_with_several_tokens(context):
            later = [range(position, position + 1) for position in range(first.stop, passes[-1].stop)]
        return self._read(ids, [first, *later], rows, context)

    def _continues_with_several_tokens(self, context: Mapping[str, Any]) -> bool:
        """Return whether such a call is right with the model's own cache. Mamba takes it for the start of a text."""
        ids = torch.arange(3, 7).unsqueeze(0) % self.vocabulary_size
        logits = self._read(ids, [range(2), range(2, 4)], [3], context)[3]
        return _measure_error(logits, self.predict(ids, [3], **context)[3]) <= _TOLERANCE

    def _read(
        self, ids: Tensor, passes: Sequence[range], rows: Sequence[int], context: Mapping[str, Any]
    ) -> dict[int, Tensor]:
        cache = import_transformers().DynamicCache(config=self.model.config)
        answers: dict[int, Tensor] = {}
        way = _CallStyle.POSITIONED if self._way in (_CallStyle.POSITIONED, _CallStyle.GUIDED) else _CallStyle.PLAIN
        for span in passes:
            positions, own = torch.tensor(span), [row - span.start for row in rows if row in span]
            logits = self._call_model(way, ids[:, positions], positions, cache, self._ask_for(own or [0], context))
            answers |= _pick(logits, own, span.start)
        return answers

    def _ask_for(self, rows: Sequence[int], context: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add the argument with which the model leaves out the other logits, which could take gigabytes."""
        is_taken = "logits_to_keep" in self._parameter_names
        return {**context, "logits_to_keep": torch.tensor(sorted(set(rows)))} if is_taken else context

    def _call_model(
        self, way: _CallStyle, input_ids: Tensor, cache_position: Tensor, cache: Any, context: Mapping[str, Any]
    ) -> Tensor:
        keyword = next((name for name in CACHE_KEYWORDS if name in self._parameter_names), CACHE_KEYWORDS[-1])
        arguments = {"input_ids": input_ids, "use_cache": True, keyword: cache, **context}
        if "cache_position" in self._parameter_names:
            arguments["cache_position"] = cache_position
        if way is _CallStyle.GUIDED:
            arguments["attention_mask"] = (torch.arange(self.max_length) <= cache_position[-1]).long().unsqueeze(0)
        if way in (_CallStyle.POSITIONED, _CallStyle.GUIDED) and "position_ids" in self._parameter_names:
            arguments["position_ids"] = cache_position.unsqueeze(0)
        with trimmed(cache, cache_position, self.max_length) if way is _CallStyle.TRIMMED else nullcontext():
            logits: Tensor = self.model(**arguments).logits
        return logits

    def _is_causal(self, ids: Tensor, logits: Tensor, context: Mapping[str, Any]) -> bool:
        """Return whether the logits of the first token stay as they are when the tokens after it are others."""
        others = torch.cat([ids[:, :1], (ids[:, 1:] + ids.shape[1]) % self.vocabulary_size], dim=1)
        return not _measure_error(self.predict(others, [0], **context)[0], logits[:, 0]) > self._tolerance

    def _choose_how_to_call(
        self, ids: Tensor, wanted: Tensor, ring: int | None, context: Mapping[str, Any]
    ) -> _TrialCall:
        """Return the first way that gives the logits which the model has without a cache, or else one that runs."""
        trials, errors = [], []
        for way in _CallStyle:
            if ring and way is not _CallStyle.TRIMMED:
                with suppress(Exception):  # The model may have a mask of its own, which cannot follow a ring.
                    trial = self._try(way, ring, ids, wanted, context)
                    if trial.is_right and not trial.reads_position and trial.slides:
                        return trial
            try:
                trials.append(self._try(way, None, ids, wanted, context))
            except Exception as error:
                errors.append(error)
                continue
            if trials[-1].is_right and not trials[-1].reads_position:
                return trials[-1]
        if not trials:
            raise errors[0]
        return next((trial for trial in trials if trial.is_right), trials[0])  # Verification tells of a wrong one.

    def _try(
        self, way: _CallStyle, ring: int | None, ids: Tensor, wanted: Tensor, context: Mapping[str, Any]
    ) -> _TrialCall:
        cache, logits = make_empty_cache(self.model.config, self.max_length, ring), []
        with _WatchingPositions() as watcher:
            for start, end in itertools.pairwise((0, *_TRIAL_ENDS)):
                with watching_for_mixers(self.model, cache) as mixers:
                    logits.append(self._call_model(way, ids[:, start:end], torch.arange(start, end), cache, context))
        errors = map(_measure_error, torch.cat(logits, dim=1).unbind(1), wanted.unbind(1))
        return _TrialCall(
            way,
            ring,
            cache,
            mixers,
            is_right=all(error <= self._tolerance for error in errors),
            reads_position=watcher.has_read_a_position and way is not _CallStyle.TRIMMED,
            slides=watcher.operands.issuperset(self._windows),
        )


def _pick(logits: Tensor, rows: Sequence[int], start: int) -> dict[int, Tensor]:
    """Return the rows by their position. The model has given only them, or else all the rows of its call."""
    wanted = sorted(set(rows))
    kept = logits if logits.shape[1] == len(wanted) else logits[:, wanted]
    return {start + row: kept[:, place].clone() for place, row in enumerate(wanted)}


def _measure_error(logits: Tensor, wanted: Tensor) -> float:
    """Return the greatest difference, as a share of the largest logit."""
    return float((logits - wanted).abs().max() / wanted.abs().max().clamp(min=torch.finfo(wanted.dtype).tiny))


class _WatchingPositions(EagerMode):
    """Notes what the model does with integers that are kept in tensors.

    Attributes:
        has_read_a_position: It has turned one into a Python number.
        operands: The Python numbers with which it has computed on them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_read_a_position = False
        self.operands: set[int] = set()

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.int64:
            self.has_read_a_position |= op is torch.ops.aten._local_scalar_dense.default
            self.operands.update(x for x in args[1:] if type(x) is int and op.overloadpacket in _WINDOWING)
        return op(*args, **kwargs)


def name_model(model: nn.Module) -> str:
    """Return the name of its class for a message, or for one of lowerkit's wrappers that of the model inside."""
    names = [type(module).__name__ for module in model.modules()]
    return next((name for name in names if not name.startswith("_")), names[0])
