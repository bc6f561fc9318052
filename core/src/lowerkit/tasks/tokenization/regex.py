"""Reads a tokenizer's regular expression, which is in Oniguruma's syntax, and makes a finite automaton of it.

The automaton finds the match that a backtracking engine finds. Each state is the list of what may still follow, in the
order in which such an engine would try it, and a way that reaches the pattern's end cuts off those after it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from lowerkit.tasks.tokenization import probing
from lowerkit.tasks.tokenization.tables import CODE_POINTS
from lowerkit.tasks.tokenization.text import NotCompilable

_MOST_STATES, _MOST_ATOMS, _MOST_REPEATS = 1000, 62, 100
_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[sSdDwWhHrntfvae]|[^0-9A-Za-z])"
_CHARACTER = re.compile(rf"{_ESCAPE}|[^\\\[()|?*+^$]")
_GROUP = re.compile(r"\((\?[:=!]|\?i:|(?!\?))")
_QUANTIFIER = re.compile(r"([?*+])([?+]?)|\{(\d+)\}|\{(\d*),(\d*)\}(\??)")
# Without regard to case, these also match one character, such as "ß", which no class of single characters can express.
_LIGATURE = re.compile("ss|f[fil]|st|[^\0-\x7f]", re.IGNORECASE)


@dataclass(frozen=True)
class _Atom:
    """Matches one character. It is a regular expression, unless it is that character itself."""

    pattern: str
    is_literal: bool = False


@dataclass(frozen=True)
class _Lookahead:
    atom: _Atom
    is_wanted: bool


@dataclass(frozen=True)
class _Choice:
    options: tuple["_Sequence", ...]


@dataclass(frozen=True)
class _Star:
    body: "_Sequence"
    is_greedy: bool


_Sequence: TypeAlias = tuple[_Atom | _Lookahead | _Choice | _Star, ...]


@dataclass(frozen=True)
class Automaton:
    """State 0 is the dead end, and a match starts in state 1. Class 0 is the end of the text, which nothing matches.

    Attributes:
        classes: For each code point, the number of its class.
        moves: By state and class, the next state.
        accepts: By state and class, whether a match ends before a character of that class.
    """

    classes: Any
    moves: Any
    accepts: Any


def compile_regex(pattern: str) -> Automaton:
    parser = _Parser(pattern)
    return _build(parser.parse(), parser.atoms, pattern)


def compile_literal(text: str) -> Automaton:
    atoms = tuple(_Atom(character, is_literal=True) for character in text)
    return _build(atoms, list(dict.fromkeys(atoms)), text)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.atoms: list[_Atom] = []
        self._pattern, self._place = pattern, 0

    def parse(self) -> _Sequence:
        parsed = self._read_options(ignores_case=False)
        if self._place < len(self._pattern):
            self._refuse()
        return parsed

    def _refuse(self) -> NoReturn:
        raise NotCompilable(f"lowerkit cannot follow the pattern {self._pattern!r} at character {self._place}")

    def _take(self, wanted: re.Pattern[str] | str) -> re.Match[str] | None:
        if found := re.compile(wanted).match(self._pattern, self._place):
            self._place = found.end()
        return found

    def _read_options(self, *, ignores_case: bool) -> _Sequence:
        options: list[_Sequence] = [()]
        while self._place < len(self._pattern) and self._pattern[self._place] != ")":
            if self._take(r"\|"):
                options.append(())
            else:
                options[-1] += self._read_repeats(self._read_item(ignores_case=ignores_case))
        return options[0] if len(options) == 1 else (_Choice(tuple(options)),)

    def _read_item(self, *, ignores_case: bool) -> _Sequence:
        start = self._place
        if group := self._take(_GROUP):
            inside = self._read_options(ignores_case=ignores_case or group[1] == "?i:")
            if not self._take(r"\)") or (group[1] == "?i:" and _LIGATURE.search(self._pattern, start, self._place)):
                self._refuse()
            return (_Lookahead(self._require_atom(inside), group[1] == "?="),) if group[1] in ("?=", "?!") else inside
        if self._take(r"\$"):  # That is the end of any line.
            return (_Lookahead(self._add_atom(_Atom(r"[^\n]")), is_wanted=False),)
        if not self._take(_CHARACTER):
            self._read_class()
        text = self._pattern[start : self._place]
        is_literal = len(text) == 1 and text != "." and not ignores_case
        return (self._add_atom(_Atom(f"(?i:{text})" if ignores_case else text, is_literal)),)

    def _read_class(self) -> None:
        """Pass over a class in brackets. The library knows what it means."""
        if not self._take(r"\[\^?\]?"):
            self._refuse()
        while not self._take(r"\]"):
            if not self._take(r"(?s)\\.|[^\[]"):
                self._read_class()

    def _read_repeats(self, item: _Sequence) -> _Sequence:
        while found := self._take(_QUANTIFIER):
            sign, manner, exactly, low, high, laziness = found.groups("")
            least = int(exactly or low or sign == "+")
            most = int(exactly or high or 1) if exactly or high or sign == "?" else None
            if max(least, most or 0) > _MOST_REPEATS or _may_be_empty(item):
                self._refuse()
            # What is possessive stops only where it must.
            stop: _Sequence = (_Lookahead(self._require_atom(item), is_wanted=False),) if manner == "+" else ()
            is_greedy = "?" not in (manner, laziness)
            rest: _Sequence = (_Star(item, is_greedy), *stop) if most is None else ()
            for _ in range(least, most or 0):
                rest = (_Choice((item + rest, stop) if is_greedy else (stop, item + rest)),)
            item = item * least + rest
        return item

    def _require_atom(self, item: _Sequence) -> _Atom:
        if len(item) != 1 or not isinstance(item[0], _Atom):
            self._refuse()
        return item[0]

    def _add_atom(self, atom: _Atom) -> _Atom:
        if atom not in self.atoms:
            self.atoms.append(atom)
        return atom


def _may_be_empty(sequence: _Sequence) -> bool:
    return all(
        any(map(_may_be_empty, item.options)) if isinstance(item, _Choice) else not isinstance(item, _Atom)
        for item in sequence
    )


def _build(parsed: _Sequence, atoms: Sequence[_Atom], pattern: str) -> Automaton:
    if _may_be_empty(parsed):
        raise NotCompilable(f"the pattern {pattern!r} can match an empty text")
    if len(atoms) > _MOST_ATOMS:
        raise NotCompilable(f"the pattern {pattern!r} has more than {_MOST_ATOMS} kinds of character")
    classes, members = _find_classes(atoms)
    states: list[tuple[_Sequence, ...]] = [(), (parsed,)]
    moves, accepts = [], []
    for state in states:  # The list grows in this loop.
        for matching in members:
            ways = [way for rest in state for way in _advance(rest, matching)]
            following = tuple(dict.fromkeys(ways[: ways.index(None)] if None in ways else ways))
            # No state leads back to the first, so that it can stand for the start of a match.
            if following and following not in states[2:]:
                states.append(following)
            moves.append(states.index(following, 2) if following else 0)
            accepts.append(None in ways)
        if len(states) > _MOST_STATES:
            raise NotCompilable(f"the pattern {pattern!r} needs more than {_MOST_STATES} states")
    return Automaton(classes, np.reshape(moves, (len(states), -1)), np.reshape(accepts, (len(states), -1)))


def _find_classes(atoms: Sequence[_Atom]) -> tuple[Any, list[set[_Atom]]]:
    """Put the code points that match the same atoms in one class. Return their classes, and the atoms of each."""
    bits = np.zeros(CODE_POINTS, np.int64)
    for number, atom in enumerate(atoms):
        bits[ord(atom.pattern) if atom.is_literal else probing.find_matches(atom.pattern)] |= 1 << number
    distinct = np.unique(bits[np.flatnonzero(np.diff(bits, prepend=-1))])
    members = [{atom for number, atom in enumerate(atoms) if one >> number & 1} for one in (0, *distinct.tolist())]
    return np.searchsorted(distinct, bits) + 1, members


def _advance(rest: _Sequence, matching: set[_Atom]) -> Iterator[Any]:
    """Yield what may follow a character that matches these atoms, and None for each way that ends before it."""
    if not rest:
        yield None
        return
    tail = rest[1:]
    match rest[0]:
        case _Atom() as atom if atom in matching:
            yield tail
        case _Lookahead(atom, is_wanted) if (atom in matching) == is_wanted:
            yield from _advance(tail, matching)
        case _Choice(options):
            for option in options:
                yield from _advance(option + tail, matching)
        case _Star(body, is_greedy):
            for option in (body + rest, tail) if is_greedy else (tail, body + rest):
                yield from _advance(option, matching)
