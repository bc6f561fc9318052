"""A text as the stages of a tokenizer pass it on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization.tables import CODE_POINTS, CodeTable, Strings

# A code from this one on is a mark: it stands for a border of the text, or for an added token. No stage changes a mark
# or looks across one, so the pieces between marks are treated as texts of their own, as the library treats them.
BORDER = CODE_POINTS
# In what a character is rewritten to, this stands for that character.
ITSELF = -1
TOO_LONG = "the text grows too long while it is normalized. Give a shorter one"


class NotCompilable(Exception):
    """No routine can do exactly what the checkpoint's library does. The message is a clause that says why."""


@dataclass(frozen=True)
class Text:
    """Each array has an element for each code. Those that no later stage reads are never computed.

    Attributes:
        codes: Code points and marks. The first and the last are borders, so no array is ever empty.
        words: A number that changes wherever a word starts. A mark is a word of its own.
        starts: The place in the given text of the first character that the code stands for.
        ends: The place after the last.
    """

    codes: Array
    words: Array
    starts: Array
    ends: Array

    @classmethod
    def of(cls, codes: Array, room: int) -> "Text":
        """`room` bounds the number of codes in every stage."""
        border = asm.array([BORDER])
        framed = asm.cat(border, codes, border, room=room)
        places = asm.arange(framed.size, room)
        return cls(framed, places, places - 1, places).split_at_marks()

    @property
    def room(self) -> int:
        return self.codes.room

    def find_marks(self) -> Array:
        return self.codes >= BORDER

    def find_word_starts(self) -> Array:
        return self.words != asm.shift(self.words, -1, -1)

    def split_at_marks(self) -> "Text":
        """Return the text with no other borders between words than the marks."""
        marks = self.find_marks()
        return replace(self, words=(marks | asm.shift(marks, -1, False)).cumsum())

    def split(self, is_start: Array) -> "Text":
        """Return the text with further borders between words."""
        return replace(self, words=(is_start | self.find_word_starts()).cumsum())

    def take(self, places: Array) -> "Text":
        return Text(*(values[places] for values in vars(self).values()))

    def drop(self, is_dropped: Array) -> "Text":
        return self.take((~is_dropped).positions())

    def rewrite(self, strings: Strings, numbers: Array) -> "Text":
        """Put the string with its number in the place of each code."""
        items, sources = strings.join(numbers, self.room, TOO_LONG)
        text = self.take(sources)
        return replace(text, codes=asm.where(items < 0, text.codes, items))

    def prepend(self, prefix: str, is_wanted: Array) -> "Text":
        """Put the prefix before each code that the mask names."""
        return self.rewrite(Strings.of([[ITSELF], [*map(ord, prefix), ITSELF]]), is_wanted.to(self.codes.dtype))

    def copy(self) -> "Text":
        """Return a text that can be changed with `set`."""
        return Text(*(asm.variable(values, self.room) for values in vars(self).values()))

    def set(self, other: "Text") -> None:
        for mine, its in zip(vars(self).values(), vars(other).values(), strict=True):
            mine.set(its)


# This is a normalizer or a pre-tokenizer. Its tables are built already, and a call writes its instructions.
Stage: TypeAlias = Callable[[Text], Text]


def apply_stages(stages: Sequence[Stage], text: Text) -> Text:
    for stage in stages:
        text = stage(text)
    return text


def find_spaces_beside(codes: Array, spaces: CodeTable, after: Array | None, before: Array | None) -> Array:
    """Return the runs of spaces that come right after a code in the mask `after`, or right before one in `before`."""
    is_space = spaces[codes]
    found = asm.full(codes.size, False, is_space.dtype, codes.room)
    if after is not None:
        found |= after[asm.nearest_before(~is_space)]
    if before is not None:
        found |= asm.cat(before, asm.array([False]))[asm.nearest_after(~is_space)]
    return found & is_space


def as_codes(text: str) -> Array:
    return asm.array(list(map(ord, text)))


def find_literal(codes: Array, literal: str) -> Array:
    """Return for each place whether the literal starts there."""
    found = codes == ord(literal[0])
    for ahead, character in enumerate(literal[1:], 1):
        found &= asm.shift(codes == ord(character), ahead, False)
    return found
