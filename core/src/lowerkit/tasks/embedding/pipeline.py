"""The pipeline of embedding."""

from functools import partial
from typing import Any

import torch

from lowerkit.tasks.handler import Handler, Methods
from lowerkit.tasks.media.embeddings import format_embeddings
from lowerkit.tasks.media.text import Tokenizer, choose_prompt, pad_to_listed_length, read_text, split_texts
from lowerkit.tasks.media.warning import map_batch
from lowerkit.tasks.stored import StoredTask


class Embedder(Handler):
    takes_several, tensor_name = True, "embeddings"

    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)

    def split_batch(self, _given: Any, /) -> None:
        """`run` takes a whole batch, and gives one tensor for it."""

    def run(self, given: Any, /, *, prompt_name: str | None = None) -> torch.Tensor:
        settings = self.stored.settings
        texts, prompt = split_texts(given), choose_prompt(settings, prompt_name)
        encode = partial(self._encode, prompt)
        encodings = [encode(given)] if texts is None else map_batch(encode, texts)
        embeddings = torch.empty(len(encodings), settings["width"])
        # Texts of a like length share a batch, so that little of it is padding.
        order = sorted(range(len(encodings)), key=lambda index: len(encodings[index]))
        for start in range(0, len(order), settings["max_batch"]):
            batch = order[start : start + settings["max_batch"]]
            inputs = self._tokenizer.make_inputs([encodings[index] for index in batch], prompt)
            embeddings[batch] = self.methods["forward"](*pad_to_listed_length(settings, inputs))
        return embeddings

    def format_result(self, result: Any, /) -> str:
        return format_embeddings(result)

    def _encode(self, prompt: str, given: Any) -> Any:
        text = prompt + read_text(given, "a text or a list of them")
        return self._tokenizer.encode(text.lower() if self.stored.settings["lower_case"] else text)
