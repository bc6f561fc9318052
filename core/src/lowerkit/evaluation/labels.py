"""Finds the program's class that a data set means by a name or a number."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError

# A name of this form says nothing about its class but a number.
_NUMBERED = re.compile(r"(?:label|class|item)?\d+")
# ImageNet's folders have these names, and its classes are in their order.
_WORDNET_ID = re.compile(r"n\d{8}")
_NAMES_SHOWN = 6


class Classes:
    """The labels of a program, in the order of its scores."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        # A name is looked up as it is, then in any letter case, and then as one of the synonyms that commas part.
        self._exact: dict[str, set[int]] = defaultdict(set)
        self._normalized: dict[str, set[int]] = defaultdict(set)
        self._synonyms: dict[str, set[int]] = defaultdict(set)
        for number, name in enumerate(names):
            self._exact[name].add(number)
            self._normalized[_normalize(name)].add(number)
            for synonym in name.split(","):
                self._synonyms[_normalize(synonym)].add(number)

    def __len__(self) -> int:
        return len(self.names)

    def knows(self, name: str) -> bool:
        return bool(self._look_up(name))

    def find(self, label: Any) -> int:
        """Return the number of the class that has this name, or else this number."""
        if isinstance(label, torch.Tensor | np.ndarray | np.generic) and np.prod(label.shape) == 1:
            label = label.item()
        if isinstance(label, str):
            if len(found := self._look_up(label)) > 1:
                raise LowerkitError(
                    f"the label {label!r} fits several of the program's classes: {', '.join(map(str, sorted(found)))}. "
                    "Give the number of the one that is meant"
                )
            if found:
                return min(found)
            if not label.strip().isdecimal():
                raise LowerkitError(f"the program has no class {label!r}. {self._describe()}")
            label = int(label)
        if not (isinstance(label, Real) and float(label).is_integer()):
            raise LowerkitError(f"a label must be the name or the number of one class, not {reprlib.repr(label)}")
        if not 0 <= (number := int(float(label))) < len(self):
            raise LowerkitError(f"the program has no class {number}: its classes count from 0 to {len(self) - 1}")
        return number

    def match(self, declared: Mapping[int, str], notes: list[str], *, trusts_numbers: bool = False) -> dict[int, Any]:
        """Return what to `find` for each class that a data set declares, by the data set's own number for it.

        Names count wherever they can, since two libraries seldom number the same classes alike. Otherwise the order
        counts if both sides have as many classes, which closes the gaps in COCO's ids. `notes` is told of that.

        Args:
            trusts_numbers: The user's labels are these numbers, so they count unless a name contradicts them.
        """
        found = {number: self._look_up(name) for number, name in declared.items()}
        if all(len(classes) == 1 for classes in found.values()):
            return dict(declared)
        have_names = _has_names(self.names) and _has_names(declared.values())
        in_order = {number: place for place, number in enumerate(sorted(declared))}
        known = [number for number in declared if found[number]] if have_names else []
        is_order_likely = trusts_numbers or not have_names or 2 * len(known) > len(declared)
        if len(declared) == len(self) and is_order_likely and all(in_order[one] in found[one] for one in known):
            notes.append("The data's classes were matched with the program's by their order, and not by their names.")
            return dict(in_order)
        if have_names or any(map(_WORDNET_ID.fullmatch, declared.values())):
            return dict(declared)
        notes.append("The data's classes were matched with the program's by their numbers, and not by their names.")
        return {number: number for number in declared}

    def match_names(self, names: Sequence[str], notes: list[str]) -> dict[str, Any]:
        """Do the same for classes that have only names, as folders do. Their order is that of torchvision."""
        if all(name.isdecimal() for name in names) and len(set(map(int, names))) == len(names):
            declared = {int(name): name for name in names}
        elif len(names) == len(self):
            declared = dict(enumerate(sorted(names)))
        else:  # Some are missing, so their places say nothing.
            return {name: name for name in names}
        return {declared[number]: label for number, label in self.match(declared, notes).items()}

    def _look_up(self, name: str) -> set[int]:
        key = _normalize(name)
        return self._exact.get(name) or self._normalized.get(key) or self._synonyms.get(key) or set()

    def _describe(self) -> str:
        shown = ", ".join(map(repr, self.names[:_NAMES_SHOWN]))
        more = f" and {len(self) - _NAMES_SHOWN} more" if len(self) > _NAMES_SHOWN else ""
        return f"Name each class in the data by one of its labels, or by its number from 0. It has {shown}{more}"


def _normalize(name: str) -> str:
    """Only what parts words is dropped, since "C" is not "C++". A name keeps a minus sign that starts or ends it."""
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", name).casefold()


def _has_names(names: Iterable[str]) -> bool:
    return not all(_NUMBERED.fullmatch(_normalize(name)) or _WORDNET_ID.fullmatch(name) for name in names)
