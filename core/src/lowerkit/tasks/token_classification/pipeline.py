"""The pipeline of token classification, which finds the entities in a text."""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch

from lowerkit.tasks.handler import Methods
from lowerkit.tasks.labelling import Labeller
from lowerkit.tasks.media.text import Tokenizer, describe_splitting, pad_to_listed_length, read_text
from lowerkit.tasks.stored import StoredTask

OUTSIDE = "O"
# In the schemes BIO, BIOES and BILOU, a label starts with a letter that tells where in its entity the word is.
OPENING, CLOSING, _ALL_MARKS = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-"), ("B-", "I-", "E-", "L-", "S-", "U-")
# The windows of a long text overlap by half, up to this number of tokens.
MOST_OVERLAP = 128
# These scripts put no space between words. Unicode's name of a character starts with that of its script.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "FULLWIDTH", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


@dataclass
class _Word:
    label: str
    score: float
    start: int
    end: int

    @property
    def kind(self) -> str:
        return find_kind(self.label)

    def continues(self, before: "_Word") -> bool:
        return self.kind == before.kind and not self.label.startswith(OPENING) and not before.label.startswith(CLOSING)


class Tagger(Labeller):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)
        self._finds_words, self._marks_pieces = describe_splitting(self._tokenizer.backend)

    def run(self, given: Any, /) -> list[dict[str, Any]]:
        text = read_text(given, "a text or a list of them")
        entities: list[list[_Word]] = []
        for word in self._list_words(text, *self.score_tokens(text)):
            if entities and word.continues(entities[-1][-1]):
                entities[-1].append(word)
            else:
                entities.append([word])
        described = [_describe(words, text) for words in entities if words[0].label != OUTSIDE]
        return [entity for entity in described if entity["word"]]

    def _format_finding(self, found: Mapping[str, Any]) -> str:
        return f"{super()._format_finding(found)}  {found['word']}  (characters {found['start']} to {found['end']})"

    def score_tokens(self, text: str) -> tuple[Any, torch.Tensor]:
        """Return the encoding of the whole text, and the score of each label for each of its tokens."""
        encoding = self._tokenizer.backend.encode(text)
        scores = torch.zeros(len(encoding), len(self._labels))
        is_added = torch.tensor(encoding.special_tokens_mask, dtype=torch.bool)
        added, own = is_added.nonzero()[:, 0], (~is_added).nonzero()[:, 0]
        if not len(own):
            return encoding, scores
        inputs, room = self._tokenizer.make_inputs([encoding]), self.stored.settings["max_length"] - len(added)
        before, after = added[added < own[0]], added[added > own[0]]
        for window, kept in plan_windows(len(own), room):
            columns = torch.cat([before, own[window], after])  # Each window has the special tokens of a whole text.
            padded = pad_to_listed_length(self.stored.settings, [one[:, columns] for one in inputs])
            logits = self.methods["forward"](*padded)[0, len(before) :]
            scores[own[kept]] = logits[kept.start - window.start : kept.stop - window.start].softmax(-1)
        return encoding, scores

    def _list_words(self, text: str, encoding: Any, scores: torch.Tensor) -> Iterator[_Word]:
        """Give each word the label of its first token, which is the only one that such a model is trained on."""
        best_scores, best_labels = (values.tolist() for values in scores.max(-1))
        word, word_id = None, None
        for index, (token_word_id, (start, end)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
            if token_word_id is None:  # A special token belongs to no word.
                continue
            is_the_same = token_word_id == word_id or not self._finds_words
            if word is not None and is_the_same and not self._starts_word(text, word, start):
                word.end = max(end, word.end)
                continue
            if word is not None:
                yield word
            word, word_id = _Word(self._labels[best_labels[index]], best_scores[index], start, end), token_word_id
        if word is not None:
            yield word

    def _starts_word(self, text: str, before: _Word, start: int) -> bool:
        """Return whether a word starts here, though the tokenizer does not say so."""
        if self._marks_pieces or start < before.end:  # The bytes of one character may be several tokens.
            return False
        # A tokenizer that finds words may give the space before one as its first token.
        if self._finds_words and before.end - before.start <= 1 and not text[before.start : before.end].strip():
            return False
        around = text[max(start - 1, 0) : start + 1]
        return any(map(parts_words, around))


def find_kind(label: str) -> str:
    """Return "PER" for "B-PER"."""
    return label[2:] if label.startswith(_ALL_MARKS) else label


def parts_words(character: str) -> bool:
    """Return whether a word ends on either side of this character, as of a space or an ideograph."""
    return character.isspace() or unicodedata.name(character, "").startswith(_UNSPACED)


def plan_windows(count: int, room: int) -> list[tuple[slice, slice]]:
    """Return windows of `room` tokens that cover `count`, each with those of its tokens that it labels.

    Two windows share their overlap in the middle, so that each token has text on both sides if the whole text has.
    """
    last = max(count - room, 0)
    starts = [*range(0, last, room - min(room // 2, MOST_OVERLAP)), last]
    borders = [0, *((start + room + following) // 2 for start, following in pairwise(starts)), count]
    return [(slice(start, start + room), slice(*kept)) for start, kept in zip(starts, pairwise(borders), strict=True)]


def _describe(words: list[_Word], text: str) -> dict[str, Any]:
    covered = text[words[0].start : words[-1].end]
    # Some tokenizers count the space before a word as part of it, and some have a token for it.
    word, start = covered.strip(), words[-1].end - len(covered.lstrip())
    score = fmean(one.score for one in words)
    return {"label": words[0].kind, "score": score, "word": word, "start": start, "end": start + len(word)}
