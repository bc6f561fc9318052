"""Decides on which inputs a method is calibrated, and on which it is judged."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.quantize.batches import Batches
from lowerkit.scripted import LanguageModel
from lowerkit.settings import AUTO, BEST, INT4, INT8, Request
from lowerkit.signature.signature import Signature
from lowerkit.wording import counted

# Judging is repeated for each choice of layers, so it uses only this many batches.
_MOST_JUDGED = 16
# "auto" keeps one batch in so many out of calibration.
_ONE_HELD_OUT_IN = 4
# A language model writes so many tokens to be calibrated on, and so many to be judged on.
_TOKENS_TO_CALIBRATE, _TOKENS_TO_JUDGE = 6144, 768


@dataclass(frozen=True)
class Sample:
    """Some batches of flat inputs."""

    batches: Sequence[Sequence[Any]]
    # The report calls them this.
    description: str


class Data:
    """The inputs from which one method is quantized.

    Attributes:
        calibration: What the method is calibrated on. It may have no batch.
        given: The user's own data.
        warning: This tells the user if a language model could not write its text.
    """

    def __init__(self, request: Request, signature: Signature, example: Sequence[Any]) -> None:
        settings = request.quantize
        assert settings
        self._model, self._signature, self._example = request.model, signature, list(example)
        self._is_auto, self._judged = settings.mode == AUTO, Sample([], "")
        self.warning = ""
        self.given = Batches(request.calibration, signature)
        kept = self.given.kept
        if kept and self._is_auto:
            kept, self._judged = self._hold_some_out(kept)
        elif kept:
            self._judged = Sample(kept[:_MOST_JUDGED], "the calibration data")
        self.calibration = Sample(kept, f"{_count_batches(kept)} of calibration data")

        gains_from_data = settings.rounding == BEST and not settings.modes.isdisjoint({INT4, AUTO})
        if not self.given.kept and (gains_from_data or INT8 in settings.modes):
            try:
                self.calibration = self._write_text(_TOKENS_TO_CALIBRATE, seed=0)
            except LowerkitError as error:
                self.warning = (
                    f"{error}. So its weights were rounded to the nearest, which loses more. Give calibration=."
                )
        self._own_text: Sample | None = None

    @property
    def judged(self) -> Sample:
        """What a choice of layers is judged on. For "auto", none of it is in `calibration`."""
        if self._judged.batches:
            return self._judged
        return self.own_text if self.own_text.batches else Sample([self._example], "the example inputs")

    @property
    def first_batch(self) -> Sequence[Sequence[Any]]:
        """A list of one typical batch."""
        return self.calibration.batches[:1] or self.judged.batches[:1]

    @property
    def own_text(self) -> Sample:
        """Text that a language model was not calibrated on. Any other model has none."""
        if self._own_text is None:
            self._own_text = Sample([], "")
            with suppress(LowerkitError):  # The example is then judged, as the report says.
                self._own_text = self._write_text(_TOKENS_TO_JUDGE, seed=1)
        return self._own_text

    def read_all_calibration(self) -> Iterable[Sequence[Any]]:
        """Return `calibration`, and after it the user's batches that were too many to keep. It is good for one pass."""
        rest = () if self._is_auto else self.given.read_the_rest()  # Each mode that "auto" tries gets the same data.
        return itertools.chain(self.calibration.batches, rest)

    def _hold_some_out(self, batches: list[list[Any]]) -> tuple[list[list[Any]], Sample]:
        """Return the batches to calibrate on, and those to judge on."""
        if len(batches) == 1:
            if all(map(_are_equal, batches[0], self._example)):
                return [], Sample(batches, "the one batch of calibration data, with which nothing was calibrated")
            return batches, Sample([self._example], "the example inputs")
        count = min(max(len(batches) // _ONE_HELD_OUT_IN, 1), _MOST_JUDGED)
        # Data often comes sorted, so the batches are spread out. But with state they must stay in their order.
        step = 1 if self._signature.stateful else len(batches) // count
        held_out = sorted(len(batches) - 1 - step * number for number in range(count))
        description = f"{_count_batches(held_out)} held out from calibration"
        others = [batch for place, batch in enumerate(batches) if place not in held_out]
        return others, Sample([batches[place] for place in held_out], description)

    def _write_text(self, tokens: int, seed: int) -> Sample:
        if not isinstance(self._model, LanguageModel):
            return Sample([], "")
        calls = [self._signature.checked(call) for call in self._model.write_text(self._signature.takes, tokens, seed)]
        return Sample(calls, f"{counted(sum(call[0].numel() for call in calls), 'token')} that the model wrote")


def _count_batches(batches: Sequence[Any]) -> str:
    return "1 batch" if len(batches) == 1 else f"{len(batches)} batches"


def _are_equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else bool(a == b)
