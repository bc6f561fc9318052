"""Decides on which inputs a method is calibrated, and on which a choice of precisions is validated."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, op_info
from lowerkit.protocols import QuantizationHints
from lowerkit.quantize.calibration.batches import Batch, Batches, find_positions
from lowerkit.quantize.calibration.store import read_calibration
from lowerkit.runtime.signature.signature import Signature
from lowerkit.settings import AUTO, BEST, INT4, Request
from lowerkit.wording import counted

# Validation is repeated for each choice of precisions, so it uses a sample of this number of batches.
_MOST_FOR_VALIDATION = 16
# GPTQ makes a pass for every few weights, so it uses a sample of this number of batches.
_MOST_FOR_ROUNDING = 128
# "auto" keeps one batch in this number out of calibration.
_ONE_HELD_OUT_IN = 4
# A method that writes its own data is calibrated on a number of tokens in this range.
_FEWEST_TOKENS, _MOST_TOKENS = 6144, 16_384
# GPTQ fits chance unless it has many rows for each input of a layer, so the widest layer gets this number of them.
_TOKENS_FOR_AN_INPUT = 12
# But the tokens times the weights, which the time follows, are at most this number.
_MOST_WORK = 6e12
# It is validated on this number of other tokens.
_TOKENS_TO_VALIDATE = 768


class Splits:
    """The inputs from which one method is quantized.

    Attributes:
        given: All of the user's own data.
        calibration: What channels and ranges are measured on. It may have no batch.
        for_rounding: What the weights are rounded with, which is a sample of that.
        warning: This tells the user if the method could not write its own data.
    """

    def __init__(
        self, method: MethodGraph, request: Request, hints: QuantizationHints, signature: Signature, example: Batch
    ) -> None:
        settings = request.quantize
        assert settings
        self._hints, self._signature = hints, signature
        self._positions = find_declared_input(signature, hints.positions, "positions")
        self.example = Batches.of([example], label="the example inputs")
        self.warning = ""
        source = () if request.calibration is None else read_calibration(request.calibration, signature)
        self.given = self.calibration = self._find_sequences(source)
        self._validation = replace(self.given.sample(_MOST_FOR_VALIDATION), label="the calibration data")
        if source and settings.mode == AUTO:
            self.calibration, self._validation = self._hold_some_out(self.given)
        self.for_rounding = self.calibration.sample(_MOST_FOR_ROUNDING)

        gains_from_data = settings.rounding == BEST and not settings.modes.isdisjoint({INT4, AUTO})
        if not source and (gains_from_data or settings.static_mode):
            try:
                self.calibration = self.for_rounding = self._write(_count_tokens_to_calibrate(method), seed=0)
            except LowerkitError as error:
                self.warning = (
                    f"{error}. So its weights were rounded to the nearest, which loses more. Give calibration=."
                )

    @property
    def validation(self) -> Batches:
        """What a choice of precisions is judged on. "auto" keeps it out of `calibration` if the data can be split."""
        return self._validation or self.written or self.example

    @property
    def one_batch(self) -> Batches:
        """One typical batch."""
        return (self.calibration or self.validation).sample(1)

    @cached_property
    def written(self) -> Batches:
        """Data that the method has written and was not calibrated on. Most methods write none."""
        with suppress(LowerkitError):  # The example then stands in for it, as the report says.
            return self._write(_TOKENS_TO_VALIDATE, seed=1)
        return Batches()

    def _hold_some_out(self, batches: Batches) -> tuple[Batches, Batches]:
        """Return the batches to calibrate on, and those to validate on."""
        if len(batches) == 1:
            [batch], [example] = batches, self.example
            if all(map(_are_equal, batch, example)):
                label = "the one batch of calibration data, with which nothing was calibrated"
                return Batches(), replace(batches, label=label)
            return batches, self.example
        held_out = batches.sample(min(max(len(batches) // _ONE_HELD_OUT_IN, 1), _MOST_FOR_VALIDATION))
        if others := batches.without(held_out):
            return others, replace(held_out, label=f"{held_out.count} held out from calibration")
        return batches, self._validation  # They are all one sequence.

    def _write(self, tokens: int, seed: int) -> Batches:
        write, signature = self._hints.write_calibration, self._signature
        calls = [signature.checked(call) for call in write(signature.takes, tokens, seed)] if write else []
        batches = self._find_sequences(calls)
        tokens = sum(call[0].shape[:2].numel() for call in calls)  # A call has ids, or else a row for each.
        amount = counted(tokens, "token") if self._hints.is_language_model else ""
        return replace(batches, label=f"{amount or batches.count} that the model wrote")

    def _find_sequences(self, source: Sequence[Batch]) -> Batches:
        declared = self._positions
        return Batches.of(source, find_positions(source, self._signature) if declared is None else declared)


def _count_tokens_to_calibrate(method: MethodGraph) -> int:
    products = (op for op in method.ops() if op.target in op_info.PRODUCTS_WITH_WEIGHTS)
    weights = [(ir.constant_data(one.node), one.channel_dim) for one in map(op_info.weight_of, products) if one]
    widest = max((data.shape[1 - channel_dim] for data, channel_dim in weights), default=0)
    affordable = _MOST_WORK / max(sum(data.numel() for data, _ in weights), 1)
    return max(int(min(_TOKENS_FOR_AN_INPUT * widest, affordable, _MOST_TOKENS)), _FEWEST_TOKENS)


def find_declared_input(signature: Signature, name: str | None, hint: str) -> int | None:
    """Return the place of the flat input that one of the `QuantizationHints` names, if it names one."""
    names = [slot.name for slot in signature.inputs]
    if name is not None and name not in names:
        raise LowerkitError(f"QuantizationHints has {hint}={name!r}, but the method's inputs are {', '.join(names)}")
    return None if name is None else names.index(name)


def _are_equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else bool(a == b)
