"""Finds the extended grapheme clusters of a text, by the rules of Unicode's annex 29.

Only SentencePiece's normalizer needs them, and it treats one differently only if it has fewer than six bytes. The
library does not show them otherwise, so the classes of characters are found through such a normalizer.
"""

from enum import IntFlag, auto
from functools import cache
from typing import Any

import numpy as np

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.tokenization import probing
from lowerkit.tasks.tokenization.tables import CODE_POINTS, CODES, CodeTable


class _Is(IntFlag):
    CONTROL = auto()
    PREPENDED = auto()
    # It joins what is before it, as a combining mark does.
    ATTACHED = auto()
    # It may stand between the parts of an emoji.
    EXTENDING = auto()
    PICTOGRAPH = auto()
    # These are for the conjuncts of Indic scripts.
    CONSONANT = auto()
    LINKER = auto()
    INSIDE_CONJUNCT = auto()
    # These are for the letters and syllables of Hangul, by what may come before or after them.
    AFTER_LEADING = auto()
    LEADING = auto()
    BEFORE_VOWEL = auto()
    BEFORE_TRAILING = auto()
    VOWEL = auto()
    TRAILING = auto()


_JOINER, _ACUTE, _KA, _VIRAMA = "\u200d", "\u0301", "\u0915", "\u094d"
_LEADING, _VOWEL, _TRAILING = "\u1100", "\u1161", "\u11a8"
# A character is of the class if it makes one cluster with these, which is long. The last of them and a mark after it
# are a short cluster if it does not.
_JOINS = {
    _Is.PREPENDED: "{}€",
    _Is.EXTENDING: f"©{{}}{_JOINER}©",
    _Is.PICTOGRAPH: f"{{}}{_JOINER}©",
    _Is.CONSONANT: f"{{}}{_VIRAMA}{_KA}",
    _Is.LINKER: f"{_KA}{{}}{_KA}",
    _Is.INSIDE_CONJUNCT: f"{_KA}{_VIRAMA}{{}}{_KA}",
    _Is.LEADING: f"{{}}{_LEADING}",
    _Is.BEFORE_VOWEL: f"{{}}{_VOWEL}",
    _Is.BEFORE_TRAILING: f"{{}}{_TRAILING}",
}
# The other planes have only ideographs, characters for private use, and no characters.
_PROBED = (range(0x20000), range(0xE0000, 0xE1000))
# Each probe ends with this character. It is a control, so it parts clusters.
_END = "\x01"


def find_cluster_starts(codes: Array) -> Array:
    """Return where each cluster starts. Flags are not told apart, since none has fewer than six bytes."""
    kinds = _classify()[codes]

    def is_a(kind: _Is) -> Array:
        return (kinds & int(kind)) != 0

    def follows(mask: Array) -> Array:
        return asm.shift(mask, -1, False)

    joins = is_a(_Is.ATTACHED) | follows(is_a(_Is.PREPENDED))
    joins |= follows(is_a(_Is.LEADING)) & is_a(_Is.AFTER_LEADING)
    joins |= follows(is_a(_Is.BEFORE_VOWEL)) & is_a(_Is.VOWEL)
    joins |= follows(is_a(_Is.BEFORE_TRAILING)) & is_a(_Is.TRAILING)
    after_pictograph = is_a(_Is.PICTOGRAPH)[asm.nearest_before(~is_a(_Is.EXTENDING))]
    joins |= is_a(_Is.PICTOGRAPH) & follows((codes == ord(_JOINER)) & follows(after_pictograph))
    base = asm.nearest_before(~is_a(_Is.INSIDE_CONJUNCT))
    joins |= is_a(_Is.CONSONANT) & follows(is_a(_Is.CONSONANT)[base] & (asm.nearest_before(is_a(_Is.LINKER)) > base))
    joins &= ~(is_a(_Is.CONTROL) | follows(is_a(_Is.CONTROL)))
    return ~(joins | ((codes == ord("\n")) & follows(codes == ord("\r"))))


def may_have_short_clusters(codes: Array) -> asm.Number:
    """Return whether any cluster can have both several characters and fewer than six bytes."""
    return (((_classify()[codes] & int(_Is.ATTACHED | _Is.PREPENDED)) != 0) | (codes == ord("\r"))).any()


@cache
def _classify() -> CodeTable:
    characters = "".join(probing.list_characters(part.start, part.stop) for part in _PROBED).replace(_END, "")
    codes, kinds = np.array(list(map(ord, characters))), np.zeros(CODES, np.int32)
    is_attached = _count_parts("a{}", characters) == 1
    # Two marks after a control are a cluster of their own, which is short.
    is_control = _count_parts(f"{{}}{_ACUTE}{_ACUTE}", characters) == 2
    kinds[codes[is_attached]] |= _Is.ATTACHED
    kinds[[*codes[is_control], ord(_END)]] = kinds[CODE_POINTS:] = _Is.CONTROL
    marks = _Is.EXTENDING | _Is.LINKER | _Is.INSIDE_CONJUNCT
    for kind, probe in _JOINS.items():
        # A prepended character joins any other, so it would pass every later probe.
        tried = codes[(is_attached if kind & marks else ~is_attached) & (kinds[codes] & _Is.PREPENDED == 0)]
        counts = _count_parts(probe + _ACUTE, "".join(map(chr, tried)))
        kinds[tried[counts == len(probe.format("a") + _ACUTE)]] |= kind
    kinds[ord(_JOINER)] &= ~_Is.EXTENDING
    _add_hangul(kinds)
    return CodeTable(kinds)


def _add_hangul(kinds: Any) -> None:
    """Find by what may come before it the kind of each character that something of Hangul may follow."""
    letters = np.flatnonzero(kinds & (_Is.BEFORE_VOWEL | _Is.BEFORE_TRAILING))
    # A letter of four bytes makes no short cluster with a mark, so for it these answers do not matter.
    for kind, before in ((_Is.AFTER_LEADING, _LEADING), (_Is.VOWEL, "가"), (_Is.TRAILING, _TRAILING)):
        kinds[letters[_count_parts(f"{before}{{}}{_ACUTE}", "".join(map(chr, letters))) == 3]] |= kind
    kinds[kinds & _Is.TRAILING != 0] &= ~_Is.VOWEL


def _count_parts(probe: str, characters: str) -> Any:
    """Put each character in the probe, and count a short cluster as one part, and any other as its characters."""
    normalized = _make_counting_normalizer().normalize_str("".join(probe.format(one) + _END for one in characters))
    return np.array(list(map(len, normalized.split(_END)[:-1])))


@cache
def _make_counting_normalizer() -> Any:
    """Return a SentencePiece normalizer that writes "x" for whatever starts with another byte than that of `_END`.

    Its map is a double-array trie. The root's child for a byte is at 256 plus that byte, and its value 256 further on.
    """
    units, keys = np.zeros(1024, "<u4"), np.arange(ord(_END) + 1, 256)
    units[0], units[256 + keys] = 256 << 10, (256 + 512) << 10 | 1 << 8 | keys
    units[512 + keys] = 1 << 31
    charsmap = units.nbytes.to_bytes(4, "little") + units.tobytes() + b"x\0"
    return import_extra("tokenizers").normalizers.Precompiled(charsmap)
