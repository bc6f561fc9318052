"""From a text to the tokens that a program takes, and from tokens back to text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.warning import warn_each_time
from lowerkit.tasks.stored import TOKENIZER, TOKENIZER_CONFIG, StoredTask

# For each input that a program may take, this is the attribute of an `Encoding` that has its values.
_ATTRIBUTES = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
# This input is the attention mask, with zeros also for the tokens of the prompt.
POOLING_MASK = "pooling_mask"
# Some tokenizers ask that the space before punctuation and contractions be taken out of decoded text.
UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# What follows three characters that are not spaces cannot make any of these with them.
_SETTLED = re.compile(".*[^ ]{3}", re.DOTALL)
# A decoder gives this for the bytes of a character whose other bytes are in the tokens to come.
UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# A tokenizer reads all of a text before any of it is cut, and needs some hundred bytes for each character.
MOST_CHARACTERS = 1_000_000


def split_texts(given: Any) -> list[Any] | None:
    """Return the items of a list of texts, or of an array, a column or a generator of them. Otherwise return None."""
    if isinstance(given, np.ndarray):
        return list(given) if given.ndim and given.dtype.kind in "UOT" else None
    is_single = isinstance(given, str | bytes | bytearray | Mapping | torch.Tensor)
    return list(given) if isinstance(given, Iterable) and not is_single else None


def read_text(given: Any, expected: str = "a text") -> str:
    """Return the text, or refuse what is no `str`, too long or not valid Unicode. A message says what is `expected`."""
    if not isinstance(given, str):
        raise LowerkitError(f"this model takes {expected}, not {type(given).__name__}. Give each text as a str")
    if len(given) > MOST_CHARACTERS:
        raise LowerkitError(
            f"the text is too long: it has {len(given):,} characters, and a pipeline takes {MOST_CHARACTERS:,}. "
            "Give it in parts"
        )
    try:
        given.encode()
    except UnicodeEncodeError as error:
        raise LowerkitError(f"the text is not valid Unicode, at character {error.start}") from error
    return str(given)


def choose_prompt(settings: Mapping[str, Any], name: Any) -> str:
    """Return what a model of sentence-transformers reads before a text. With no name, that is its default prompt."""
    prompts = settings.get("prompts", {})
    if name is not None and not (isinstance(name, str) and name in prompts):
        raise LowerkitError(f"the file has no prompt with the name {name!r}. It has: {', '.join(prompts) or 'none'}")
    return str(settings.get("prompt", "") if name is None else prompts[name])


def pad_to_listed_length(settings: Mapping[str, Any], inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return the arguments of a method that takes only some lengths, padded to the shortest of those that fits."""
    if "lengths" not in settings:
        return inputs
    length = inputs[0].shape[1]
    missing = min(listed for listed in settings["lengths"] if listed >= length) - length
    fills = [settings["pad_token_id"] if name == "input_ids" else 0 for name in settings["inputs"]]
    return [torch.nn.functional.pad(x, (0, missing), value=fill) for x, fill in zip(inputs, fills, strict=True)]


def warn_of_cut(what: str, limit: int, kept: str) -> None:
    warn_each_time(f"{what} has more than the {limit} tokens that the program takes, and only its {kept} was read")


def tidy_spaces(text: str) -> str:
    for untidy in UNTIDY:
        text = text.replace(untidy, untidy.strip())
    return text


