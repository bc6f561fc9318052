"""The method `run` of Whisper."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number, Parameter
from lowerkit.tasks.app import recordings, texts, writing
from lowerkit.tasks.app.run_method import App, Option
from lowerkit.tasks.app.token_rules import Ending
from lowerkit.tasks.app.writing import TokenWriter, WritingRun
from lowerkit.tasks.speech_recognition.whisper_decoding import NO_SPEECH_IN_SILENCE, SILENCE
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization.text import NotCompilable

# As the token of a language or a task, these stand for none that was named, and for a model that needs no such token.
_UNNAMED, _NEEDLESS = -1, -2


class WhisperRun(WritingRun):
    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        further = {"return_timestamps": "timestamps", "condition_on_prev_tokens": "previous_text_id"}
        lacking = [name for name in self.settings["thresholds"] if name != "no_speech_threshold"]
        if lacking := lacking + [name for name, setting in further.items() if setting in self.settings]:
            raise NotCompilable(f"it cannot follow the checkpoint's generation setting {lacking[0]}")
        self.options = [
            *self.options,
            Option("language", "", "The code or the English name of the language. Empty to detect it."),
            Option("task", "", f"One of {', '.join(self.settings['tasks'])}. Empty for the checkpoint's."),
            recordings.CONTINUES,
        ]

    def _read_config(self) -> dict[str, Any]:
        """The limit on new tokens holds for each window."""
        limit = self.settings["tokens_per_window"] or self.settings["cache_length"]
        return {**super()._read_config(), "max_new_tokens": limit}

    @property
    def parameter(self) -> Parameter:
        return recordings.make_audio_parameter(self.settings)

    def write(self, given: Array, options: Mapping[str, Any]) -> list[Array]:
        writer, prompt = TokenWriter(self, options, self.config), self._make_prompt(options)
        has_more, has_text, ending, language = asm.kept(False), asm.kept(False), asm.kept(0), asm.kept(_UNNAMED)
        recording = recordings.AudioBuffer(given, options["continues"], has_more, self.settings)
        with asm.when(recording.is_new):
            writer.stop()
            has_text.set(False)
            ending.set(int(Ending.END_TOKEN))
            language.set(_UNNAMED)
        piece = writing.make_piece()
        with asm.loop() as steps:
            has_more.set(writer.is_writing | recording.has_window())
            steps.leave_unless(has_more & (piece.size == 0))
            with asm.when(~writer.is_writing):
                self._start_window(writer, recording.take_window(), prompt, language)
            with asm.when(writer.is_writing):
                piece.set(writer.write_token(text_ends_at=self.settings["first_timestamp_id"]))
                ending.set(asm.larger(ending, writer.ending))  # The app learns if any window was cut short.
            with asm.when(~has_text):  # The first word comes with a space before it, as every other does.
                piece.set(texts.strip(piece, right=False))
                has_text.set(piece.size > 0)
        return writing.make_outputs(piece, has_more, asm.where(options["continues"] == 0, ending, 0))

    def _make_prompt(self, options: Mapping[str, Any]) -> Array:
        """Return the tokens with which a text starts, among which may be `_UNNAMED` for the language."""
        settings = self.settings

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

    def _start_window(self, writer: TokenWriter, window: Array, prompt: Array, language: Number) -> None:
        """Start the window's text, unless it has no speech. The first window with speech decides the language."""
        settings, threshold = self.settings, self.settings["thresholds"].get("no_speech_threshold")
        writer.decoder.set_encoded(asm.call("encoder", *asm.call("forward", window))[0])
        may_skip = ((window.abs().max() <= SILENCE) | (threshold is not None)) & ("no_speech_id" in settings)
        must_detect, has_speech = (prompt == _UNNAMED).any() & (language == _UNNAMED), asm.variable(True)
        with asm.when(may_skip | must_detect):
            logits = writer.decoder.predict(prompt[:1])
            no_speech = logits.softmax()[settings.get("no_speech_id", 0)]
            has_speech.set(~may_skip | (no_speech <= (NO_SPEECH_IN_SILENCE if threshold is None else float(threshold))))
            if candidates := sorted(set(settings["languages"].values()) - {None}):
                with asm.when(must_detect & has_speech):
                    language.set(asm.array(candidates)[logits[asm.array(candidates)].argmax()])
        with asm.when(has_speech):
            writer.start(prompt.fill_where(prompt == _UNNAMED, language))

    def compare(self, app: App, handler: Any, given: torch.Tensor) -> tuple[Any, Any] | None:
        *_, text = handler.transcribe_briefly(given, writing.BRIEFLY["max_new_tokens"])
        if "no_speech_threshold" in self.settings["thresholds"] and not writing.read_all(app, given, max_new_tokens=1):
            return None  # A made-up sound is no speech.
        return writing.compare_text(app, given, text.lstrip())
