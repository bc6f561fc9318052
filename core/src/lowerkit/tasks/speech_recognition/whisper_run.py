"""The method `run` of Whisper and of Moonshine."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number, Parameter, Routine
from lowerkit.tasks.app import recordings, texts, writing
from lowerkit.tasks.app.decoding import RoutineDecoder
from lowerkit.tasks.app.run_method import App, Option
from lowerkit.tasks.app.token_rules import Ending
from lowerkit.tasks.app.writing import TokenWriter, WritingRun
from lowerkit.tasks.speech_recognition.whisper_decoding import NO_SPEECH_IN_SILENCE, PREVIOUS_TEXT, SILENCE
from lowerkit.tasks.speech_recognition.whisper_phrases import PhraseWriter
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization.text import NotCompilable, as_codes

# As the token of a language or a task, these stand for none that was named, and for a model that needs no such token.
_UNNAMED, _NEEDLESS = -1, -2
_MOST_PROMPT_BYTES = 2048
# This buffer of the decoder has the queries by which words are timed.
QUERIES = "alignment_queries"


class WhisperRun(WritingRun):
    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        further = {"return_timestamps": "timestamps", "condition_on_prev_tokens": "previous_text_id"}
        lacking = [name for name in self.settings["thresholds"] if name != "no_speech_threshold"]
        if lacking := lacking + [name for name, setting in further.items() if setting in self.settings]:
            raise NotCompilable(f"it cannot follow the checkpoint's generation setting {lacking[0]}")
        options = list(self.options)
        if "languages" in self.settings:
            options += [
                Option("language", "", "The code or the English name of the language. Empty to detect it."),
                Option("task", "", f"One of {', '.join(self.settings['tasks'])}. Empty for the checkpoint's."),
            ]
        options.append(recordings.CONTINUES)
        with suppress(NotCompilable):  # All but a prompt can do without the tokenizer.
            self._previous_text = self.tokenizer.backend.token_to_id(PREVIOUS_TEXT)
            if self._previous_text is not None:
                meaning = "A text that is read as if it had been said before, such as names to spell."
                options.append(Option("prompt", "", meaning, _MOST_PROMPT_BYTES))
        if "timestamps_on_request" in self.settings:
            options.append(Option("return_timestamps", 0, "With 1, each piece is a phrase, and comes with its times."))
        self.options = options

    @staticmethod
    def list_independent_routines(stored: StoredTask) -> Mapping[str, Routine]:
        if "median_filter_width" not in (settings := stored.settings):
            return {}
        tokens = Parameter("input_ids", torch.int64, [1, "tokens"], [1, settings["cache_length"]])
        encoded = Parameter("encoded", torch.float32, settings["encoded_shape"])
        return {"alignment": Routine(partial(_align, settings), [tokens, encoded])}

    def _read_config(self) -> dict[str, Any]:
        """The limit on new tokens holds for each window."""
        limit = self.settings["tokens_per_window"] or self.settings["cache_length"]
        return {**super()._read_config(), "max_new_tokens": limit}

    @property
    def parameter(self) -> Parameter:
        return recordings.make_audio_parameter(self.settings)

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        settings, writer, prompt = self.settings, TokenWriter(self, options, self.config), self._make_prompt(options)
        has_more, has_text, ending, language = asm.kept(False), asm.kept(False), asm.kept(0), asm.kept(_UNNAMED)
        # These are the samples that are being heard, and the number of those before them.
        window, position = asm.kept_array(settings["max_samples"], dtype=torch.float32), asm.kept(0)
        recording, is_timed = recordings.AudioBuffer(given, options["continues"], has_more, settings), asm.kept(False)
        with asm.when(recording.is_new):
            writer.stop()
            window.set(asm.empty(torch.float32))
            position.set(0)
            has_text.set(False)
            is_timed.set(options.get("return_timestamps", asm.as_number(0)) != 0)
            ending.set(int(Ending.END_TOKEN))
            language.set(_UNNAMED)
        phrases = (
            PhraseWriter(settings, self.config, writer, self.detokenizer) if "return_timestamps" in options else None
        )
        if phrases:
            asm.require(~is_timed | (options.get("num_beams", 1) == 1), "with return_timestamps, num_beams must be 1")
            prompt = prompt[prompt != asm.where(is_timed, settings["first_timestamp_id"] - 1, _NEEDLESS)]
        piece = writing.make_piece()
        with asm.loop() as steps:
            has_more.set((window.size > 0) | recording.has_window())
            steps.leave_unless(has_more & (piece.size == 0))
            with asm.when(window.size == 0):
                window.set(recording.take_window())
            with asm.when(~writer.is_writing):
                self._start_window(writer, window, self._encode_context(options), prompt, language)
            covered = asm.variable(window.size)
            with asm.when(writer.is_writing):
                with asm.when(~is_timed):
                    piece.set(writer.write_token(text_ends_at=settings["first_timestamp_id"]))
                if phrases:
                    with asm.when(is_timed):
                        piece.set(phrases.write_token(position, window.size))
                        covered.set(phrases.covered)
                with asm.when(covered == window.size):  # The app learns if any window was cut short.
                    ending.set(asm.larger(ending, writer.ending))
            with asm.when(~writer.is_writing):
                position.set(position + covered)
                window.set(window[covered:])
            with asm.when(~has_text):  # The first word comes with a space before it, as every other does.
                piece.set(texts.strip(piece, right=False))
                has_text.set(piece.size > 0)
        outputs = writing.make_outputs(piece, has_more, asm.where(options["continues"] == 0, ending, 0))
        return [*outputs, phrases.times] if phrases else outputs

    def _encode_context(self, options: Mapping[str, Any]) -> Array:
        """Return the tokens that give the model a text as what was said before, or none."""
        most = self.settings["cache_length"] // 2 - 1
        context = asm.variable(asm.empty(), most + 1)
        if "prompt" in options:
            text = texts.strip(options["prompt"])
            with asm.when(text.size > 0):
                tokens = self.tokenizer.encode(asm.cat(as_codes(" "), text))
                asm.require(
                    ~tokens.is_added.any(), "the prompt has one of the model's control tokens, and may have only text"
                )
                asm.require(tokens.ids.size <= most, f"the prompt may have {most} tokens")
                context.set(asm.cat(asm.array([self._previous_text]), tokens.ids))
        return context

    def _make_prompt(self, options: Mapping[str, Any]) -> Array:
        """Return the tokens with which a text starts, among which may be `_UNNAMED` for the language."""
        settings = self.settings
        if "languages" not in settings:
            return asm.array(settings["prompt"])

        def choose(option: str, tokens: Mapping[str, int | None]) -> Number:
            values = {name: _NEEDLESS if token is None else token for name, token in tokens.items()}
            return texts.choose(option, options[option], values, _UNNAMED)

        default, named = (
            [_UNNAMED if token is None else token for token in settings[name]]
            for name in ("prompt", "prompt_for_a_language")
        )
        language, task = choose("language", settings["languages"]), choose("task", settings["tasks"])
        prompt = asm.variable(asm.array(default), max(len(default), len(named)))
        if _UNNAMED in named:
            with asm.when((language >= 0) | (task >= 0)):
                prompt.set(asm.array(named))
                prompt[1], prompt[2] = (
                    asm.where(language >= 0, language, default[1]),
                    asm.where(task >= 0, task, named[2]),
                )
        return prompt

    def _start_window(
        self, writer: TokenWriter, window: Array, context: Array, prompt: Array, language: Number
    ) -> None:
        """Start the window's text, unless it has no speech. The first window with speech decides the language."""
        settings, threshold = self.settings, self.settings["thresholds"].get("no_speech_threshold")
        writer.decoder.set_encoded(
            asm.call("encoder", *asm.call("forward", recordings.pad_window(window, settings)))[0]
        )
        has_speech = asm.variable(True)
        if "no_speech_id" in settings:
            with asm.when((window.abs().max() <= SILENCE) | (threshold is not None)):
                no_speech = writer.decoder.predict(asm.cat(context, prompt[:1])).softmax()[settings["no_speech_id"]]
                has_speech.set(no_speech <= (NO_SPEECH_IN_SILENCE if threshold is None else float(threshold)))
        with asm.when(has_speech):
            if candidates := sorted(set(settings.get("languages", {}).values()) - {None}):
                with asm.when((prompt == _UNNAMED).any() & (language == _UNNAMED)):
                    logits = writer.decoder.predict(prompt[:1])
                    language.set(asm.array(candidates)[logits[asm.array(candidates)].argmax()])
            writer.start(asm.cat(context, prompt.fill_where(prompt == _UNNAMED, language)))

    def compare(self, app: App, handler: Any, given: torch.Tensor) -> tuple[Any, Any] | None:
        *_, text = handler.transcribe_briefly(given, writing.BRIEFLY["max_new_tokens"])
        if "no_speech_threshold" in self.settings["thresholds"] and not writing.read_all(app, given, max_new_tokens=1):
            return None  # A made-up sound is no speech.
        return writing.compare_text(app, given, text.lstrip())


def _align(settings: Mapping[str, Any], tokens: Array, encoded: Array) -> Array:
    """Have the decoder read a whole text, and return the scores of the heads that follow the sound."""
    decoder, queries = RoutineDecoder(settings, has_encoder=True), asm.share_state("text_decoder", QUERIES)
    if queries is None or not queries.dtype.is_floating_point:
        asm.require(asm.as_number(False), "words cannot be timed, since a delegate holds the decoder's state")
        return asm.empty(torch.float32)
    decoder.set_encoded(encoded)
    decoder.predict(tokens[0].to(torch.int32))
    return asm.call("alignment_scores", queries[: tokens.size_of(1)], encoded)[0]
