"""The pipeline of a voice, which speaks a text of any length."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.handler import Handler, Methods
from lowerkit.tasks.media.options import read_amount, read_count
from lowerkit.tasks.media.text import read_text
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_to_speech.spelling import NOT_ROMANIZED, NOTHING_TO_SAY, Spelling

SLOWEST, FASTEST, MOST_NOISE = 0.1, 10.0, 10.0
# One token lasts at most this number of frames, which is minutes. Only a model that has gone wrong comes near it.
MOST_FRAMES = 2**14
# Each part of a text has this number of places in the noise: first those of its durations, and then of its frames.
PLACES_PER_PART = 2**24 + 1
SEEDS = 2**31 - 1


@dataclass(frozen=True)
class Manner:
    """The options of a call."""

    speaker_id: int
    speaking_rate: float
    noise_scale: float
    noise_scale_duration: float
    seed: int


class Speaker(Handler):
    tensor_name = "audio"

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._spelling = Spelling.read(stored.settings)

    def run(
        self,
        given: Any,
        /,
        *,
        speaker_id: Any = None,
        speaking_rate: Any = None,
        noise_scale: Any = None,
        noise_scale_duration: Any = None,
        seed: Any = None,
    ) -> dict[str, Any]:
        scales = {"noise_scale": noise_scale, "noise_scale_duration": noise_scale_duration}
        manner = self.read_manner(speaker_id=speaker_id, speaking_rate=speaking_rate, seed=seed, **scales)
        pieces = [
            piece
            for number, ids in enumerate(self.read_parts(given))
            for piece in self.speak(*self.encode(ids, manner, number), manner, number)
        ]
        return {"audio": torch.cat(pieces).numpy(), "sampling_rate": self.stored.settings["sampling_rate"]}

    def make_tensor(self, result: Any, /) -> Tensor:
        return torch.from_numpy(result["audio"])

    def format_result(self, result: Any, /) -> str:
        rate = result["sampling_rate"]
        return f"{len(result['audio']) / rate:.1f} seconds of speech at {rate} Hz, which -o can save as a .wav"

    def read_manner(self, **given: Any) -> Manner:
        settings = self.stored.settings
        options = {"speaker_id": 0, "seed": secrets.randbelow(SEEDS), **settings["manner"]}
        options |= {name: value for name, value in given.items() if value is not None}
        if (speaker := read_count("speaker_id", options["speaker_id"], least=0)) >= settings["speakers"]:
            raise LowerkitError(f"speaker_id must be from 0 to {settings['speakers'] - 1}, not {speaker}")
        if not SLOWEST <= (rate := read_amount("speaking_rate", options["speaking_rate"])) <= FASTEST:
            raise LowerkitError(f"speaking_rate must be from {SLOWEST:g} to {FASTEST:g}, not {rate:g}")
        frames, durations = (
            read_amount(one, options[one], MOST_NOISE) for one in ("noise_scale", "noise_scale_duration")
        )
        return Manner(speaker, rate, frames, durations, read_count("seed", options["seed"], least=0) % SEEDS)

    def read_parts(self, given: Any) -> list[list[int]]:
        """Return the tokens of each part that has something to speak."""
        text, spelling = read_text(given), self._spelling
        if any(map(spelling.refuses, text)):
            raise LowerkitError(NOT_ROMANIZED)
        if not (parts := list(filter(None, map(spelling.encode, spelling.split(text))))):
            raise LowerkitError(NOTHING_TO_SAY)
        if lacking := sorted({one for one in text if one.isalnum()} - spelling.tokens.keys()):
            warn_each_time(f"this voice cannot speak {''.join(lacking[:20])!r}, so those are left out. Spell them out")
        return parts

    def draw_noise(self, manner: Manner, part: int, start: int, stop: int) -> Tensor:
        noise: Tensor = self.methods["noise"](
            torch.tensor([manner.seed]), torch.arange(start, stop) + part * PLACES_PER_PART
        )
        return noise

    def encode(self, ids: list[int], manner: Manner, part: int) -> tuple[Tensor, Tensor]:
        """Return the whole number of frames that each token lasts, and their distributions."""
        noise = self.draw_noise(manner, part, 0, 2 * len(ids)).view(2, -1) * manner.noise_scale_duration
        durations, priors = self.methods["encoder"](torch.tensor([ids]), noise, torch.tensor([manner.speaker_id]))
        return (durations / manner.speaking_rate).ceil().clamp(1, MOST_FRAMES).long(), priors

    def speak(self, durations: Tensor, priors: Tensor, manner: Manner, part: int) -> Iterator[Tensor]:
        """Yield the samples in pieces. The frames around a piece are made with it, so no seam can be heard."""
        settings: Mapping[str, Any] = self.stored.settings
        owners, context = torch.repeat_interleave(durations), settings["context_frames"]
        for start in range(0, len(owners), settings["piece_frames"]):
            stop = min(start + settings["piece_frames"], len(owners))
            first, last = max(start - context, 0), min(stop + context, len(owners))
            noise = self.draw_frames_noise(manner, part, first, last) * manner.noise_scale
            samples = self.methods["decoder"](priors[owners[first:last]], noise, torch.tensor([manner.speaker_id]))
            yield samples.view(last - first, -1)[start - first : stop - first].flatten()

    def draw_frames_noise(self, manner: Manner, part: int, first: int, last: int) -> Tensor:
        width, offset = self.stored.settings["width"], 2 * self.stored.settings["max_length"]
        return self.draw_noise(manner, part, offset + first * width, offset + last * width).view(-1, width)
