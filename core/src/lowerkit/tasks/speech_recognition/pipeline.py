"""The pipelines of speech recognition: Whisper's decoder, and the best path through the frames of a CTC head."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lowerkit.errors import LowerkitError, one_of
from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.handler import Methods, Writer
from lowerkit.tasks.media.audio import read_windows
from lowerkit.tasks.media.text import Tokenizer, tidy_spaces
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.speech_recognition.whisper_decoding import Thresholds, Transcript
from lowerkit.tasks.stored import StoredTask


def make_transcriber(stored: StoredTask, methods: Methods) -> Writer:
    return (CtcTranscriber if stored.settings.get("decoder") == "ctc" else WhisperTranscriber)(stored, methods)


class WhisperTranscriber(Writer):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)
        self._decoder = Decoder(stored, methods, "text_decoder", self._tokenizer)

    def stream(
        self,
        given: Any,
        /,
        *,
        language: str | None = None,
        task: str | None = None,
        temperature: float | Sequence[float] | None = None,
        no_speech_threshold: float | None = None,
        logprob_threshold: float | None = None,
        compression_ratio_threshold: float | None = None,
        seed: int | None = None,
        num_beams: int | None = None,
    ) -> Iterator[str]:
        settings = self.stored.settings
        if no_speech_threshold is not None and settings.get("no_speech_id") is None:
            raise LowerkitError(f"no_speech_threshold needs a token for no speech, which {self.stored.model} lacks")
        options = {
            "temperature": temperature,
            "no_speech_threshold": no_speech_threshold,
            "logprob_threshold": logprob_threshold,
            "compression_ratio_threshold": compression_ratio_threshold,
        }
        chosen = settings.get("thresholds", {}) | {name: value for name, value in options.items() if value is not None}
        prompt = self._make_prompt(language, task)
        transcript = Transcript(settings, self.methods, self._decoder, prompt, Thresholds(**chosen), seed, num_beams)
        return self._transcribe(transcript, read_windows(given, settings))

    def transcribe_briefly(self, window: torch.Tensor, max_new_tokens: int) -> tuple[list[int], list[int], str]:
        """Return the prompt and the start of the greedy text, also as tokens, for calibration and verification."""
        settings = self.stored.settings
        transcript = Transcript(settings, self.methods, self._decoder, settings["prompt"], Thresholds(), num_beams=1)
        prompt, tokens = transcript.write_briefly(window, max_new_tokens)
        return prompt, tokens, self._tokenizer.decode([one for one in tokens if one < settings["first_timestamp_id"]])

    def _transcribe(self, transcript: Transcript, windows: Iterable[torch.Tensor]) -> Iterator[str]:
        pieces = (piece for window in windows for piece in self._tokenizer.decode_in_pieces(transcript.write(window)))
        # The first word comes with a space before it, as every other does.
        if first := next(filter(None, map(str.lstrip, pieces)), ""):
            yield first
        yield from pieces

    def _make_prompt(self, language: Any, task: Any) -> list[int | None]:
        settings = self.stored.settings
        if task is not None and "tasks" not in settings:
            raise LowerkitError("this file is of an earlier lowerkit, and takes no task. Lower the model again")
        task_token = None if task is None else settings["tasks"][one_of("task", task, settings["tasks"])]
        if language is None and task_token is None:
            return settings["prompt"]
        token = settings["prompt"][1] if language is None else _find_language(self.stored, language)
        prompt = [token if one is None else one for one in settings["prompt_for_a_language"]]
        if task_token is not None:
            prompt[2] = task_token
        return prompt


class CtcTranscriber(Writer):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._letters = stored.read_labels()

    def stream(self, given: Any, /, *, language: str | None = None) -> Iterator[str]:
        if language is not None and "languages" in self.stored.settings:
            _find_language(self.stored, language)
        elif language is not None:
            warn_each_time(f"language={language!r} has no effect: {self.stored.model} writes only its own language")
        return self._transcribe(read_windows(given, self.stored.settings))

    def _transcribe(self, windows: Iterable[torch.Tensor]) -> Iterator[str]:
        separator = ""
        for window in windows:
            # A letter that lasts several frames counts once. The blank between two that are alike has an empty label.
            path = self.methods["forward"](window)[0].argmax(-1).unique_consecutive()
            if text := "".join(self._letters[index] for index in path.tolist()).strip():
                yield separator + (tidy_spaces(text) if self.stored.settings["tidy_spaces"] else text)
                separator = " "


def _find_language(stored: StoredTask, language: Any) -> int | None:
    """Return the token of a language that is given by its code or its English name. A model of one has no token."""
    if not isinstance(language, str):
        raise LowerkitError(f'language must be a code or a name, such as "de" or "German", not {language!r}')
    known = stored.settings["languages"]
    name = language.strip().lower().replace("_", "-")
    for spelling in (name, name.partition("-")[0]):  # A locale such as "en-US" has the language first.
        if spelling in known:
            return known[spelling]
    codes = ", ".join([code for code in known if len(code) <= 3] or known)
    raise LowerkitError(f"the program of {stored.model} has no language {language!r}. It has: {codes}")
