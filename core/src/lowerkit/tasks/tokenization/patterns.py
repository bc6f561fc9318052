"""Finds the matches of a pattern in each word of a text."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization.regex import Automaton, compile_literal, compile_regex
from lowerkit.tasks.tokenization.tables import CodeTable
from lowerkit.tasks.tokenization.text import Text


class Matches(NamedTuple):
    """For each code, these say whether it is in a match, and whether it is the first of one."""

    inside: Array
    firsts: Array


Pattern: TypeAlias = Callable[[Text], Matches]


def read_pattern(description: Mapping[str, str]) -> Pattern:
    """Return the pattern that a tokenizer.json gives as a "String" or a "Regex"."""
    if "Regex" in description:
        return _Scanner(compile_regex(description["Regex"]))
    literal = description["String"]
    return partial(_match_one, ord(literal)) if len(literal) == 1 else _Scanner(compile_literal(literal))


def match_each(is_member: Any) -> Pattern:
    """Return the pattern for one character of a class, which is given as a truth value for each code point."""
    table = CodeTable(is_member)
    return lambda text: Matches(found := table[text.codes], found)


def _match_one(code: int, text: Text) -> Matches:
    return Matches(found := text.codes == code, found)


class _Scanner:
    """Runs an automaton, one character at a time."""

    def __init__(self, automaton: Automaton) -> None:
        self._classes, self._count = CodeTable(automaton.classes), automaton.moves.shape[1]
        # A character that starts a word has a column of its own, where it ends the text unless it starts the match.
        moves, accepts = (
            np.hstack([table, table[:, [0] * self._count]]) for table in (automaton.moves, automaton.accepts)
        )
        moves[1, self._count :] = automaton.moves[1]
        # An entry is the place of the next state's row. It is inverted if a match ends before the character.
        rows = moves * moves.shape[1]
        self._table, self._first_row = asm.constant(np.where(accepts, ~rows, rows).flatten()), moves.shape[1]

    def __call__(self, text: Text) -> Matches:
        columns = self._classes[text.codes] + text.find_word_starts().to(torch.int32) * self._count
        # A match is looked for only where its first character fits.
        places = asm.arange(columns.size, text.room)
        is_possible = self._table[columns + self._first_row] != 0
        candidates = asm.where(is_possible, places, asm.nearest_after(is_possible))
        count, ends = columns.size, asm.full(columns.size, 0, room=text.room)
        start = asm.as_number(candidates[0])
        with asm.loop() as searching:
            searching.leave_unless(start < count)
            row, place, end = asm.as_number(self._first_row), asm.as_number(start), asm.variable(0)
            with asm.loop() as reading:
                row.set(self._table[row + columns[place]])
                with asm.when(row < 0):
                    row.set(-1 - row)
                    end.set(place)
                reading.leave_unless(row > 0)
                place.set(place + 1)
            ends[start] = end
            start.set(candidates[asm.larger(end, start + 1)])
        firsts = ends > 0
        return Matches(places < asm.cat(asm.array([0]), ends[firsts])[firsts.cumsum()], firsts)
