"""The calls on which a method with a cache is verified, with the answers of the model itself.

Decoding gives one token in a call. To verify a long cache in that way would take too long. So single tokens are given
only where the model's behaviour changes, and the stretches between are filled with calls that are as long as can be.
The model itself reads each text in as few passes as can be, since each reads all its weights.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lowerkit.protocols import Script, ScriptedCall
from lowerkit.tasks.huggingface.language_models.cached_model import CachedModel

# The long text ends here even if the cache goes on.
_MOST_TOKENS, _MOST_CALLS = 16_384, 256
# The model's memory may grow with the tokens of a pass times those that they see. No pass has more pairs than this.
_LONGEST_PASS = 2048
_MOST_PAIRS = _LONGEST_PASS**2
# A setting with such a name is a number of tokens, after which the model does something that it did not do before.
_LENGTH_SETTING = re.compile(
    r"window(_size)?$|attention_chunk|local_attention|conv_kernel|conv_L_cache|d_conv|conv1d_width"
    r"|original_max_position|floor_scale|max_distance|index_topk$"
)


class ScriptWriter:
    """Adds one text after another to a script. Each has other tokens, so what an earlier one has left would show.

    `context` has the further inputs of a method, which stand between its tokens and their positions.
    """

    def __init__(self, cached: CachedModel, max_tokens: int, is_taken: Callable[[tuple[Any, ...]], bool]) -> None:
        self._cached, self._max_tokens, self._is_taken = cached, max_tokens, is_taken
        self._generator = torch.Generator().manual_seed(0)
        self._calls: list[ScriptedCall] = []
        self._reached = 0

    def add_short_text(self, name: str, **context: Tensor) -> None:
        """Add a prompt, two tokens as in decoding, and a further prompt. If the cache can go back, add another end."""
        if not (counts := self._list_counts(context)):
            return
        pieces = [min(counts, key=lambda count: abs(count - wish)) for wish in (3, 1, 1, 2)]
        spans = [span for span in _list_spans(pieces) if span.stop <= self._cached.max_length]
        ids = self._draw_tokens(spans[-1].stop)
        self._add_with_answers(name, ids, spans, context)
        if self._cached.can_go_back and len(spans) > 1:
            span = spans[1]
            ids = torch.cat([ids[:, : span.start], self._draw_tokens(len(span))], dim=1)
            self._add_with_answers(f"{name} that goes back", ids, [span], context)

    def add_long_text(self, name: str, **context: Tensor) -> None:
        """Add a text that fills the cache. The answers are those of the model with transformers' own cache."""
        if not (counts := self._list_counts(context)):
            return
        length = min(self._cached.max_length, _MOST_TOKENS)
        spans = _list_spans(split_text(length, counts, list_changes(self._cached.model.config)))[:_MOST_CALLS]
        ids = self._draw_tokens(spans[-1].stop)
        labels = [(name, span) for span in spans]
        if (step := self._cached.longest_step_back) and counts[0] <= step < spans[-1][-1]:
            start = spans[-1][-1] - step  # The oldest place of a ring is read here.
            labels.append((f"{name} that goes back", range(start, start + counts[0])))
        rows = [span[-1] for _, span in labels]
        answers = self._cached.predict_with_own_cache(ids, list_passes(ids.shape[1]), rows, **context)
        for label, span in labels:
            self._add(label, ids, span, answers[span[-1]], context)

    def add_longest_call(self, name: str, **context: Tensor) -> None:
        """Add a call with as many tokens as the method takes, unless there is one already."""
        longest = max(self._list_counts(context), default=0)
        if longest > max((call.args[0].shape[1] for call in self._calls), default=0):
            self._add_with_answers(name, self._draw_tokens(longest), [range(longest)], context)

    def finish(self, model_name: str, *, is_for_text_runners: bool = True) -> Script:
        """ExecuTorch's runners for text call only a method that takes nothing but ids and their positions."""
        if not self._calls:
            return Script([], "", ["The cache was not compared with the model, since the method takes no usual call."])
        explanation = (
            f"With a static cache, {model_name} gives other logits than it does by itself. If only a long text shows "
            "that, a shorter max_length may work."
        )
        is_full = self._reached == self._cached.max_length
        notes = [] if is_full else [f"Positions from {self._reached} on were not verified."]
        if is_for_text_runners and self._max_tokens < self._cached.max_length:
            notes.append(
                "ExecuTorch's own LLM runners would read a prompt token by token, since a call takes only "
                f"{self._max_tokens} of the cache's {self._cached.max_length} tokens. A task's run reads it in chunks."
            )
        return Script(self._calls, explanation, notes)

    def _list_counts(self, context: Mapping[str, Tensor]) -> list[int]:
        """List the numbers of tokens that a call may have. The user may have lowered the method for only some."""
        candidates = sorted({*range(1, min(self._max_tokens, _LONGEST_PASS) + 1), self._max_tokens})
        ids = torch.zeros(1, self._max_tokens, dtype=torch.int64)
        return [count for count in candidates if self._is_taken(_make_call(ids, range(count), context))]

    def _draw_tokens(self, count: int) -> Tensor:
        return torch.randint(self._cached.vocabulary_size, (1, count), generator=self._generator)

    def _add_with_answers(self, name: str, ids: Tensor, spans: Sequence[range], context: Mapping[str, Tensor]) -> None:
        answers = self._cached.predict(ids, [span[-1] for span in spans], **context)
        for span in spans:
            self._add(name, ids, span, answers[span[-1]], context)

    def _add(self, name: str, ids: Tensor, span: range, logits: Tensor, context: Mapping[str, Tensor]) -> None:
        tokens = f"token {span[0]}" if len(span) == 1 else f"tokens {span[0]} to {span[-1]}"
        self._calls.append(ScriptedCall(f"{tokens} of {name}", _make_call(ids, span, context), logits))
        self._reached = max(self._reached, span.stop)


