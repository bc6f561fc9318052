"""The pipeline of embedding."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lowerkit.pipelines.handler import Handler, Methods
from lowerkit.pipelines.text import Tokenizer, read_text
from lowerkit.pte.stored_task import StoredTask


def read_texts(given: Any) -> list[str]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return [read_text(text, "a text or a list of them") for text in (given if is_several else [given])]


class Embedder(Handler):
    medium = "text"

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)

    def run(self, given: Any, /) -> torch.Tensor:
        settings = self.stored.settings
        texts = [settings["prompt"] + text for text in read_texts(given)]
        encodings = [self._tokenizer.encode(text.lower() if settings["lower_case"] else text) for text in texts]
        embeddings = torch.empty(len(texts), settings["width"])
        # Texts of a like length share a batch, so that little of it is padding.
        order = sorted(range(len(texts)), key=lambda index: len(encodings[index]))
        for start in range(0, len(order), settings["max_batch"]):
            batch = order[start : start + settings["max_batch"]]
            inputs = self._tokenizer.make_inputs([encodings[index] for index in batch])
            embeddings[batch] = self.methods["forward"](*inputs)
        return embeddings
