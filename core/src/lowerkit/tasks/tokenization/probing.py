"""Asks the library tokenizers what it makes of each code point. The answers are kept for the rest of the process."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.tokenization.tables import CODE_POINTS

_SURROGATES = range(0xD800, 0xE000)
# Most blocks of this many code points are left as they are by a normalizer, which one call shows.
_BLOCK = 256


def list_characters(start: int = 0, stop: int = CODE_POINTS) -> str:
    """Return the characters of a range in order, without the surrogates, which UTF-8 does not have."""
    codes = np.arange(start, stop, dtype="<u4")
    return codes[(codes < _SURROGATES.start) | (codes >= _SURROGATES.stop)].tobytes().decode("utf-32-le")


@cache
def _load(part: str, description: str) -> Any:
    whole = {"model": {"type": "BPE", "vocab": {}, "merges": []}, part: json.loads(description)}
    return getattr(import_extra("tokenizers").Tokenizer.from_str(json.dumps(whole)), part)


def load_normalizer(description: Mapping[str, Any]) -> Any:
    """Return the library's normalizer for a part of a tokenizer.json."""
    return _load("normalizer", json.dumps(description))


def list_changes(description: Mapping[str, Any]) -> Mapping[str, str]:
    """Return what a normalizer makes of each character that it does not leave as it is."""
    return _list_changes(json.dumps(description))


@cache
def _list_changes(description: str) -> Mapping[str, str]:
    normalize = _load("normalizer", description).normalize_str
    blocks = (list_characters(start, start + _BLOCK) for start in range(0, CODE_POINTS, _BLOCK))
    changed = (character for block in blocks if normalize(block) != block for character in block)
    return {character: result for character in changed if (result := normalize(character)) != character}


def _split_all(pre_tokenizer: Any) -> Iterator[str]:
    """Yield the pieces into which a pre-tokenizer cuts the text of all characters."""
    everything = import_extra("tokenizers").PreTokenizedString(list_characters())
    pre_tokenizer.pre_tokenize(everything)
    return (piece for piece, *_ in everything.get_splits(offset_referential="normalized", offset_type="byte"))


def _cover(pieces: Iterator[str]) -> Any:
    """Return for each code point whether one of these runs of consecutive characters has it."""
    found = np.zeros(CODE_POINTS, bool)
    for piece in pieces:
        found[ord(piece[0]) : ord(piece[-1]) + 1] = True
    found[_SURROGATES] = False
    return found


@cache
def find_matches(pattern: str) -> Any:
    """Return for each code point whether a regular expression for one character matches it."""
    library = import_extra("tokenizers")
    return _cover(_split_all(library.pre_tokenizers.Split(library.Regex(f"(?:{pattern})++"), "removed", invert=True)))


@cache
def find_spaces() -> Any:
    """Return for each code point whether it is white space, as Rust has it."""
    found = ~_cover(_split_all(import_extra("tokenizers").pre_tokenizers.WhitespaceSplit()))
    found[_SURROGATES] = False
    return found


@cache
def find_set_apart(kind: str) -> Any:
    """Return for each code point whether a pre-tokenizer of this kind takes it out of a word, and keeps it."""
    pre_tokenizer = getattr(import_extra("tokenizers").pre_tokenizers, kind)()
    # Each piece has characters of one class, so its first speaks for all.
    pieces = _split_all(pre_tokenizer)
    return _cover(piece for piece in pieces if len(pre_tokenizer.pre_tokenize_str(f"a{piece[0]}a")) == 3)


def find_word_characters() -> Any:
    r"""Return for each code point whether it is `\w` for Rust's regular expressions."""
    return ~find_spaces() & ~find_set_apart("Whitespace")


def list_byte_characters() -> str:
    """Return the character with which a byte-level vocabulary writes each byte."""
    alphabet = sorted(import_extra("tokenizers").pre_tokenizers.ByteLevel.alphabet())
    # A byte that prints stands for itself. The others have the rest of the alphabet, in order.
    others = (character for character in alphabet if ord(character) >= 256)
    return "".join(chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256))