def _tidy_in_pieces(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        if settled := _SETTLED.match(held):
            yield tidy_spaces(settled[0])
            held = held[settled.end() :]
    if held:
        yield tidy_spaces(held)


def _share_room(lengths: Sequence[int], room: int) -> list[int]:
    """Return how many tokens a text keeps, or each text of a pair. The longer one is cut first, as in transformers."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def describe_splitting(backend: Any) -> tuple[bool, bool]:
    """Return whether a tokenizer finds words, and whether it marks their later pieces as such."""
    # Llama's and Mistral's tokenizers take a whole text for one word.
    finds_words = len(set(backend.encode("a b", add_special_tokens=False).word_ids)) > 1
    return finds_words, finds_words and bool(getattr(backend.model, "continuing_subword_prefix", None))


def load_backend(description: bytes) -> Any:
    """Return the `Tokenizer` of the library tokenizers for a tokenizer.json.

    The library's reader of JSON may be off in a float's last bit. A Unigram model's ties, as in a run of dashes, then
    fall otherwise than in the tokenizer that was saved. So its scores are read again, exactly.
    """
    library = import_extra("tokenizers")
    backend = library.Tokenizer.from_buffer(description)
    if isinstance(backend.model, library.models.Unigram):
        model = json.loads(description)["model"]
        backend.model = library.models.Unigram(
            list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"]
        )
    return backend


class Tokenizer:
    """The file's tokenizer. If the task has a `max_length`, a longer text is cut to that, with a warning.

    Attributes:
        backend: The `Tokenizer` of the library tokenizers. It cuts nothing.
    """

    def __init__(self, stored: StoredTask) -> None:
        self._settings = stored.settings
        self._limit = stored.settings.get("max_length")
        self._side = None if self._limit is None else stored.settings["truncation_side"]
        self.backend = load_backend(stored.files[TOKENIZER])
        # tokenizer.json has no place for this setting.
        config = stored.read_json(TOKENIZER_CONFIG) if TOKENIZER_CONFIG in stored.files else {}
        self.backend.encode_special_tokens = config.get("split_special_tokens", False)

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that decoding leaves out, by their ids."""
        return {number: one.content for number, one in self.backend.get_added_tokens_decoder().items() if one.special}

    def encode(self, text: str, second: str | None = None, *, adds_special_tokens: bool = True) -> Any:
        """Return an `Encoding` of the library tokenizers."""
        encoding = self.backend.encode(text, second, add_special_tokens=adds_special_tokens)
        limit, side = self._limit, self._side
        if limit is None or len(encoding) <= limit:
            return encoding
        warn_of_cut("a text" if second is None else "a pair of texts", limit, "start" if side == "right" else "end")
        parts = [self.backend.encode(part, add_special_tokens=False) for part in (text, second) if part is not None]
        lengths = [len(part) for part in parts]
        special_tokens = len(encoding) - sum(lengths)
        for part, length in zip(parts, _share_room(lengths, max(limit - special_tokens, 0)), strict=True):
            # The library keeps what it cuts off, in pieces, and joins each piece of one text with each of the other.
            # That takes gigabytes for two long texts. A second cut forgets the pieces of the first.
            part.truncate(length + 1, direction=side)
            part.truncate(length, direction=side)
        return self.backend.post_process(*parts, add_special_tokens=adds_special_tokens)

    def make_inputs(self, encodings: Sequence[Any], prompt: str = "") -> list[torch.Tensor]:
        """Return the arguments of the method that reads these texts. The encodings are padded in place."""
        length = max(1, *map(len, encodings))  # Some tokenizers give no token at all for an empty text.
        for encoding in encodings:
            encoding.pad(length, pad_id=self._settings["pad_token_id"])
        inputs = {name: torch.tensor([getattr(one, key) for one in encodings]) for name, key in _ATTRIBUTES.items()}
        if POOLING_MASK in self._settings["inputs"]:
            inputs[POOLING_MASK] = inputs["attention_mask"].clone()
            inputs[POOLING_MASK][:, : self._settings["prompt_lengths"].get(prompt, 0)] = 0
        return [inputs[name] for name in self._settings["inputs"]]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=True)
        return tidy_spaces(text) if self._settings["tidy_spaces"] else text

    def decode_in_pieces(
        self, ids: Iterable[int], before: Sequence[int] = (), *, skips_special_tokens: bool = True, tidies: bool = True
    ) -> Iterator[str]:
        """Yield the text as the tokens come. What a later token could still change is held back until then.

        `before` are the tokens of a text to which this one joins on.
        """
        pieces = self._decode_characters(ids, list(before), skips_special_tokens)
        return _tidy_in_pieces(pieces) if tidies and self._settings["tidy_spaces"] else pieces

    def _decode_characters(self, ids: Iterable[int], before: list[int], skips_special_tokens: bool) -> Iterator[str]:
        """Decode each piece after the one before it, since a decoder drops the space with which a text starts."""

        def decode(pending: list[int]) -> str:
            shown, text = (self.backend.decode(some, skips_special_tokens) for some in (before, before + pending))
            # Bytes that are no character can spoil those before them, which have been shown.
            piece: str = (
                text[len(shown) :] if text.startswith(shown) else self.backend.decode(pending, skips_special_tokens)
            )
            return piece

        pending: list[int] = []
        for token in ids:
            pending.append(token)
            if (piece := decode(pending)) and not piece.endswith(UNFINISHED):
                yield piece
                before, pending = pending, []
        if pending and (piece := decode(pending)):
            yield piece
