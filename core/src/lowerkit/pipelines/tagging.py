"""The pipeline of token classification, which finds the entities in a text."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from lowerkit.pipelines.handler import Handler, Methods
from lowerkit.pipelines.text import Tokenizer, read_text
from lowerkit.pte.stored_task import StoredTask

_OUTSIDE = "O"
# In the schemes BIO, BIOES and BILOU, a label starts with a letter that tells where in its entity the word is.
_OPENING, _CLOSING, _ALL_MARKS = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-"), ("B-", "I-", "E-", "L-", "S-", "U-")


@dataclass
class _Word:
    label: str
    score: float
    start: int
    end: int

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(_ALL_MARKS) else self.label

    def continues(self, before: "_Word") -> bool:
        return (
            self.kind == before.kind and not self.label.startswith(_OPENING) and not before.label.startswith(_CLOSING)
        )


class Tagger(Handler):
    medium = "text"

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer, self._labels = Tokenizer(stored), stored.read_labels()

    def run(self, given: Any, /) -> list[dict[str, Any]]:
        text = read_text(given, "a text or a list of them")
        entities: list[list[_Word]] = []
        for word in self._list_words(*self.score_tokens(text)):
            if entities and word.continues(entities[-1][-1]):
                entities[-1].append(word)
            else:
                entities.append([word])
        described = [_describe(words, text) for words in entities if words[0].label != _OUTSIDE]
        return [entity for entity in described if entity["word"]]

    def score_tokens(self, text: str) -> tuple[Any, torch.Tensor]:
        """Return the text's encoding, and the score of each label for each of its tokens."""
        encoding = self._tokenizer.encode(text)
        return encoding, self.methods["forward"](*self._tokenizer.make_inputs([encoding]))[0].softmax(-1)

    def _list_words(self, encoding: Any, scores: torch.Tensor) -> Iterator[_Word]:
        """Give each word the label of its first token, which is the only one that such a model is trained on."""
        words: dict[int, _Word] = {}
        for number, (start, end), row in zip(encoding.word_ids, encoding.offsets, scores, strict=True):
            if number in words:
                words[number].end = end
            elif number is not None:  # A special token belongs to no word.
                words[number] = _Word(self._labels[int(row.argmax())], float(row.max()), start, end)
        yield from words.values()


def _describe(words: list[_Word], text: str) -> dict[str, Any]:
    end = words[-1].end
    word = text[words[0].start : end].lstrip()  # Some tokenizers count the space before a word as part of it.
    score = fmean(one.score for one in words)
    return {"label": words[0].kind, "score": score, "word": word, "start": end - len(word), "end": end}
