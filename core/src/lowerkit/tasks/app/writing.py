"""The loop that writes one token after another, and hands the text to an app in pieces of whole characters."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number
from lowerkit.tasks.app.beam_search import search_beams
from lowerkit.tasks.app.decoding import RoutineDecoder
from lowerkit.tasks.app.run_method import App, Option, RunMethod
from lowerkit.tasks.app.sampling import RoutineSampler, list_sampling_options
from lowerkit.tasks.app.token_rules import Ending, RoutineRules
from lowerkit.tasks.stored import GENERATION_CONFIG, StoredTask
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.text import NotCompilable

# The first tokens of a greedy text are compared with the pipeline's.
BRIEFLY = {"max_new_tokens": 16, "temperature": 0, "num_beams": 1}
# A piece has at most this many bytes. Beam search gives a whole text as one.
_MOST_PIECE_BYTES = 65_536
_NO_LIMIT = 2**31


class WritingRun(RunMethod):
    """The method of a task whose model writes tokens. The checkpoint's settings are the defaults of its options."""

    result, writes_tokens = "text", True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        self.config = config = self._read_config()
        if "max_time" in config:
            raise NotCompilable("the checkpoint has the generation setting max_time, and the runtime has no clock")
        limit = "The most tokens to write. With -1, the checkpoint's max_length decides."
        self.options = [
            Option("max_new_tokens", int(config.get("max_new_tokens", -1)), limit),
            *list_sampling_options(config),
            Option("repetition_penalty", float(config.get("repetition_penalty", 1)), "Above 1, repeats are rarer."),
        ]
        if (beams := config.get("num_beams", 1)) > 1:
            self.options.append(
                Option("num_beams", beams, "Above 1, the text is searched for, and comes in one piece.")
            )

    def _read_config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.stored.read_json(GENERATION_CONFIG)
        if config.get("num_beams", 1) > 1 and config.get("do_sample"):
            raise NotCompilable("the checkpoint has both num_beams and do_sample, and beams cannot be sampled")
        return config


