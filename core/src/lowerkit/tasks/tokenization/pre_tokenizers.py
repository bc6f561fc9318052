"""The pre-tokenizers, which cut a text into words."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.tokenization import probing, utf8
from lowerkit.tasks.tokenization.patterns import Pattern, match_each, read_pattern
from lowerkit.tasks.tokenization.tables import CodeTable
from lowerkit.tasks.tokenization.text import TOO_LONG, NotCompilable, Stage, Text

# This is the pattern of GPT-2, which the library applies for `ByteLevel`.
_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def compile_pre_tokenizer(given: Mapping[str, Any] | None) -> list[Stage]:
    match given:
        case None:
            return []
        case {"type": "Sequence", "pretokenizers": parts}:
            return [stage for part in parts for stage in compile_pre_tokenizer(part)]
        case {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": inverts}:
            return [partial(_split, read_pattern(pattern), behavior, inverts=inverts)]
        case {"type": "CharDelimiterSplit", "delimiter": delimiter}:
            return [partial(_split, read_pattern({"String": delimiter}), "Removed")]
        case {"type": "WhitespaceSplit"}:
            return [_split_at(probing.find_spaces(), "Removed")]
        case {"type": "Whitespace"}:
            return [
                _split_at(probing.find_spaces(), "Removed"),
                _split_at(probing.find_word_characters(), "Contiguous"),
            ]
        case {"type": "BertPreTokenizer"}:
            punctuation = probing.find_set_apart("Punctuation")
            return [_split_at(probing.find_spaces(), "Removed"), _split_at(punctuation, "Isolated")]
        case {"type": "Punctuation", "behavior": behavior}:
            return [_split_at(probing.find_set_apart("Punctuation"), behavior)]
        case {"type": "Digits", "individual_digits": are_apart}:
            return [_split_at(probing.find_set_apart("Digits"), "Isolated" if are_apart else "Contiguous")]
        case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme, "split": splits}:
            cut = partial(_split, read_pattern({"String": space}), "MergedWithNext")
            return [partial(_write_spaces, space, scheme), *([cut] if splits else [])]
        case {"type": "ByteLevel", "add_prefix_space": adds_space, "use_regex": splits}:
            stages: list[Stage] = [partial(_write_spaces, " ", "always")] if adds_space else []
            if splits:
                stages.append(partial(_split, read_pattern({"Regex": _BYTE_LEVEL_PATTERN}), "Isolated"))
            characters = CodeTable(list(map(ord, probing.list_byte_characters())))
            return [*stages, partial(_write_bytes, characters)]
    raise NotCompilable(f"lowerkit cannot compile the tokenizer's pre-tokenizer {given['type']}")


def _split_at(is_member: Any, behavior: str) -> Stage:
    return partial(_split, match_each(is_member), behavior)


def _split(pattern: Pattern, behavior: str, text: Text, *, inverts: bool = False) -> Text:
    """Cut each word into its matches and what lies between them. The behavior says what becomes of the matches."""
    inside, firsts = pattern(text)
    borders = firsts | (asm.shift(inside, -1, False) & ~inside)
    if inverts:
        inside = ~inside & ~text.find_marks()
    before = asm.shift(inside, -1, False)
    joined: dict[str, Array] = {
        "Contiguous": ~((inside & ~before) | (before & ~inside)),
        "MergedWithPrevious": inside & ~before,
        "MergedWithNext": before & ~inside,
    }
    text = text.split(borders & ~joined[behavior] if behavior in joined else borders)
    return text.drop(inside) if behavior == "Removed" else text


def _write_spaces(space: str, scheme: str, text: Text) -> Text:
    """Write each space as this character, and start each word with one, or the text's first word, or none."""
    text = replace(text, codes=text.codes.fill_where(text.codes == ord(" "), ord(space)))
    if scheme == "never":
        return text
    is_wanted = text.find_word_starts() & ~text.find_marks() & (text.codes != ord(space))
    return text.prepend(space, is_wanted & (text.starts == 0) if scheme == "first" else is_wanted)


def _write_bytes(characters: CodeTable, text: Text) -> Text:
    data, sources = utf8.encode(text.codes, text.room, TOO_LONG)
    return replace(text.take(sources), codes=asm.where(data < 256, characters[data], data))
