"""Reads a DataLoader, a Dataset or any other iterable, whose items may have labels and any batch size.

Calibration and evaluation both take their data through here.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lowerkit.errors import LowerkitError, read_items
from lowerkit.runtime.signature import formulas
from lowerkit.runtime.signature.signature import Signature, as_tensor
from lowerkit.settings import as_call

# An item that is a mapping has its label under one of these keys.
LABEL_KEYS = ("label", "labels", "target", "targets")


def is_data(given: Any) -> bool:
    """Return whether this is a collection of items, and not one input that can be iterated over."""
    if isinstance(given, torch.Tensor | Mapping | str | bytes):
        return False
    return isinstance(given, Iterable) or (hasattr(given, "__getitem__") and hasattr(given, "__len__"))


def iterate(data: Any, what: str) -> Iterator[Any]:
    """Yield the items. A Dataset is read up to its length, since not every one raises IndexError there."""

    def read_by_index() -> Iterator[Any]:
        for index in range(len(data)):
            yield data[index]

    return read_items(data if isinstance(data, Iterable) else read_by_index(), what)


def makes_batches(data: Any) -> bool:
    return isinstance(data, DataLoader) and data.batch_sampler is not None


def count_rows(column: Any) -> int | None:
    """Return the number of samples in the inputs or the labels of a batch, or None for a single value."""
    if isinstance(column, torch.Tensor | np.ndarray):
        return len(column) if column.ndim else None
    return len(column) if isinstance(column, list | tuple) else None


@dataclass(frozen=True)
class FittedCall:
    """The flat inputs of a call that a method takes.

    Attributes:
        labels: The label of each sample, if the data has labels.
        count: If the call was put together from samples, their number. Any further rows only fill up the batch.
    """

    inputs: Sequence[Any]
    labels: Sequence[Any] | None = None
    count: int | None = None


@dataclass(frozen=True)
class _Row:
    """One sample, whose tensors have no dim for the batch."""

    leaves: Sequence[Any]
    label: Any

    @property
    def shapes(self) -> list[torch.Size]:
        return [leaf.shape for leaf in self.leaves if isinstance(leaf, torch.Tensor)]


def fit_calls(data: Any, signature: Signature, what: str) -> Iterator[FittedCall]:
    """Yield calls that the method takes, in the data's order. `what` names the data in a message, as "calibration".

    An item that fits is one call. The samples of any other are regrouped to the example's batch size. A tensor does not
    show that its first dim is a batch, so that is done only for data that has labels, or is a DataLoader or a Dataset.
    """
    regrouper = _Regrouper(signature)
    for index, item in enumerate(iterate(data, f"the {what} data")):
        try:
            yield from regrouper.take(item, is_batch=makes_batches(data), is_sample=isinstance(data, Dataset))
        except LowerkitError as error:
            raise LowerkitError(f"{what} batch {index} does not fit the example inputs: {error}") from error
    yield from regrouper.flush()


class _Regrouper:
    """Holds samples until there are enough for a call."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._waiting: list[_Row] = []
        trees = list(signature.arguments.values())
        # torchvision's detectors take their batch as one list, with a tensor for each image.
        self._takes_list = len(trees) == 1 and trees[0] is not None and _is_plain_list(trees[0])
        self._size = self._find_batch_size()

    def take(self, item: Any, *, is_batch: bool, is_sample: bool) -> list[FittedCall]:
        """Return the calls that this item completes. The last reading of it that was tried says why it does not fit."""
        failures = []
        for inputs, label in self._list_readings(item):
            try:
                return self._take_inputs(inputs, label, is_batch=is_batch, is_sample=is_sample)
            except LowerkitError as error:
                failures.append(error)
        raise failures[-1]

    def flush(self) -> list[FittedCall]:
        rows, self._waiting = self._waiting, []
        return [self._join(rows)] if rows else []

    def _list_readings(self, item: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the ways in which an item may hold the inputs and a label."""
        yield item, None
        names = list(self._signature.arguments)
        if isinstance(item, Mapping):
            if keys := [key for key in LABEL_KEYS if key in item and key not in names]:
                others = [value for key, value in item.items() if key not in keys]
                is_named = len(others) != 1 or all(name in item for name in names)
                yield {name: item[name] for name in names if name in item} if is_named else others, item[keys[0]]
        elif isinstance(item, list | tuple):
            if len(item) > len(names):
                yield item[: len(names)], item[len(names)]
            takes_tensors = not any(self._signature.arguments.values())
            if len(item) == 2 and takes_tensors and isinstance(item[0], Mapping | list | tuple):
                yield item[0], item[1]

    def _take_inputs(self, inputs: Any, label: Any, *, is_batch: bool, is_sample: bool) -> list[FittedCall]:
        args, kwargs = as_call(inputs)
        try:
            ready = self._signature.checked(self._signature.flatten(args, kwargs))
        except LowerkitError:
            is_sample = is_sample or label is not None
            if self._signature.stateful or not (is_batch or is_sample) or not (samples := self._split(args, kwargs)):
                raise
            if len(samples) > 1 and not is_batch and count_rows(label) != len(samples):
                raise
            return self._add(samples, label)
        labels = None if label is None else [label] if count_rows(label) is None else list(label)
        return [*self.flush(), FittedCall(ready, labels)]

    def _split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Sequence[Any]]:
        """Return the leaves of each sample, or nothing if the inputs are neither a batch nor a sample."""
        slots = self._signature.inputs
        if self._takes_list:
            if len(args) != 1 or count_rows(args[0]) is None:
                return []
            is_one = getattr(args[0], "ndim", None) == len(slots[0].shape)
            return [[as_tensor(leaf, "a sample")] for leaf in (args if is_one else args[0])]
        leaves = self._signature.flatten(args, kwargs)
        tensors = {
            place: as_tensor(leaf, f"argument {slot.name!r}")
            for place, (slot, leaf) in enumerate(zip(slots, leaves, strict=True))
            if slot.dtype and not slot.number
        }
        extra_dims = {x.ndim - len(slots[place].shape) for place, x in tensors.items()}
        if self._size and extra_dims == {-1}:
            return [[tensors.get(place, leaf) for place, leaf in enumerate(leaves)]]
        if extra_dims not in ([{0}, {1}] if self._size else [{1}]) or len(set(map(len, tensors.values()))) != 1:
            return []
        return [
            [tensors[place][row] if place in tensors else leaf for place, leaf in enumerate(leaves)]
            for row in range(len(next(iter(tensors.values()))))
        ]

    def _add(self, samples: Sequence[Sequence[Any]], label: Any) -> list[FittedCall]:
        if count_rows(label) == len(samples):
            labels = list(label)
        else:
            labels = [label if len(samples) == 1 else None] * len(samples)
        # These are copies, since a loader may fill one buffer again while they wait.
        rows = [_Row(list(map(_copy, leaves)), _copy(one)) for leaves, one in zip(samples, labels, strict=True)]
        if not self._takes_list and (not self._size or self._signature.takes(samples[0])):  # Each sample is a call.
            calls = [FittedCall(self._signature.checked(row.leaves), _list_labels([row])) for row in rows]
            return [*self.flush(), *calls]
        self._join(rows[:1])  # If they do not fit, it is this item that is named.
        calls = []
        for row in rows:
            if self._waiting and not self._takes_list and row.shapes != self._waiting[0].shapes:
                calls += self.flush()
            self._waiting.append(row)
            if len(self._waiting) == self._size:
                calls += self.flush()
        return calls

    def _join(self, rows: Sequence[_Row]) -> FittedCall:
        """Return a call with these samples. If the method takes no batch that small, they are repeated."""
        if len(rows) < self._size and not self._takes_list:
            with suppress(LowerkitError):
                return FittedCall(self._stack(rows), _list_labels(rows), len(rows))
        filled = list(itertools.islice(itertools.cycle(rows), self._size))
        return FittedCall(self._stack(filled), _list_labels(rows), len(rows))

    def _stack(self, rows: Sequence[_Row]) -> list[Any]:
        if self._takes_list:
            return self._signature.checked([row.leaves[0] for row in rows])
        columns = zip(*(row.leaves for row in rows), strict=True)
        return self._signature.checked([torch.stack(one) if torch.is_tensor(one[0]) else one[0] for one in columns])

    def _find_batch_size(self) -> int:
        """Return the example's batch size, or 0 if its tensors do not share a first dim."""
        signature = self._signature
        if self._takes_list:
            return len(signature.inputs)
        firsts = {slot.shape[0] if slot.shape else 0 for slot in signature.inputs if slot.dtype and not slot.number}
        sizes = {name: max(low, 1) for name, (low, _) in signature.bounds.items()} | dict(signature.example)
        return int(formulas.evaluate(firsts.pop(), sizes)) if len(firsts) == 1 else 0


def _is_plain_list(tree: Mapping[str, Any]) -> bool:
    return tree["kind"] in ("list", "tuple") and not any(tree["children"])


def _list_labels(rows: Sequence[_Row]) -> list[Any] | None:
    return None if all(row.label is None for row in rows) else [row.label for row in rows]


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
