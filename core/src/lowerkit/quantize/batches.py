"""Reads the user's calibration data, once, and checks each batch."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.settings import as_call
from lowerkit.signature.signature import Signature
from lowerkit.user_code import read_items

# So many batches are kept in memory. There are fewer if they are large, but never fewer than the least.
_MOST_KEPT, _LEAST_KEPT = 128, 16
_MOST_BYTES_KEPT = 256 << 20


class Batches:
    """The calibration data of one method.

    Attributes:
        kept: The flat inputs of the first batches, which can be run as often as need be.
    """

    def __init__(self, calibration: Any, signature: Signature) -> None:
        """Read the batches to keep. `calibration` is None if there are none."""
        self._signature = signature
        self.kept: list[list[Any]] = []
        # By their places, these are the inputs that have held different values.
        self._varied: set[int] = set()
        self._unread: Iterator[list[Any]] = iter(())
        if calibration is None:
            return
        if isinstance(calibration, torch.Tensor | Mapping | str | bytes) or not isinstance(calibration, Iterable):
            raise LowerkitError(
                f"calibration must be an iterable of batches, each like `inputs`, not {type(calibration).__name__}"
            )
        self._unread = itertools.starmap(self._flatten, enumerate(read_items(calibration, "the calibration data")))
        self._keep_first_batches()

    def read_the_rest(self) -> Iterator[list[Any]]:
        """Yield the flat inputs of each batch after those that are kept. This can be done only once."""
        for inputs in self._unread:
            self._note_variety(inputs)
            yield inputs

    def _keep_first_batches(self) -> None:
        size = 0
        for inputs in self._unread:
            # These are copies, since a loader may fill one buffer again and again.
            self.kept.append([x.clone() if isinstance(x, torch.Tensor) else x for x in inputs])
            self._note_variety(inputs)
            size += sum(x.nbytes for x in ir.tensors(inputs))
            if len(self.kept) >= (_MOST_KEPT if size < _MOST_BYTES_KEPT else _LEAST_KEPT):
                break
        if not self.kept:
            raise LowerkitError("calibration is empty: give at least one batch, or a generator that has not been read")

    def find_constant_inputs(self) -> list[int]:
        """Return the places of the float inputs that have held nothing but one value in each batch that was read."""
        if not self.kept:
            return []
        constant = []
        for place, (slot, x) in enumerate(zip(self._signature.inputs, self.kept[0], strict=True)):
            could_vary = _has_floats(x) and (x.numel() > 1 or len(self.kept) > 1)
            if could_vary and place not in self._varied:
                # A mask that hides nothing is typical, and the model takes ones or zeros for that.
                is_open_mask = "mask" in slot.name.lower() and float(x.flatten()[0]) in (0, 1)
                if not is_open_mask:
                    constant.append(place)
        return constant

    def _note_variety(self, inputs: Sequence[Any]) -> None:
        for place, (x, first) in enumerate(zip(inputs, self.kept[0], strict=True)):
            if place in self._varied or not _has_floats(x):
                continue
            # A single number can vary only from batch to batch.
            has_varied = x.min() != x.max() if x.numel() > 1 else not torch.equal(x, first)
            if has_varied:
                self._varied.add(place)

    def _flatten(self, index: int, batch: Any) -> list[Any]:
        try:
            inputs = self._signature.checked(self._signature.flatten(*as_call(batch)))
        except LowerkitError as error:
            raise LowerkitError(f"calibration batch {index} does not fit the example inputs: {error}") from error
        for slot, x in zip(self._signature.inputs, inputs, strict=True):
            # Only -inf has a use in an input, as a mask.
            if _has_floats(x) and not (x < torch.inf).all():
                raise LowerkitError(f"calibration batch {index} is not finite: {slot.name!r} holds NaN or infinity")
        return inputs


def _has_floats(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 0
