"""Embedding: a text becomes one vector, as the model's sentence-transformers files say."""

import warnings
from typing import Any

import torch

from lowerkit.errors import LowerkitWarning
from lowerkit.tasks.embedding.run import EmbeddingRun
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.sentences import sentence_transformers
from lowerkit.tasks.huggingface.sentences.pooling import Pooling
from lowerkit.tasks.huggingface.sentences.sentence_model import SentenceModel
from lowerkit.tasks.huggingface.sentences.sentence_transformers import Description
from lowerkit.tasks.media.text import split_texts
from lowerkit.tasks.recipe import Checkpoint, Difference, Fit, Limits
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_recipe import TextRecipe

_BOUND = 1e-3


class Embedding(TextRecipe):
    name, limits = "embedding", ("max_length",)
    run_method = EmbeddingRun
    # That bound is a cosine of about 0.97.
    measure, lossy_bound = "relative distance of an embedding", 0.25

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        if sentence_transformers.find_kind(checkpoint) not in (None, sentence_transformers.CROSS_ENCODER):
            return Fit.DECLARED
        if _needs_more_than_text(checkpoint):
            return Fit.NONE
        saved_as = checkpoint.architecture
        has_no_head = saved_as and saved_as.__name__ in checkpoint.list_classes("MODEL_MAPPING_NAMES")
        return Fit.LIKELY if has_no_head and saved_as.main_input_name == "input_ids" else Fit.POSSIBLE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        kind = sentence_transformers.EMBEDDER if sentence_transformers.has_modules(checkpoint) else None
        description = (
            sentence_transformers.read_description(checkpoint, kind) if kind else Description(Pooling(["mean"]))
        )
        self._model = model = SentenceModel(checkpoint, limits, description, kind)
        if not kind:
            warnings.warn(
                f"{checkpoint.name} has no sentence-transformers files that say how to pool it, so its embedding is "
                "the mean over the tokens, and is not normalized",
                LowerkitWarning,
                stacklevel=1,
            )
        # The stored tokenizer puts a text in lower case by itself, if that is asked for.
        settings = {**model.settings, "width": model.width, "lower_case": False, "similarity": description.similarity}
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, model.files)
        self.methods, self.in_float, self.reference = {"forward": model.method}, model.in_float, model.reference
        self.samples = {**samples.make_texts(model.text.max_length), "a batch of texts": list(samples.TEXTS.values())}

    def compare(self, handler: Any, given: Any) -> Difference:
        if (texts := split_texts(given)) is None:
            texts = [given]
        distances = [torch.zeros(1)]
        for name in self._model.list_prompt_names(texts):
            for text, got in zip(texts, handler.run(texts, prompt_name=name), strict=True):
                wanted = self._model.compute_reference(text, None, name)
                if got.shape != wanted.shape:
                    return Difference(1, _BOUND, f"{len(got)} values", f"{len(wanted)}")
                distances.append((got - wanted).norm()[None] / wanted.norm().clamp(min=1e-12))
        return Difference(float(torch.cat(distances).max()), _BOUND)


def _needs_more_than_text(checkpoint: Checkpoint) -> bool:
    """Return whether the bare model gives no states for tokens alone, as CLIP and a synthesizer of speech do not."""
    tables = ("MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES", "MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES")
    is_language_model = bool(checkpoint.list_classes("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"))
    return any(map(checkpoint.list_classes, tables)) or bool(checkpoint.list_other_senses() and not is_language_model)
