"""Learns from a checkpoint's tokenizer how its voice spells a text."""

import sys
from typing import Any

from lowerkit.errors import LowerkitError
from lowerkit.tasks.huggingface.samples import TEXTS
from lowerkit.tasks.text_to_speech.spelling import Spelling

# The tokenizer of Romanian takes this letter, with a comma below, for the one with a cedilla.
_REPLACED = "ț"


def read_spelling(tokenizer: Any, max_length: int, name: str) -> Spelling:
    """Ask the tokenizer about each character that it may keep, and compare the result with it on whole texts."""
    if tokenizer.phonemize:
        raise LowerkitError(
            f"{name} reads phonemes, which its tokenizer gets from the program espeak, and no file can hold that. "
            "To give it phonemes yourself, set phonemize to false in a copy of its tokenizer_config.json"
        )
    ids = {character: number for character, number in tokenizer.encoder.items() if len(character) == 1}
    letter, known = next(filter(str.isalpha, ids)), {*ids, _REPLACED}
    tokens = {}
    for character in map(chr, range(sys.maxunicode + 1)):
        may_be_kept = character in known or not known.isdisjoint(character.lower())
        if may_be_kept and (character.isascii() or not tokenizer.is_uroman):
            kept = tokenizer.prepare_for_tokenization(letter + character + letter)[0][1:-1]
            tokens[character] = [ids[one] for one in kept if one in ids]
    spelling = Spelling(
        tokens={character: own for character, own in tokens.items() if own},
        stripped=[number for character, number in ids.items() if character.isspace() and tokenizer.normalize],
        # transformers splits a text at its special tokens, and in MMS the one for padding is a letter.
        unspaced=list(tokenizer.added_tokens_decoder) if tokenizer.add_blank else None,
        is_romanized=bool(tokenizer.is_uroman),
        most_characters=(max_length - 1) // (1 + bool(tokenizer.add_blank)) // max(map(len, tokens.values())),
    )
    alphabet = "".join(spelling.tokens)
    for text in (alphabet, f" {alphabet[::-1]} ", *(keep_spoken(spelling, text) for text in TEXTS.values())):
        if spelling.encode(text) != tokenizer(text)["input_ids"]:
            raise LowerkitError(f"the tokenizer of {name} does more to {text!r} than lowerkit can do in a program")
    return spelling


def keep_spoken(spelling: Spelling, text: str) -> str:
    return "".join(character for character in text if character in spelling.tokens)


def make_samples(spelling: Spelling) -> dict[str, str]:
    """The voice may have another script than the sentence, so the other samples are made of its own letters."""
    letters = "".join(filter(str.isalpha, spelling.tokens))
    words = " ".join(letters[start::7][:5] for start in range(7))
    texts = {"a sentence": TEXTS["a sentence"], "made-up words": words, "one letter": letters[-1]}
    spoken = {label: keep_spoken(spelling, text)[: spelling.most_characters] for label, text in texts.items()}
    return {label: text for label, text in spoken.items() if spelling.encode(text)}
