"""The pipeline of a model that has images and texts in one space."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lowerkit.tasks.handler import Handler, Methods
from lowerkit.tasks.labelling import list_best, make_scores
from lowerkit.tasks.media.candidates import MOST_LABELS, make_hypotheses, read_candidates
from lowerkit.tasks.media.embeddings import format_embeddings
from lowerkit.tasks.media.frames import shoot
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.media.text import Tokenizer, pad_to_listed_length, read_text
from lowerkit.tasks.stored import StoredTask

TEMPLATE = "This is a photo of {}."


class ImageMatcher(Handler):
    def __init__(self, stored: StoredTask, methods: Methods) -> None:
        super().__init__(stored, methods)
        self._tokenizer = Tokenizer(stored)
        self._embed_label = lru_cache(MOST_LABELS)(self._embed_text)  # The same labels come with many images.

    def run(self, given: Any, /, *, candidate_labels: Any = None, hypothesis_template: str = TEMPLATE) -> Any:
        """Return the labels with their scores. Without any, return the embedding of an image or of `{"text": text}`."""
        if candidate_labels is None and isinstance(given, Mapping) and given.keys() == {"text"}:
            return self._embed_text(read_text(given["text"]))
        settings, labels = self.stored.settings, None if candidate_labels is None else read_candidates(candidate_labels)
        hypotheses = make_hypotheses(hypothesis_template, labels or [])
        image = self.methods["forward"](*shoot(read_image(given), settings).arguments).clone()
        if labels is None:
            return image
        cosines = torch.cat(list(map(self._embed_label, hypotheses))) @ image[0]
        logits = cosines * settings["logit_scale"] + settings["logit_bias"]
        return list_best(labels, make_scores(logits, settings["scores"]), None)

    def format_result(self, result: Any, /) -> str:
        if isinstance(result, Tensor):
            return format_embeddings(result)
        return "\n".join(f"{found['score']:.4f}  {found['label']}" for found in result)

    def _embed_text(self, text: str) -> Tensor:
        inputs = self._tokenizer.make_inputs([self._tokenizer.encode(text)])
        return self.methods["text_encoder"](*pad_to_listed_length(self.stored.settings, inputs)).clone()