def list_changes(config: Any) -> list[int]:
    """List the positions at which the model's behaviour changes, such as the first whose window has lost a token."""

    def search(settings: Any, name: str) -> Iterator[int]:
        if isinstance(settings, Mapping):
            for key, setting in settings.items():
                yield from search(setting, str(key))
        elif isinstance(settings, list | tuple):
            for setting in settings:
                yield from search(setting, name)
        elif type(settings) is int and settings > 0 and _LENGTH_SETTING.search(name):
            yield settings

    return sorted(set(search(config.get_text_config().to_dict(), "")))


def split_text(length: int, counts: Sequence[int], changes: Sequence[int]) -> list[int]:
    """Return the sizes of the calls: the least of `counts` at both ends and around each change, and else the most."""
    singles = {change + step for change in (0, *changes, length - 1) for step in (-1, 0, 1)}
    pieces, position = [], 0
    while position + counts[0] <= length:
        room = min(single for single in singles if single >= position) - position
        pieces.append(max((count for count in counts if count <= room), default=counts[0]))
        position += pieces[-1]
    return pieces


def list_passes(length: int) -> list[range]:
    """Return the parts in which the model itself reads a long text.

    The first is long, which shows it if later tokens change what the model makes of earlier ones. The last is a single
    token, which shows it if the model's own cache drops what its masks do not hide.
    """
    pieces, start = [], 0
    while start < length - 1:
        most = (math.isqrt(start**2 + 4 * _MOST_PAIRS) - start) // 2
        pieces.append(min(most, length - 1 - start))
        start += pieces[-1]
    return _list_spans([*pieces, 1])


def _list_spans(pieces: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(pieces)])))


def _make_call(ids: Tensor, span: range, context: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    return ids[:, span.start : span.stop], *context.values(), torch.arange(span.start, span.stop)
