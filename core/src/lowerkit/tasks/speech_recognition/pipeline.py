"""The pipelines of speech recognition: for the decoder of Whisper or Moonshine, and for a CTC head."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lowerkit.errors import LowerkitError, one_of
from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.handler import Methods, Writer
from lowerkit.tasks.media.audio import read_windows
from lowerkit.tasks.media.subtitles import write_subtitles
from lowerkit.tasks.media.text import Tokenizer, read_text, tidy_spaces
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.speech_recognition.whisper_decoding import PREVIOUS_TEXT, Thresholds, Transcript
from lowerkit.tasks.speech_recognition.words import LANGUAGES_WITHOUT_SPACES, split_into_words
from lowerkit.tasks.stored import StoredTask

_THRESHOLDS = ("temperature", "no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")
_OPTIONS = ("language", "task", "prompt", "return_timestamps", *_THRESHOLDS, "seed", "num_beams")


def make_transcriber(stored: StoredTask, methods: Methods) -> Writer:
    return (CtcTranscriber if stored.settings.get("decoder") == "ctc" else WhisperTranscriber)(stored, methods)


class WhisperTranscriber(Writer):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)
        self._decoder = Decoder(stored, methods, "text_decoder", self._tokenizer)

    def run(self, given: Any, /, *, return_timestamps: bool | str = False, **options: Any) -> Any:
        """Return the text, or with `return_timestamps` that and its phrases or its words, as transformers does."""
        times_words = isinstance(return_timestamps, str) and return_timestamps.lower() == "word"
        if not times_words and return_timestamps not in (True, False):
            raise LowerkitError(f'return_timestamps must be True, False or "word", not {return_timestamps!r}')
        if not return_timestamps:
            return super().run(given, **options)
        settings = self.stored.settings
        if not (timestamps := settings.get("timestamps") or settings.get("timestamps_on_request")):
            raise LowerkitError("this model has no timestamps, or its file is of an earlier lowerkit")
        if times_words and "median_filter_width" not in settings:
            raise LowerkitError(
                "this model names no alignment_heads to time words by, or its file is of an earlier lowerkit"
            )
        transcript = self._start_transcript({**settings, "timestamps": timestamps}, **options)
        transcript.times_words = times_words
        text = "".join(self._transcribe(transcript, read_windows(given, settings)))
        if times_words:
            return {"text": text, "chunks": list(self._list_words(transcript))}
        chunks = [
            {"timestamp": (one.start, one.end), "text": self._tokenizer.decode(one.tokens)}
            for one in transcript.phrases
        ]
        return {"text": text, "chunks": chunks}

    def _list_words(self, transcript: Transcript) -> Iterator[dict[str, Any]]:
        settings = self.stored.settings
        unspaced = {settings["languages"].get(code) for code in LANGUAGES_WITHOUT_SPACES} - {None}
        has_spaces = unspaced.isdisjoint(transcript.prompt) or settings["tasks"].get("translate") in transcript.prompt
        for phrase in transcript.phrases:
            for word in split_into_words(self._tokenizer, phrase.tokens, has_spaces=has_spaces):
                yield {"text": word.text, "timestamp": (phrase.times[word.first], phrase.times[word.stop])}

    def stream(self, given: Any, /, **options: Any) -> Iterator[str]:
        if options.pop("return_timestamps", False):
            raise LowerkitError("a stream is of text alone. For return_timestamps, call the pipeline itself")
        transcript = self._start_transcript(self.stored.settings, **options)
        return self._transcribe(transcript, read_windows(given, self.stored.settings))

    def format_result(self, result: Any, /) -> str:
        return write_subtitles(result["chunks"], ".srt").rstrip()

    def _start_transcript(self, settings: Mapping[str, Any], /, **given: Any) -> Transcript:
        options = {name: value for name, value in given.items() if value is not None}
        for name in given:
            if name not in _OPTIONS:
                raise LowerkitError(f"{self.stored.name} has no option {name}. Its options: {', '.join(_OPTIONS)}")
        if "no_speech_threshold" in options and settings.get("no_speech_id") is None:
            raise LowerkitError(f"no_speech_threshold needs a token for no speech, which {self.stored.model} lacks")
        chosen = settings.get("thresholds", {}) | {name: options[name] for name in _THRESHOLDS if name in options}
        prompt = self._make_prompt(options.get("language"), options.get("task"))
        if settings.get("timestamps"):  # The token before the first timestamp asks for a text without any.
            prompt = [token for token in prompt if token != settings["first_timestamp_id"] - 1]
        further = options.get("seed"), options.get("num_beams"), self._encode_context(options.get("prompt", ""))
        return Transcript(settings, self.methods, self._decoder, prompt, Thresholds(**chosen), *further)

    def _encode_context(self, given: Any) -> list[int]:
        """Return the tokens that give the model a text as what was said before, such as names to spell."""
        if not (text := read_text(given, "a prompt").strip()):
            return []
        if (start := self._tokenizer.backend.token_to_id(PREVIOUS_TEXT)) is None:
            raise LowerkitError(f"a prompt needs the token {PREVIOUS_TEXT}, which {self.stored.model} lacks")
        ids, most = self._tokenizer.encode(f" {text}", adds_special_tokens=False).ids, self._decoder.capacity // 2 - 1
        if len(ids) > most:
            raise LowerkitError(f"the prompt has {len(ids)} tokens, and may have {most}")
        if not self._tokenizer.backend.get_added_tokens_decoder().keys().isdisjoint(ids):
            raise LowerkitError("the prompt has one of the model's control tokens, and may have only text")
        return [start, *ids]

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
            raise LowerkitError("this model only transcribes and takes no task, or its file is of an earlier lowerkit")
        if "languages" not in settings:
            _ignore_language(self.stored, language)
            return settings["prompt"]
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
        else:
            _ignore_language(self.stored, language)
        return self._transcribe(read_windows(given, self.stored.settings))

    def _transcribe(self, windows: Iterable[torch.Tensor]) -> Iterator[str]:
        separator = ""
        for window in windows:
            # A letter that lasts several frames counts once. The blank between two that are alike has an empty label.
            path = self.methods["forward"](window)[0].argmax(-1).unique_consecutive()
            if text := "".join(self._letters[index] for index in path.tolist()).strip():
                yield separator + (tidy_spaces(text) if self.stored.settings["tidy_spaces"] else text)
                separator = " "


def _ignore_language(stored: StoredTask, language: Any) -> None:
    if language is not None:
        warn_each_time(f"language={language!r} has no effect: {stored.model} writes only its own language")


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
