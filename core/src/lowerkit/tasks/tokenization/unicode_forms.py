"""The two steps of Unicode's normal forms that look at more than one character: ordering marks, and composing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from lowerkit import assembly as asm
from lowerkit.tasks.tokenization import probing
from lowerkit.tasks.tokenization.tables import CodeTable, PairTable
from lowerkit.tasks.tokenization.text import NotCompilable, Text

_NFC, _NFD = {"type": "NFC"}, {"type": "NFD"}
# These marks have the highest combining class and the lowest. Any other mark changes places with one of them.
_LAST_MARK, _FIRST_MARK = "\u0345", "\u0334"
# Unicode has its combining marks in the first two planes.
_END_OF_MARKS = 0x20000


def order_marks(text: Text) -> Text:
    """Sort each run of combining marks by class. Those of one class keep their order."""
    classes, codes = _rank_marks()[text.codes], asm.variable(text.codes)
    is_mark = classes > 0
    with asm.when((is_mark & (classes < asm.shift(classes, -1, 0))).any()):
        places = is_mark.positions()
        keys = ((~is_mark).cumsum()[places] * 256 + classes[places]).long() * text.room + places
        _, order = keys.topk(places.size, largest=False)
        codes[places] = codes[places[order]]
    return replace(text, codes=codes)


def compose(text: Text) -> Text:
    """Compose a text that is decomposed and ordered. In a round, each starter takes the first character that it can."""
    pairs, is_second = _find_compositions()
    text = text.copy()
    with asm.loop() as rounds:
        places = is_second[text.codes].positions()
        rounds.leave_unless(places.size > 0)
        classes = _rank_marks()[text.codes]
        starters, before = asm.nearest_before(classes == 0)[places - 1], classes[places - 1]
        composed = pairs.look_up(text.codes[starters], text.codes[places])
        able = ((composed >= 0) & ((before == 0) | (before < classes[places]))).positions()
        rounds.leave_unless(able.size > 0)
        first = able[starters[able] != asm.shift(starters[able], -1, -1)]
        text.codes[starters[first]] = composed[first]
        text.codes[places[first]] = -1
        text.set(text.drop(text.codes < 0))
    return text


@cache
def _rank_marks() -> CodeTable:
    """Return a number for each combining class that keeps their order, with 0 for a starter."""
    normalize, decomposed = probing.load_normalizer(_NFD).normalize_str, probing.list_changes(_NFD)
    whole = [one for one in probing.list_characters(stop=_END_OF_MARKS) if one not in decomposed]
    # A starter stays between these two, and a mark lets them change places.
    probed = normalize("".join(f"a{_LAST_MARK}{one}{_FIRST_MARK}" for one in whole))
    marks = normalize(
        "".join(one for one, first in zip(whole, probed[1::4], strict=True) if first != _LAST_MARK or one == _LAST_MARK)
    )
    is_higher = [True, *(normalize(later + earlier) != later + earlier for earlier, later in pairwise(marks))]
    return CodeTable.of_codes(list(map(ord, marks)), np.cumsum(is_higher), 0)


@cache
def _find_compositions() -> tuple[PairTable, CodeTable]:
    """Return what each pair composes to, and which characters can be the second of a pair."""
    firsts, seconds, composed = zip(*_list_compositions(), strict=True)
    if set(firsts) & set(seconds):  # Two starters could then compose in one round that do not from left to right.
        raise NotCompilable("the library's version of Unicode composes chains of characters")
    return PairTable(firsts, seconds, composed), CodeTable.of_codes(seconds)


def _list_compositions() -> Iterator[tuple[int, int, int]]:
    normalize = probing.load_normalizer(_NFC).normalize_str
    for character, parts in probing.list_changes(_NFD).items():
        if normalize(parts) == character:
            yield ord(normalize(parts[:-1])), ord(parts[-1]), ord(character)
