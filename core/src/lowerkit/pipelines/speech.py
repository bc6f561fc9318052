"""The pipelines of speech recognition: Whisper's decoder, and the best path through the frames of a CTC head."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.pipelines.audio import read_windows
from lowerkit.pipelines.decoding import Decoder, Sampler
from lowerkit.pipelines.handler import Methods, Writer
from lowerkit.pipelines.text import Tokenizer, tidy_spaces
from lowerkit.pte.stored_task import StoredTask


class Transcriber(Writer):
    medium = "audio"

    def stream(self, given: Any, /, *, language: str | None = None) -> Iterator[str]:
        token = None if language is None else self._find_language(language)
        return self._transcribe(read_windows(given, self.stored.settings), token)

    @abstractmethod
    def _transcribe(self, windows: Iterable[torch.Tensor], language: int | None) -> Iterator[str]: ...

    def _find_language(self, language: Any) -> int | None:
        """Return the token of a language that is given by its code or its English name, if the model has tokens."""
        known = self.stored.settings.get("languages")
        if not isinstance(language, str):
            raise LowerkitError(f'language must be a code or a name, such as "de" or "German", not {language!r}')
        if known is None:  # A CTC head has only the language that it was trained on, and does not say which.
            return None
        name = language.strip().lower().replace("_", "-")
        for spelling in (name, name.partition("-")[0]):  # A locale such as "en-US" has the language first.
            if spelling in known:
                return known[spelling]
        codes = ", ".join(code for code in known if len(code) <= 3)
        raise LowerkitError(f"{self.stored.model} has no language {language!r}. It has: {codes}")


class WhisperTranscriber(Transcriber):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer, self._decoder = Tokenizer(stored), Decoder(stored, methods, "text_decoder")

    def transcribe_briefly(self, window: torch.Tensor, max_new_tokens: int) -> str:
        return self._tokenizer.decode(list(self._generate([window], None, max_new_tokens)))

    def _transcribe(self, windows: Iterable[torch.Tensor], language: int | None) -> Iterator[str]:
        pieces = self._tokenizer.decode_in_pieces(self._generate(windows, language, self._decoder.capacity))
        # The first word comes with a space before it, as every other does.
        if first := next(filter(None, map(str.lstrip, pieces)), ""):
            yield first
        yield from pieces

    def _generate(self, windows: Iterable[torch.Tensor], language: int | None, max_new_tokens: int) -> Iterator[int]:
        settings = self.stored.settings
        prompt = settings["prompt"] if language is None else settings["prompt_for_a_language"]
        for window in windows:
            encoded = self.methods["encoder"](self.methods["forward"](window))
            if None in prompt:  # That is the place of the language, which the first window decides for all.
                language = self._detect_language(encoded) if language is None else language
                prompt = [language if token is None else token for token in prompt]
            tokens = self._decoder.generate(prompt, max_new_tokens, Sampler(), encoded)
            yield from (token for token in tokens if token < settings["first_timestamp_id"])

    def _detect_language(self, encoded: torch.Tensor) -> int:
        settings = self.stored.settings
        candidates = sorted(set(settings["languages"].values()))
        return candidates[int(self._decoder.predict(settings["prompt"][:1], encoded)[candidates].argmax())]


class CtcTranscriber(Transcriber):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._letters = stored.read_labels()

    def _transcribe(self, windows: Iterable[torch.Tensor], _language: int | None) -> Iterator[str]:
        separator = ""
        for window in windows:
            # A letter that lasts several frames counts once. The blank between two that are alike has an empty label.
            path = self.methods["forward"](window)[0].argmax(-1).unique_consecutive()
            if text := "".join(self._letters[index] for index in path.tolist()).strip():
                yield separator + (tidy_spaces(text) if self.stored.settings["tidy_spaces"] else text)
                separator = " "
