"""How Whisper decodes the windows of a recording: its thresholds with their retry, its timestamps, and its context."""

import math
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.generation.decoding import Decoder
from lowerkit.tasks.generation.sampling import SAMPLING_SETTINGS, Sampler
from lowerkit.tasks.generation.settings import choose_settings
from lowerkit.tasks.generation.token_rules import as_list
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.media.audio import pad_window
from lowerkit.tasks.media.options import read_amount, read_count
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.speech_recognition.words import find_first_steps

# Whisper writes words into silence. With no threshold, a window is skipped only if it holds no more than the last two
# bits of a 16-bit sample, and the model agrees that there is no speech.
SILENCE, NO_SPEECH_IN_SILENCE = 2**-13, 0.6
# A text that was sampled at this temperature or above is not given to the next window as its context.
_HOTTEST_CONTEXT = 0.5
PREVIOUS_TEXT = "<|startofprev|>"


@dataclass
class Thresholds:
    """When a window is skipped or decoded again. The names and their meanings are those of transformers."""

    temperature: Any = 0
    no_speech_threshold: float | None = None
    logprob_threshold: float | None = None
    compression_ratio_threshold: float | None = None

    def __post_init__(self) -> None:
        given = self.temperature if isinstance(self.temperature, list | tuple) else [self.temperature]
        if not given:
            raise LowerkitError("temperature must be a number, or a list of those to try in turn, and is empty")
        self.temperature = [read_amount("temperature", one) for one in given]
        if self.no_speech_threshold is not None:
            read_amount("no_speech_threshold", self.no_speech_threshold, most=1)
        if self.compression_ratio_threshold is not None:
            read_amount("compression_ratio_threshold", self.compression_ratio_threshold)
        logprob = self.logprob_threshold
        if logprob is not None and not (isinstance(logprob, Real) and logprob <= 0):
            raise LowerkitError(f"logprob_threshold must be a number of at most 0, not {logprob!r}")


class Phrase(NamedTuple):
    """The tokens between two timestamps, with those in seconds of the recording. The last phrase may have no end.

    If words are to be timed, `times` has the start of each token, and then the end of the last.
    """

    start: float
    end: float | None
    tokens: list[int]
    times: Sequence[float]


class Attempt(Sampler):
    """Picks the tokens of one window, and keeps what the thresholds ask about them."""

    def __init__(self, settings: Mapping[str, Any], end: int, **sampling: Any) -> None:
        super().__init__(**sampling)
        self.tokens: list[int] = []
        self._settings, self._end = settings, end
        self._logprob, self._vocabulary_size = 0.0, 1

    def pick(self, scores: torch.Tensor) -> int:
        if self._settings.get("timestamps"):
            scores = self._order_timestamps(scores.clone())
        token = super().pick(scores)
        self.tokens.append(token)
        self._logprob += float(scores[token] - scores.logsumexp(0))
        self._vocabulary_size = len(scores)
        return token

    def is_unlikely(self, thresholds: Thresholds) -> bool:
        least = thresholds.logprob_threshold
        return least is not None and self._logprob < least * len(self.tokens)

    def is_repetitive(self, thresholds: Thresholds) -> bool:
        if thresholds.compression_ratio_threshold is None:
            return False
        width = math.ceil(self._vocabulary_size.bit_length() / 8)
        data = b"".join(token.to_bytes(width, "little") for token in self.tokens)
        return len(data) / len(zlib.compress(data)) > thresholds.compression_ratio_threshold

    def _order_timestamps(self, scores: torch.Tensor) -> torch.Tensor:
        """Allow only phrases that stand between two timestamps, which never go back."""
        first, tokens = self._settings["first_timestamp_id"], self.tokens
        scores[first - 1] = -math.inf  # That token asks for a text without timestamps.
        if not tokens:
            scores[:first] = -math.inf
            if (latest := self._settings["timestamps"]["latest_start"]) is not None:
                scores[first + latest + 1 :] = -math.inf
        elif tokens[-1] < first:  # A phrase goes on, or ends later than it started.
            scores[first : max(tokens) + 1] = -math.inf
        elif len(tokens) == 1 or tokens[-2] >= first:  # A phrase has started.
            scores[first:] = -math.inf
        else:  # A phrase has ended. Another starts, or the text ends.
            scores[: self._end] = scores[first : tokens[-1]] = -math.inf
        if scores[first:].logsumexp(0) > scores[:first].max():
            scores[:first] = -math.inf
        return scores


