"""Calls a method with a cache from a routine, and knows which tokens that holds."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.drafts import find_draft
from lowerkit.tasks.generation.decoding import LONGEST_CHUNK
from lowerkit.tasks.generation.drafts import DRAFT_MARK, LONGEST_DRAFT

# This buffer of a method counts the tokens in its cache. See `CacheChecks`.
_LENGTH = "cached.checks.length"


class RoutineDecoder:
    """The state of the cache, which lasts from one call of the routine to the next.

    The cache may be the one that the method has when an app calls it. So between its calls the routine replaces the
    cache's length with a negative mark. The method then refuses to go on with an earlier text of its own. And once the
    mark is gone, the routine reads its own text again.
    """

    def __init__(self, settings: Mapping[str, Any], *, has_encoder: bool = False) -> None:
        """`settings` are the task's."""
        self._settings, self._method = settings, settings["decoder"]
        self._cached = asm.kept_array(settings["cache_length"])
        self._length, self._mark = asm.share_state(self._method, _LENGTH), -asm.get_routine_number()
        # These are the logits after each of the cache's last tokens, which are a draft and the token before it.
        self._logits = asm.kept_array(*asm.find_output_bound(self._method), dtype=torch.float32)
        # This is the greatest length that the cache has had since its last call at position 0.
        self._reached = asm.kept(0)
        self._per_call: int = min(settings["max_tokens_per_call"], LONGEST_CHUNK)
        self._encoded = [asm.kept_array(*asm.find_output_bound("encoder"), dtype=torch.float32)] if has_encoder else []

    def set_encoded(self, encoded: Array) -> None:
        """Give the decoder another result of the encoder, with which it knows no token."""
        self._cached.set(asm.empty())
        self._encoded[0].set(encoded)

    def predict(self, tokens: Array, longest_draft: Number | None = None) -> Array:
        """Return the logits of the token that follows these. Those that the cache holds already are not read again.

        The call to the model may also read a draft. While the text follows that, no further call is needed.
        """
        cached = self._cached
        if self._length is not None:
            with asm.when(self._length.item() != self._mark):
                cached.set(asm.empty())
        shared = asm.smaller(cached.size, tokens.size)
        same = asm.cat((cached[:shared] != tokens[:shared]).positions(), asm.array([shared]))[0]
        # There is nothing to read if the text ends in a part of the last draft.
        with asm.when((same < tokens.size) | (cached.size - tokens.size >= self._logits.size - 1)):
            known = self._count_known(asm.smaller(same, tokens.size - 1))
            draft = asm.variable(asm.empty(), LONGEST_DRAFT)
            if longest_draft is not None:
                with asm.when((longest_draft > 0) & (known == tokens.size - 1)):
                    draft.set(find_draft(tokens, longest_draft))
            self._read(tokens, draft, known)
        return self._logits[tokens.size - cached.size - 1]

    def _count_known(self, same: Number) -> Number:
        """Return how many need not be read again, of this number of tokens with which the cache starts too."""
        if not self._settings["cache_can_go_back"]:  # A recurrent cache can only go on, or start anew.
            return asm.where(same == self._cached.size, same, 0)
        if step := self._settings["longest_step_back"]:  # One that keeps only a window can go back a few tokens.
            return asm.where(self._reached - same <= step, same, 0)
        return same

    def _read(self, tokens: Array, draft: Array, known: Number) -> None:
        """Give the model the tokens after the known ones, and then the draft, in calls of a length that it takes."""
        per_call, room, start = self._per_call, self._cached.room, asm.variable(0)
        marked = asm.cat(tokens[known:].long(), draft.long() + DRAFT_MARK, room=room)
        self._cached.set(asm.empty())  # A call that fails leaves the cache unknown.
        self._set_length(known)
        with asm.loop() as calls:
            calls.leave_unless(start < marked.size)
            ids = marked.narrow(start, self._find_end_of_call(marked, start), per_call)
            positions = asm.arange(ids.size, per_call) + (known + start)
            self._logits.set(asm.call(self._method, *self._make_inputs(ids), positions)[0])
            start.set(start + ids.size)
        self._set_length(self._mark)
        self._cached.set(asm.cat(tokens, draft, room=room))
        self._reached.set(asm.larger(self._cached.size, asm.where(known > 0, self._reached, 0)))

    def _find_end_of_call(self, _tokens: Array, start: Number) -> Number:
        """The place may lie past the last token."""
        end: Number = start + self._per_call
        return end

    def _make_inputs(self, tokens: Array) -> list[Array]:
        """Return what the method takes before the positions."""
        return [tokens.reshape(1, tokens.size), *self._encoded]

    def _set_length(self, length: Number | int) -> None:
        if self._length is not None:
            self._length.set(asm.array([length]))
