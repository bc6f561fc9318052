"""Embedding: a text becomes one vector, as the model's sentence-transformers files say."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError, LowerkitWarning
from lowerkit.pipelines.embedding import read_texts
from lowerkit.pte.stored_task import StoredTask
from lowerkit.recipes.checkpoint import Checkpoint, import_transformers
from lowerkit.recipes.tasks import samples
from lowerkit.recipes.tasks.limits import Limits
from lowerkit.recipes.tasks.sentence_transformers import Description, Normalize, Pooling, has_pooling, read_description
from lowerkit.recipes.tasks.text_input import TextInput, TextModel, store_tokenizer
from lowerkit.task import Difference, Task

_MAX_BATCH = 8


class _Embedder(TextModel):
    def __init__(self, model: Any, description: Description) -> None:
        super().__init__(model, "last_hidden_state")
        self.pooling, self.head = description.pooling, description.head

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        return self.head(self.pooling(super().forward(input_ids, attention_mask, token_type_ids), attention_mask))


class Embedding(Task):
    name, limits = "embedding", ("max_length",)
    # That bound is a cosine of about 0.97.
    measure, lossy_bound = "relative distance of an embedding", 0.25

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model, self._description = model, description = _load_encoder(checkpoint), _describe(checkpoint)
        self._text = text = TextInput(checkpoint, model, limits, own_limit=description.max_length, max_batch=_MAX_BATCH)
        width = self._embed(samples.SENTENCE).shape[1]
        settings = {**text.settings, "width": width, "prompt": description.prompt, "lower_case": description.lower_case}
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, store_tokenizer(text.tokenizer))
        self.methods = {"forward": text.make_method(_Embedder(model, description))}
        self.in_float = [description.pooling, *(layer for layer in description.head if isinstance(layer, Normalize))]
        self.samples = {**samples.make_texts(text.max_length), "a batch of texts": list(samples.TEXTS.values())}

    def compare(self, handler: Any, given: Any) -> Difference:
        wanted = torch.cat([self._embed(text) for text in read_texts(given)])
        distances = (handler.run(given) - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-12)
        return Difference(float(distances.max()), bound=1e-3)

    def _embed(self, text: str) -> Tensor:
        """Return the embedding of a text by itself, with no padding."""
        description = self._description
        text = description.prompt + text
        tokens = self._text.tokenize(text.lower() if description.lower_case else text)
        states = self._model(**tokens, return_dict=True).last_hidden_state
        return description.head(description.pooling(states, torch.ones_like(tokens["input_ids"])))


def _load_encoder(checkpoint: Checkpoint) -> Any:
    hf = import_transformers()
    # Of a T5, only the encoder is wanted, and sentence-transformers saves only that.
    has_encoder_class = type(checkpoint.config) in hf.MODEL_FOR_TEXT_ENCODING_MAPPING
    model = checkpoint.load_model(
        hf.AutoModelForTextEncoding if has_encoder_class else hf.AutoModel, may_lack=["pooler."]
    )
    if model.main_input_name != "input_ids":
        raise LowerkitError(f"embedding takes texts, and {checkpoint.name} takes {model.main_input_name}")
    return model


def _describe(checkpoint: Checkpoint) -> Description:
    if has_pooling(checkpoint):
        return read_description(checkpoint)
    warnings.warn(
        f"{checkpoint.name} has no sentence-transformers files that say how to pool it, so its embedding is the mean "
        "over the tokens, and is not normalized",
        LowerkitWarning,
        stacklevel=1,
    )
    return Description(Pooling(["mean"]), nn.Sequential())