class Transcript:
    """Writes the tokens of one recording, window by window.

    In the prompt, None stands for the language. The first window with speech decides that for all.

    Attributes:
        phrases: What has been written so far, if the settings ask for timestamps.
        prompt: The tokens with which each window's text starts.
        times_words: The phrases are to have the times of their tokens.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        methods: Methods,
        decoder: Decoder,
        prompt: Sequence[int | None],
        thresholds: Thresholds,
        seed: Any = None,
        num_beams: Any = None,
        context: Sequence[int] = (),
    ) -> None:
        """`context` is a text that is given as if it came before the recording, after the token that says so."""
        self._settings, self._methods, self._decoder = settings, methods, decoder
        self.prompt, self._thresholds = prompt, thresholds
        self._seed = None if seed is None else read_count("seed", seed, least=0)
        self._ends = as_list(decoder.config.get("eos_token_id"))
        self._config, _ = choose_settings(decoder.config, {} if num_beams is None else {"num_beams": num_beams})
        self._has_beams = self._config.get("num_beams", 1) > 1
        needs_attempts = (thresholds.logprob_threshold, thresholds.compression_ratio_threshold) != (None, None)
        if self._has_beams and (needs_attempts or settings.get("timestamps")):
            raise LowerkitError(
                f"num_beams is {self._config['num_beams']}, and lowerkit has no beam search with return_timestamps, "
                "logprob_threshold or compression_ratio_threshold. Give num_beams=1"
            )
        self._position = 0
        self._written, self._context = list(context[1:]), list(context)
        self.phrases: list[Phrase] = []
        self.times_words = False

    def write(self, window: torch.Tensor) -> Iterator[int]:
        """Yield the tokens of the next window's text."""
        while len(window):
            count = yield from self._write_some(window)
            self._position += count
            window = window[count:]

    def write_briefly(self, window: torch.Tensor, max_new_tokens: int) -> tuple[list[int], list[int]]:
        """Return the prompt and the start of the first attempt, whatever the thresholds would say of it."""
        prompt = self._fill_prompt(encoded := self._encode(window))
        return prompt, list(self._decoder.generate(prompt, max_new_tokens, self._start_attempt(0), encoded))

    def _write_some(self, window: torch.Tensor) -> Generator[int, None, int]:
        """Yield the text of the samples, and return how many of them it covers. Only timestamps can leave some."""
        settings, thresholds, encoded = self._settings, self._thresholds, self._encode(window)
        may_skip = self._hears_no_speech(window, encoded)
        if may_skip and (thresholds.no_speech_threshold is None or thresholds.logprob_threshold is None):
            return len(window)
        prompt, limit = self._fill_prompt(encoded), settings.get("tokens_per_window") or self._decoder.capacity
        is_streamed = len(thresholds.temperature) == 1 and not may_skip and not settings.get("timestamps")
        for temperature in thresholds.temperature:
            attempt, written = self._start_attempt(temperature), []
            sampler = None if self._has_beams and not temperature else attempt
            stream = self._decoder.generate([*self._context, *prompt], limit, sampler, encoded, config=self._config)
            for token in stream:
                written.append(token)
                if is_streamed and self._is_text(token):
                    yield token
            if may_skip and attempt.is_unlikely(thresholds):
                return len(window)
            if not (attempt.is_unlikely(thresholds) or attempt.is_repetitive(thresholds)):
                break
        else:
            self._warn(window, "may be wrong: at no temperature that was given did it meet the thresholds")
        tokens, count = self._keep_whole_phrases(written, len(window))
        if not is_streamed:
            yield from filter(self._is_text, tokens)
        self.prompt = prompt
        if settings.get("timestamps"):
            times = (
                self._time_tokens([*self._context, *prompt], written, encoded, len(window)) if self.times_words else []
            )
            self.phrases += self._split_into_phrases(tokens, times)
        self._remember(tokens, temperature)
        if count == len(window) and stream.finish_reason not in ("end_token", "stop_string"):
            self._warn(
                window,
                f"was cut off after {len(written)} tokens, at the limit for a window, so its end may be missing. "
                "Give shorter clips. If it repeats itself, give compression_ratio_threshold and several temperatures",
            )
        return count

    def _encode(self, window: torch.Tensor) -> torch.Tensor:
        return self._methods["encoder"](self._methods["forward"](pad_window(window, self._settings)))

    def _start_attempt(self, temperature: float) -> Attempt:
        sampling = {name: value for name, value in self._decoder.config.items() if name in SAMPLING_SETTINGS}
        sampling |= {"temperature": temperature, "seed": self._seed}
        return Attempt(self._settings, min(self._ends, default=0), **sampling)

    def _is_text(self, token: int) -> bool:
        return token < self._settings["first_timestamp_id"]

    def _hears_no_speech(self, window: torch.Tensor, encoded: torch.Tensor) -> bool:
        token, threshold = self._settings.get("no_speech_id"), self._thresholds.no_speech_threshold
        if threshold is None and window.abs().max() <= SILENCE:
            threshold = NO_SPEECH_IN_SILENCE
        if token is None or threshold is None:
            return False
        logits = self._decoder.predict([*self._context, self._settings["prompt"][0]], encoded)
        return float(logits.softmax(0)[token]) > threshold

    def _fill_prompt(self, encoded: torch.Tensor) -> list[int]:
        return [self._detect_language(encoded) if token is None else token for token in self.prompt]

    def _detect_language(self, encoded: torch.Tensor) -> int:
        candidates = sorted(set(self._settings["languages"].values()))
        return candidates[int(self._decoder.predict(self._settings["prompt"][:1], encoded)[candidates].argmax())]

    def _keep_whole_phrases(self, tokens: list[int], length: int) -> tuple[list[int], int]:
        """Return the tokens up to a last phrase that no timestamp ends, and the number of samples before that."""
        tokens = [token for token in tokens if token not in self._ends]
        is_text = list(map(self._is_text, tokens))
        starts = [place for place in range(1, len(tokens)) if not is_text[place - 1] and not is_text[place]]
        if not self._settings.get("timestamps") or not starts or is_text[-2:] == [True, False]:
            return tokens, length
        steps = tokens[starts[-1] - 1] - self._settings["first_timestamp_id"]
        return tokens[: starts[-1]], min(steps * self._settings["timestamps"]["samples_per_step"], length)

    def _time_tokens(self, prompt: list[int], tokens: list[int], encoded: torch.Tensor, length: int) -> list[float]:
        """Return the second at which each token ends. The last is never read, and ends with the one before."""
        settings, steps = self._settings, [0]
        if len(tokens) > 1:
            scores = self._methods["alignment"](torch.tensor([[*prompt, *tokens[:-1]]]), encoded)[:, len(prompt) :]
            # A step is two frames of the features, of which the last may have only some samples.
            count = math.ceil(2 * length / settings["timestamps"]["samples_per_step"]) // 2
            steps = find_first_steps(scores, count, settings["median_filter_width"])
        return [self._find_seconds(step) for step in [*steps, steps[-1]]]

    def _find_seconds(self, step: int) -> float:
        offset = step * self._settings["timestamps"]["samples_per_step"]
        seconds: float = round((self._position + offset) / self._settings["sampling_rate"], 2)
        return seconds

    def _split_into_phrases(self, tokens: list[int], times: list[float]) -> Iterator[Phrase]:
        """A text with timestamps starts with one, so each phrase has a token before it."""
        start, first = 0.0, 0
        for place, token in enumerate(tokens):
            if not self._is_text(token):
                seconds = self._find_seconds(token - self._settings["first_timestamp_id"])
                if place > first:
                    yield Phrase(start, seconds, tokens[first:place], times[first - 1 : place])
                start, first = seconds, place + 1
        if first < len(tokens):
            yield Phrase(start, None, tokens[first:], times[first - 1 : len(tokens)])

    def _remember(self, tokens: list[int], temperature: float) -> None:
        """Keep the end of the text as the next window's context, if the checkpoint asks for that."""
        if (start := self._settings.get("previous_text_id")) is not None:
            self._written = [*self._written, *tokens][1 - self._decoder.capacity // 2 :]
            self._context = [start, *self._written] if temperature < _HOTTEST_CONTEXT else []

    def _warn(self, window: torch.Tensor, what: str) -> None:
        start, end = ((self._position + count) / self._settings["sampling_rate"] for count in (0, len(window)))
        warn_each_time(f"the transcript from {start:.1f} s to {end:.1f} s {what}")
