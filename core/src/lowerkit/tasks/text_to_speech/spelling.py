"""Turns a text into the tokens that a voice reads. Each character has its own, and one without any is not spoken."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A text that is too long for one call is cut after the last of the first kind that fits, or else of the second.
BREAKS = (".!?;\n。।؟።", " ,")
BLANK = 0
NOTHING_TO_SAY = "the text has no character that this voice can speak"
NOT_ROMANIZED = "this voice reads only the letters a to z. Romanize the text first, with the program uroman"


@dataclass(frozen=True)
class Spelling:
    """A task stores this as its setting "spelling".

    Attributes:
        tokens: Those of each character that has any.
        stripped: These tokens are left out at both ends of a text.
        unspaced: A blank stands on both sides of every token but these, or with None beside none.
        is_romanized: A letter outside ASCII is refused, since transformers would have another program replace it.
        most_characters: A longer text is read in parts.
    """

    tokens: Mapping[str, Sequence[int]]
    stripped: Sequence[int]
    unspaced: Sequence[int] | None
    is_romanized: bool
    most_characters: int

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "Spelling":
        return cls(**settings["spelling"])

    def refuses(self, character: str) -> bool:
        return self.is_romanized and character.isalpha() and not character.isascii()

    def split(self, text: str) -> Iterator[str]:
        """Yield the parts of a text, each of which one call reads."""
        most, start = self.most_characters, 0
        while start < len(text):
            part = text[start : start + most]
            if start + most < len(text):
                ends = (max(map(part.rfind, marks)) + 1 for marks in BREAKS)
                part = part[: next(filter(None, ends), most)]
            yield part
            start += len(part)

    def encode(self, text: str) -> list[int]:
        """Return no token at all if there is nothing to speak."""
        ids = [token for character in text for token in self.tokens.get(character, ())]
        kept = [place for place, token in enumerate(ids) if token not in self.stripped]
        ids = ids[kept[0] : kept[-1] + 1] if kept else []
        if self.unspaced is None:
            return ids
        spaced, ends_in_blank = list[int](), False
        for token in ids:
            has_blanks = token not in self.unspaced
            spaced += [BLANK] * (has_blanks and not ends_in_blank) + [token] + [BLANK] * has_blanks
            ends_in_blank = has_blanks
        return spaced
