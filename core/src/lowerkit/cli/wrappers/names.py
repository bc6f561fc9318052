"""Turns the names in a file into identifiers."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count

_WORD = re.compile(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z0-9]+")
# A name is cut to this many characters, since a class's name is also a file's.
_LONGEST = 80

Style = Callable[[Sequence[str]], str]


def snake_case(words: Sequence[str]) -> str:
    return "_".join(words)


def pascal_case(words: Sequence[str]) -> str:
    return "".join(word.capitalize() for word in words)


def camel_case(words: Sequence[str]) -> str:
    return words[0] + pascal_case(words[1:])


class Scope:
    """Gives out identifiers that differ from each other, and from those that were taken at the start."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def add(self, name: str, style: Style, noun: str) -> str:
        """Return an identifier of ASCII letters and digits. The noun leads it if no letter would."""
        decomposed = unicodedata.normalize("NFKD", name[:_LONGEST])
        unaccented = "".join(one for one in decomposed if not unicodedata.combining(one))
        words = [word.lower() for word in _WORD.findall(unaccented)]
        wanted = style(words if words and words[0][0].isalpha() else [noun, *words])
        choices = chain([wanted, f"{wanted}_"], (f"{wanted}_{number}" for number in count(2)))
        identifier = next(choice for choice in choices if choice not in self._taken)
        self._taken.add(identifier)
        return identifier
