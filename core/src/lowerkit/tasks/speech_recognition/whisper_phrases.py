"""Whisper's timestamps in the method `run`. It does in a routine what a `Transcript` and an `Attempt` do in Python."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app import writing
from lowerkit.tasks.app.token_rules import Ending
from lowerkit.tasks.app.writing import TokenWriter
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.tokenization.detokenizer import CompiledDetokenizer


class PhraseWriter:
    """Writes a text in which each phrase stands between two timestamps.

    Attributes:
        times: The seconds at which the phrase of this call starts and ends.
        covered: Once a window's text has ended, the number of its samples that need not be heard again.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        config: Mapping[str, Any],
        writer: TokenWriter,
        detokenizer: CompiledDetokenizer,
    ) -> None:
        self._writer, self._detokenizer, self._rate = writer, detokenizer, settings["sampling_rate"]
        self._first, self._end = settings["first_timestamp_id"], min(as_list(config.get("eos_token_id")), default=0)
        self._latest_start, self._step = (
            settings["timestamps_on_request"][one] for one in ("latest_start", "samples_per_step")
        )
        self.times, self.covered = asm.variable(asm.array([0, 0], torch.float32)), asm.variable(0)

    def write_token(self, position: Number, length: Number) -> Array:
        """Return the phrase that the next token ends, if any. The window has `length` samples, from `position` on."""
        writer, piece = self._writer, writing.make_piece()
        writer.write_token(adjust=self._order_timestamps)
        has_end_token = writer.ending == int(Ending.END_TOKEN)
        tokens = writer.written[: writer.written.size - asm.where(has_end_token, 1, 0)]
        places = (tokens >= self._first).positions()
        samples = (tokens[places] - self._first) * self._step

        def show(opening: Number, stop: Number, end: Number) -> None:
            """`opening` is the number of the phrase's first timestamp, and `stop` the place after its text."""
            text = self._detokenizer.keep_shown(tokens[places[opening] + 1 : stop])
            piece.set(self._detokenizer.tidy(self._detokenizer.decode(text, False, piece.room)))
            self.times.set(asm.array([(position + one) / self._rate for one in (samples[opening], end)], torch.float32))

        self.covered.set(length)
        closes, last = self._closes_a_phrase(tokens), places.size - 1
        with asm.when(closes & ~has_end_token):
            show(last - 1, places[last], samples[last])
        with asm.when(~closes & ~writer.is_writing & (last >= 0)):
            # Where two timestamps meet, one phrase ends and the next starts. An unfinished one is heard again.
            meetings = (places[1:] == places[:-1] + 1).positions()
            with asm.when(meetings.size == 0):
                show(last, tokens.size, length)
            with asm.when(meetings.size > 0):
                self.covered.set(asm.smaller(samples[meetings[-1]], length))
        return piece

    def _closes_a_phrase(self, tokens: Array) -> Number:
        ending = asm.cat(asm.array([self._first] * 2), tokens)
        closes: Number = (ending[-2] < self._first) & (ending[-1] >= self._first)
        return closes

    def _order_timestamps(self, scores: Array) -> Array:
        """Allow only phrases that stand between two timestamps, which never go back."""
        first, tokens, count = self._first, self._writer.written, scores.room
        latest = count if self._latest_start is None else first + self._latest_start + 1
        text_from, time_from, time_to = asm.variable(first), asm.variable(first), asm.variable(latest)
        with asm.when(tokens.size > 0):
            is_closed = self._closes_a_phrase(tokens)
            text_from.set(asm.where(is_closed, self._end, 0))
            time_from.set(asm.where(tokens[-1] < first, tokens.max() + 1, asm.where(is_closed, tokens[-1], count)))
            time_to.set(count)
        places = asm.arange(count - first) + first
        times = scores[first:].fill_where((places < time_from) | (places >= time_to), -math.inf)
        # The token before the first timestamp asks for a text without any.
        with asm.when(text_from < first - 1):
            best_text = asm.array([scores[text_from : first - 1].max()], torch.float32)
            text_from.set(asm.where(asm.cat(best_text, times).softmax()[0] < 0.5, first, text_from))
        text_from.set(asm.smaller(text_from, first - 1))
        forbidden = [asm.full(size, -math.inf, torch.float32, first) for size in (text_from, 1)]
        return asm.cat(forbidden[0], scores[text_from : first - 1], forbidden[1], times, room=count)
