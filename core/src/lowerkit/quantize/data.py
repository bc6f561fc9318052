"""Decides on which inputs a method is calibrated, and on which it is judged."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.protocols import LanguageModel
from lowerkit.quantize.batches import Batches
from lowerkit.quantize.store import read_calibration
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import AUTO, BEST, INT4, INT8, Request
from lowerkit.wording import counted

# Judging is repeated for each choice of layers, and rounding for each few weights, so they use samples of these sizes.
_MOST_JUDGED, _MOST_FOR_ROUNDING = 16, 128
# "auto" keeps one batch in so many out of calibration.
_ONE_HELD_OUT_IN = 4
# A language model writes so many tokens to be calibrated on, and so many to be judged on.
_TOKENS_TO_CALIBRATE, _TOKENS_TO_JUDGE = 6144, 768


@dataclass(frozen=True)
class Sample:
    """Some batches of flat inputs."""

    batches: Batches = field(default_factory=Batches)
    # The report calls them this.
    description: str = ""


class Data:
    """The inputs from which one method is quantized.

    Attributes:
        given: All of the user's own data.
        calibration: What channels and ranges are measured on. It may have no batch.
        for_rounding: What the weights are rounded with, which is a sample of that.
        warning: This tells the user if a language model could not write its text.
    """

    def __init__(self, request: Request, signature: Signature, example: Sequence[Any]) -> None:
        settings = request.quantize
        assert settings
        self._model, self._signature = request.model, signature
        self._example = Sample(Batches.of([example], signature), "the example inputs")
        self._own_text: Sample | None = None
        self.warning = ""
        source = () if request.calibration is None else read_calibration(request.calibration, signature)
        batches = Batches.of(source, signature)
        self.given = _describe_calibration(batches)
        self._judged = Sample(batches.sample(_MOST_JUDGED), "the calibration data")
        if batches and settings.mode == AUTO:
            batches, self._judged = self._hold_some_out(batches)
        self.calibration = _describe_calibration(batches)
        self.for_rounding = _describe_calibration(batches.sample(_MOST_FOR_ROUNDING))

        gains_from_data = settings.rounding == BEST and not settings.modes.isdisjoint({INT4, AUTO})
        if not source and (gains_from_data or INT8 in settings.modes):
            try:
                self.calibration = self.for_rounding = self._write_text(_TOKENS_TO_CALIBRATE, seed=0)
            except LowerkitError as error:
                self.warning = (
                    f"{error}. So its weights were rounded to the nearest, which loses more. Give calibration=."
                )

    @property
    def judged(self) -> Sample:
        """What a choice of layers is judged on. For "auto", none of it is in `calibration` if the data can be split."""
        if self._judged.batches:
            return self._judged
        return self.own_text if self.own_text.batches else self._example

    @property
    def one_batch(self) -> Batches:
        """One typical batch."""
        return (self.calibration.batches or self.judged.batches).sample(1)

    @property
    def own_text(self) -> Sample:
        """Text that a language model was not calibrated on. Any other model has none."""
        if self._own_text is None:
            self._own_text = Sample()
            with suppress(LowerkitError):  # The example is then judged, as the report says.
                self._own_text = self._write_text(_TOKENS_TO_JUDGE, seed=1)
        return self._own_text

    def _hold_some_out(self, batches: Batches) -> tuple[Batches, Sample]:
        """Return the batches to calibrate on, and those to judge on."""
        if len(batches) == 1:
            [batch], [example] = batches, self._example.batches
            if all(map(_are_equal, batch, example)):
                description = "the one batch of calibration data, with which nothing was calibrated"
                return Batches(), Sample(batches, description)
            return batches, self._example
        held_out = batches.sample(min(max(len(batches) // _ONE_HELD_OUT_IN, 1), _MOST_JUDGED))
        if others := batches.without(held_out):
            return others, Sample(held_out, f"{_count_batches(held_out)} held out from calibration")
        return batches, self._judged  # They are all one sequence.

    def _write_text(self, tokens: int, seed: int) -> Sample:
        if not isinstance(self._model, LanguageModel):
            return Sample()
        calls = [self._signature.checked(call) for call in self._model.write_text(self._signature.takes, tokens, seed)]
        count = counted(sum(call[0].numel() for call in calls), "token")
        return Sample(Batches.of(calls, self._signature), f"{count} that the model wrote")


def _describe_calibration(batches: Batches) -> Sample:
    return Sample(batches, f"{_count_batches(batches)} of calibration data")


def _count_batches(batches: Batches) -> str:
    return "1 batch" if len(batches) == 1 else f"{len(batches)} batches"


def _are_equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else bool(a == b)
