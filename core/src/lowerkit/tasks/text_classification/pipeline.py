"""The pipeline of text classification."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.handler import Methods
from lowerkit.tasks.labelling import Labeller, list_best, make_scores
from lowerkit.tasks.media.options import read_count
from lowerkit.tasks.media.text import Tokenizer, choose_prompt, pad_to_listed_length, read_text, split_texts
from lowerkit.tasks.stored import StoredTask


def read_pair(given: Any) -> tuple[str, str | None]:
    """Return the first text, and the second if there is one."""
    if isinstance(given, Mapping) and "text" in given and set(given) <= {"text", "text_pair"}:
        given = [given[key] for key in ("text", "text_pair") if key in given]
    if (texts := split_texts(given)) is None:
        texts = [given]
    if len(texts) not in (1, 2):
        raise LowerkitError(f"a pair has two texts, not {len(texts)}. Give a batch as one list, of texts or of pairs")
    first, *others = (read_text(text, "a text or a pair of texts") for text in texts)
    return first, others[0] if others else None


class TextClassifier(Labeller):
    takes_several = True

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)

    def split_batch(self, given: Any, /) -> list[Any] | None:
        """A tuple of texts is a pair, and a list is a batch."""
        if isinstance(given, tuple) and given and isinstance(given[0], str):
            return None
        batch = split_texts(given)
        if self.stored.settings.get("reads_pairs") and batch and len(batch) == 2 and isinstance(batch[0], str):
            raise LowerkitError(
                "this model scores pairs, and a list of two texts would be a batch of two. Give a pair as a tuple"
            )
        return batch

    def run(self, given: Any, /, *, top_k: int | None = 5, prompt_name: str | None = None) -> list[dict[str, Any]]:
        count = None if top_k is None else read_count("top_k", top_k)
        return list_best(self._labels, self.score(given, prompt_name), count)

    def score(self, given: Any, prompt_name: str | None = None) -> torch.Tensor:
        """Return the score of each label."""
        (text, second), prompt = read_pair(given), choose_prompt(self.stored.settings, prompt_name)
        inputs = self._tokenizer.make_inputs([self._tokenizer.encode(prompt + text, second)], prompt)
        return make_scores(
            self.methods["forward"](*pad_to_listed_length(self.stored.settings, inputs))[0],
            self.stored.settings["scores"],
        )