class TokenWriter:
    """The state of the text that is being written, which lasts from one call to the next.

    Attributes:
        decoder: It calls the model.
        capacity: The most tokens that the cache holds.
        max_length: The checkpoint's limit on a text with its prompt, which holds unless a call gives its own.
        prompt: The tokens with which the text starts. Whoever changes them must keep them below the cache's length.
        written: The tokens after those.
        source: The tokens that an encoder has read. Without an encoder, they are the prompt's.
        is_writing: The text has not ended.
        ending: Why it has, as an `Ending`.
    """

    def __init__(
        self,
        run: WritingRun,
        options: Mapping[str, Any],
        config: Mapping[str, Any],
        decoder: RoutineDecoder | None = None,
    ) -> None:
        """`config` has the settings of generation. The one for a translator's language may be a `Number`.

        A language model gives its own `decoder`. Without one, the model is an encoder-decoder.
        """
        self._run, self._options, self._config, self._sampler = run, options, config, RoutineSampler(options)
        self.capacity: int = run.settings["cache_length"]
        self.max_length: int = config.get("max_length", _NO_LIMIT)
        self.prompt, self.written, self._unshown = (asm.kept_array(self.capacity) for _ in range(3))
        self.decoder = decoder or RoutineDecoder(run.settings, has_encoder=True)
        self.source = self.prompt if decoder else asm.kept_array(run.settings.get("max_length", 1))
        self.is_writing, self.ending, self._is_start = asm.kept(False), asm.kept(0), asm.kept(False)
        self._most_new = asm.kept(0)
        asm.require(options["max_new_tokens"] >= -1, "max_new_tokens must be at least 0, or -1")
        asm.require(options["repetition_penalty"] > 0, "repetition_penalty must be above 0")
        if "max_draft_tokens" in options:
            asm.require(options["max_draft_tokens"] >= 0, "max_draft_tokens must be at least 0")
        if "num_beams" in options:
            most = run.config["num_beams"]
            asm.require((options["num_beams"] >= 1) & (options["num_beams"] <= most), f"num_beams must be 1 to {most}")

    def is_new_text(self, given: Array) -> Number:
        """Return whether a call's bytes start a text. While one is being written, none ask for its next piece."""
        return (given.size > 0) | ~self.is_writing

    def start(self, prompt: Array, *, is_continued: Number | bool = False) -> None:
        """With `is_continued`, the text joins on to the prompt's, so it keeps the space before its first word."""
        most_new, max_length = self._options["max_new_tokens"], self.max_length
        message = f"the prompt is as long as the checkpoint's max_length of {max_length}. Give max_new_tokens"
        asm.require((most_new >= 0) | (prompt.size < max_length), message)
        self._most_new.set(asm.smaller(asm.where(most_new >= 0, most_new, max_length - prompt.size), _NO_LIMIT))
        self.prompt.set(prompt)
        self.written.set(asm.empty())
        self._unshown.set(asm.empty())
        self._is_start.set(~asm.as_number(is_continued))
        self._sampler.start()
        self.is_writing.set(True)
        self.ending.set(int(Ending.NOT_YET))

    def stop(self) -> None:
        self.is_writing.set(False)

    def write_piece(self) -> list[Array]:
        """Write tokens until there is something to show or the text has ended, and return the outputs of `run`."""
        piece = make_piece()
        with asm.loop() as tokens:
            tokens.leave_unless(self.is_writing & (piece.size == 0))
            piece.set(self.write_token())
        return make_outputs(piece, self.is_writing, self.ending)

    def write_token(
        self,
        *,
        can_make_room: Number | bool = False,
        text_ends_at: int = _NO_LIMIT,
        adjust: Callable[[Array], Array] = lambda scores: scores,
    ) -> Array:
        """Write the next token, or by beam search all of them. Return the code points that are now certain.

        Args:
            can_make_room: The caller will shorten the prompt when the cache is full, so that does not end the text.
            text_ends_at: No token from this id on is shown.
            adjust: It changes the scores after the rules have. Beam search does not follow it.
        """
        rules, tokens = self._make_rules(can_make_room), asm.cat(self.prompt, self.written, room=self.capacity)
        count, has_room = tokens.size, tokens.size < rules.max_length
        self.stop()  # A call that fails leaves no text to go on with.
        searches = asm.as_number(False)
        if "num_beams" in self._options:
            searches = (self._options["num_beams"] > 1) & (self._options["temperature"] == 0)
            with asm.when(has_room & searches):
                width = self._options["num_beams"]
                tokens.set(search_beams(tokens, self.decoder.predict, self._make_rules(False), width))
        with asm.when(has_room & ~searches):
            logits = self.decoder.predict(
                tokens, self._limit_draft(asm.smaller(rules.max_length, self.capacity) - count)
            )
            token = self._sampler.pick(adjust(rules.apply(logits, tokens)))
            tokens.set(asm.cat(tokens, asm.array([token]), room=self.capacity))
        self.ending.set(rules.at_limit)
        with asm.when(has_room):
            self.ending.set(rules.find_ending(tokens))
        with asm.when(searches & (self.ending == 0)):
            self.ending.set(int(Ending.CACHE_FULL))
        self.is_writing.set(self.ending == 0)
        new = tokens[count:]
        self.written.set(asm.cat(self.written, new, room=self.capacity))
        return self._show(new[new < text_ends_at] if text_ends_at < _NO_LIMIT else new)

    def _limit_draft(self, tokens_left: Number) -> Number | None:
        """Return the most tokens that a draft may have, or None if the model takes no drafts."""
        if "max_draft_tokens" not in self._options:
            return None
        longest = asm.smaller(self._options["max_draft_tokens"], self._run.settings["max_draft_tokens"])
        return asm.smaller(longest, tokens_left - 1)

    def _make_rules(self, can_make_room: Number | bool) -> RoutineRules:
        longest = self.prompt.size + self._most_new
        capacity = asm.where(asm.as_number(can_make_room), longest, self.capacity)
        at_limit = asm.where(longest <= capacity, int(Ending.LENGTH), int(Ending.CACHE_FULL))
        detokenizer, penalty = self._run.detokenizer, self._options["repetition_penalty"]
        max_length = asm.smaller(longest, capacity)
        return RoutineRules(self._config, detokenizer, penalty, self.prompt.size, max_length, at_limit, self.source)

    def _show(self, new: Array) -> Array:
        detokenizer, unshown = self._run.detokenizer, self._unshown
        unshown.set(asm.cat(unshown, detokenizer.keep_shown(new), room=self.capacity))
        codes = detokenizer.decode(unshown, self._is_start, _MOST_PIECE_BYTES)
        piece = make_piece()
        with asm.when(detokenizer.is_settled(unshown, codes) | ~self.is_writing):
            piece.set(detokenizer.tidy(codes))
            unshown.set(asm.empty())
            self._is_start.set(False)
        return piece


def make_piece() -> Array:
    """Return a variable for the code points that a call gives the app."""
    return asm.variable(asm.empty(), _MOST_PIECE_BYTES)


def make_outputs(piece: Array, has_more: Number, ending: Number) -> list[Array]:
    flags = [asm.where(has_more, 1, 0), asm.where(has_more, int(Ending.NOT_YET), ending)]
    return [utf8.write(piece), *(asm.array([flag], torch.int64) for flag in flags)]


def read_all(app: App, given: torch.Tensor | str, **options: Any) -> str:
    """Call `run` until the text has ended, as an app does."""
    nothing = "" if isinstance(given, str) else given.new_zeros((1, 1, 3) if given.dim() == 3 else 1)
    piece, more, *_ = app(given, **options)
    text = utf8.as_text(piece)
    while more:
        piece, more, *_ = app(nothing, **options)
        text += utf8.as_text(piece)
    return text


def ask_pipeline(handler: Any, given: Any, **options: Any) -> str | None:
    """Return the start of the pipeline's greedy text, or None if it had to cut the input or the text."""
    with warnings.catch_warnings(record=True, action="always") as cuts:
        text: str = handler.run(given, **BRIEFLY, **options)
    return None if cuts else text


def compare_text(app: App, given: torch.Tensor | str, wanted: str | None, **options: Any) -> tuple[str, str] | None:
    """Return the start of the greedy text that `run` writes, and the wanted one, if there is one."""
    if wanted is None:
        return None
    # A zero byte at the end of a piece is lost to an app.
    return read_all(app, given, **BRIEFLY, **options).replace("\0", ""), wanted.replace("\0", "")
