"""Token classification, such as the recognition of names."""

from typing import Any

import torch

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels, samples
from lowerkit.tasks.huggingface.inputs.text_input import TextInput, TextModel, store_tokenizer
from lowerkit.tasks.labels import SCORE_MEASURE, compare_scores, store_labels
from lowerkit.tasks.recipe import Difference, Limits
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_recipe import TextRecipe
from lowerkit.tasks.token_classification.run import TaggingRun

_BOUND = 1e-3


class TokenClassification(TextRecipe):
    name, limits = "token-classification", ("max_length",)
    run_method = TaggingRun
    heads = "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"
    # Among many tokens there is always one near a border, whose score moves far. So fewer bits have no bound.
    measure = SCORE_MEASURE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        hf = import_transformers()
        model = checkpoint.load_model(hf.AutoModelForTokenClassification)
        self._text = text = TextInput(checkpoint, model, limits)
        self._labels = labels.list_labels(model.config)
        files = store_tokenizer(text.tokenizer) | store_labels(self._labels)
        self.stored = StoredTask(self.name, checkpoint.public_name, text.settings, files)
        self.methods = {"forward": text.make_method(TextModel(model, "logits"))}
        self.samples = samples.make_texts(text.max_length)
        # With these settings, transformers reads the first of the windows in which the handler reads a long text.
        text.tokenizer.model_max_length, text.tokenizer.truncation_side = text.max_length, "right"
        self._pipeline = hf.pipeline(self.name, model, tokenizer=text.tokenizer, device="cpu", ignore_labels=[])

    def compare(self, handler: Any, given: Any) -> Difference:
        """Compare the place of each token, and its score for the label that transformers gives it."""
        encoding, scores = handler.score_tokens(given)
        tokens = self._pipeline(given) if len(encoding) else []
        places = [
            place for place, added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True) if not added
        ]
        if len(encoding) > self._text.max_length:  # The rest of the first window may be labelled by the second.
            tokens = tokens[: len(tokens) // 2]
            places = places[: len(tokens)]
        if places != [(token["start"], token["end"]) for token in tokens]:
            return Difference(1, _BOUND, "other tokens", "those of the tokenizer")
        names = [str(token["entity"]) for token in tokens]
        got = [
            max(score for label, score in zip(self._labels, scores[token["index"]], strict=True) if label == name)
            for token, name in zip(tokens, names, strict=True)
        ]
        wanted = [float(token["score"]) for token in tokens]
        return compare_scores(torch.tensor(got), torch.tensor(wanted), names, _BOUND)
