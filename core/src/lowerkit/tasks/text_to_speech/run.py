"""The method `run` of a voice. Each call gives the next seconds of speech, so an app can play them while it asks on."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.run_method import App, Option, RunMethod
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_to_speech import pipeline
from lowerkit.tasks.text_to_speech.spelling import BLANK, BREAKS, NOT_ROMANIZED, NOTHING_TO_SAY, Spelling
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.tables import CodeTable, Strings


class SpeechRun(RunMethod):
    result = "audio"

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        manner, speakers = self.settings["manner"], self.settings["speakers"]
        self.options = [
            *([Option("speaker_id", 0, f"The voice, from 0 to {speakers - 1}.")] if speakers > 1 else []),
            Option("speaking_rate", manner["speaking_rate"], "Above 1, the speech is quicker."),
            Option("noise_scale", manner["noise_scale"], "How much the sound varies at random."),
            Option("noise_scale_duration", manner["noise_scale_duration"], "How much the rhythm varies at random."),
            Option("seed", -1, "The same seed gives the same speech. With a negative one, each is drawn afresh."),
        ]

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        """While a text is being spoken, an empty one asks for its next piece."""
        data, reader, has_more = utf8.read_bytes(given), _Reader(self.settings, self.most_bytes), asm.kept(False)
        speech = _Speech(self.settings, options)
        with asm.when((data.size > 0) | ~has_more):
            reader.start(utf8.decode(data)[0])
            speech.start()
        has_more.set(False)  # A call that fails leaves no text to go on with.
        with asm.when(~speech.has_frames()):
            speech.encode(reader.take_part())
        samples = speech.take_piece()
        has_more.set(speech.has_frames() | reader.has_part())
        return [samples, asm.array([asm.where(has_more, 1, 0)], torch.int64)]

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        pieces = [app(given, seed=1)]
        while pieces[-1][1]:
            pieces.append(app("", seed=1))
        return torch.cat([samples for samples, _ in pieces]), handler.run(given, seed=1)["audio"]


class _Reader:
    """Keeps the rest of a text, and does to it what a `Spelling` does."""

    def __init__(self, settings: Mapping[str, Any], room: int) -> None:
        self._spelling = spelling = Spelling.read(settings)
        self._text, self._max_length = asm.kept_array(room), settings["max_length"]
        characters = [ord(character) for character in spelling.tokens]
        self._numbers = CodeTable.of_codes(characters, range(1, len(characters) + 1), default=0)
        self._tokens = Strings.of([[], *spelling.tokens.values()])
        spoken = [ord(one) for one, tokens in spelling.tokens.items() if set(tokens) - set(spelling.stripped)]
        self._is_spoken = CodeTable.of_codes(spoken)

    def start(self, codes: Array) -> None:
        if self._spelling.is_romanized:
            is_refused = CodeTable([self._spelling.refuses(chr(code)) for code in range(sys.maxunicode + 1)])
            asm.require(~is_refused[codes].any(), NOT_ROMANIZED)
        asm.require(self._is_spoken[codes].any(), NOTHING_TO_SAY)
        self._text.set(codes)

    def has_part(self) -> Number:
        return self._is_spoken[self._text].any()

    def take_part(self) -> Array:
        """Return the tokens of the next part that has something to speak."""
        text, most = self._text, self._spelling.most_characters
        part = asm.variable(asm.empty(), most)
        with asm.loop() as parts:
            parts.leave_unless(~self._is_spoken[part].any())
            end = asm.variable(most)
            with asm.when(text.size > most):
                for marks in reversed(BREAKS):
                    found = CodeTable.of_codes(list(map(ord, marks)))[text[:most]].positions()
                    end.set(asm.cat(asm.array([end]), found + 1)[-1])
            part.set(text.narrow(0, end, most))
            text.set(text[part.size :])
        ids = self._tokens.join(self._numbers[part], self._max_length)[0]
        kept = (~_is_among(ids, self._spelling.stripped)).positions()
        return self._add_blanks(ids[kept[0] : kept[-1] + 1])

    def _add_blanks(self, ids: Array) -> Array:
        if self._spelling.unspaced is None:
            return ids
        has_blanks = asm.cat(~_is_among(ids, self._spelling.unspaced), asm.array([False]))
        # Each token, and the end, lies behind all the blanks that come before it.
        places = (has_blanks | asm.shift(has_blanks, -1, False)).cumsum() + asm.arange(has_blanks.size, has_blanks.room)
        spaced = asm.full(places[-1], BLANK, room=self._max_length)
        spaced[places[:-1]] = ids
        return spaced


def _is_among(ids: Array, tokens: Any) -> Array:
    found = ids < 0
    for token in tokens:
        found |= ids == token
    return found


class _Speech:
    """Keeps the frames of the part that is being spoken."""

    def __init__(self, settings: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._settings, self._options = settings, options
        self._speaker, rate = options.get("speaker_id", asm.as_number(0)), options["speaking_rate"]
        last, least, most = settings["speakers"] - 1, pipeline.SLOWEST, pipeline.FASTEST
        asm.require((self._speaker >= 0) & (self._speaker <= last), f"speaker_id must be from 0 to {last}")
        asm.require((rate >= least) & (rate <= most), f"speaking_rate must be from {least:g} to {most:g}")
        for name in ("noise_scale", "noise_scale_duration"):
            is_valid = (options[name] >= 0) & (options[name] <= pipeline.MOST_NOISE)
            asm.require(is_valid, f"{name} must be from 0 to {pipeline.MOST_NOISE:g}")
        self._durations = asm.kept_array(settings["max_length"])
        self._priors = asm.kept_array(settings["max_length"], 2 * settings["width"], dtype=torch.float32)
        self._seed, self._part, self._frames, self._spoken = (asm.kept(0) for _ in range(4))

    def start(self) -> None:
        self._seed.set(self._options["seed"] % pipeline.SEEDS)
        with asm.when(self._options["seed"] < 0):
            self._seed.set(asm.draw_integer(pipeline.SEEDS))
        self._part.set(-1)
        self._frames.set(0)

    def has_frames(self) -> Number:
        return self._spoken < self._frames

    def encode(self, ids: Array) -> None:
        self._part.set(self._part + 1)
        noise = self._draw_noise(0, 2 * ids.size, 2 * ids.room) * self._options["noise_scale_duration"]
        given = ids.reshape(1, ids.size), noise.reshape(2, ids.size), asm.array([self._speaker])
        durations, priors = asm.call("encoder", *given)
        self._durations.set((durations / self._options["speaking_rate"]).ceil().clamp(1, pipeline.MOST_FRAMES))
        self._priors.set(priors)
        self._frames.set(asm.sum_up(self._durations))
        self._spoken.set(0)

    def take_piece(self) -> Array:
        length, context, width = (self._settings[name] for name in ("piece_frames", "context_frames", "width"))
        start, most = asm.variable(self._spoken), length + 2 * context
        stop = asm.smaller(start + length, self._frames)
        first, last = asm.larger(start - context, 0), asm.smaller(stop + context, self._frames)
        ends = self._durations.cumsum()
        owners = asm.repeat_indices(ends.clamp(first, last) - (ends - self._durations).clamp(first, last), most)
        offset = 2 * self._settings["max_length"] + first * width
        noise = self._draw_noise(offset, owners.size * width, most * width) * self._options["noise_scale"]
        given = self._priors[owners], noise.reshape(owners.size, width), asm.array([self._speaker])
        samples = asm.call("decoder", *given)[0]
        self._spoken.set(stop)
        hop = samples.room // most
        return samples.narrow((start - first) * hop, (stop - first) * hop, length * hop)

    def _draw_noise(self, start: asm.Int, count: Number, room: int) -> Array:
        places = asm.arange(count, room).long() + (self._part * pipeline.PLACES_PER_PART + start)
        return asm.call("noise", asm.array([self._seed], torch.int64), places)[0]
