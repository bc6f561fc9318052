"""Text classification, of one text or of a pair, as a reranker does it."""

from typing import Any

import torch

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import labels, samples
from lowerkit.tasks.huggingface.inputs.text_input import TextInput, TextModel, store_tokenizer
from lowerkit.tasks.huggingface.sentences.sentence_model import SentenceModel
from lowerkit.tasks.huggingface.sentences.sentence_transformers import CROSS_ENCODER, find_kind, read_description
from lowerkit.tasks.labels import LOSSY_SCORE_BOUND, SCORE_MEASURE, compare_findings, compare_scores, store_labels
from lowerkit.tasks.recipe import Difference, Fit, Limits
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_classification.pipeline import read_pair
from lowerkit.tasks.text_classification.run import TextClassificationRun
from lowerkit.tasks.text_recipe import TextRecipe

_BOUND = 1e-3
_QUESTION = "How did Anna travel?"


class TextClassification(TextRecipe):
    name, limits = "text-classification", ("max_length",)
    run_method = TextClassificationRun
    heads = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
    measure, lossy_bound = SCORE_MEASURE, LOSSY_SCORE_BOUND

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        hf = import_transformers()
        model = checkpoint.load_model(hf.AutoModelForSequenceClassification)
        self._text = text = TextInput(checkpoint, model, limits, takes_pairs=True)
        settings = {**text.settings, "scores": labels.choose_score_function(model.config)}
        files = store_tokenizer(text.tokenizer) | store_labels(labels.list_labels(model.config))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"forward": text.make_method(TextModel(model, "logits"))}
        pairs = {"a pair": (_QUESTION, samples.SENTENCE), **_make_long_pair(text.max_length)}
        self.samples = {**samples.make_texts(text.max_length), **pairs}
        self._pipeline = hf.pipeline(self.name, model, tokenizer=text.tokenizer, device="cpu")

    def compare(self, handler: Any, given: Any) -> Difference:
        text, second = read_pair(given)
        # In lists, since the tokenizer would take an empty second text for none.
        named = {"text": [text], "text_pair": None if second is None else [second]}
        wanted = self._pipeline(named, top_k=None, truncation=True, max_length=self._text.max_length)
        return compare_findings(handler.run(given, top_k=None), wanted, _BOUND)


class CrossEncoding(TextRecipe):
    """A classifier of pairs that sentence-transformers saved, and whose scores are those of its `predict`."""

    name, limits = TextClassification.name, TextClassification.limits
    run_method = TextClassificationRun
    measure, lossy_bound = TextClassification.measure, TextClassification.lossy_bound

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        return Fit.DECLARED if find_kind(checkpoint) == CROSS_ENCODER else Fit.NONE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        description = read_description(checkpoint, CROSS_ENCODER)
        self._model = model = SentenceModel(checkpoint, limits, description, CROSS_ENCODER)
        settings = {**model.settings, "scores": "sigmoid" if model.has_sigmoid else "none", "reads_pairs": True}
        names = labels.list_labels(checkpoint.config)
        if len(names) != model.width:
            names = [f"LABEL_{index}" for index in range(model.width)]
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, model.files | store_labels(names))
        self.methods, self.in_float, self.reference = {"forward": model.method}, model.in_float, model.reference
        answers = {f"a question and {label}": (_QUESTION, text) for label, text in samples.TEXTS.items()}
        self.samples = answers | _make_long_pair(model.text.max_length)

    def compare(self, handler: Any, given: Any) -> Difference:
        pair, names = read_pair(given), self.stored.read_labels()
        prompts = self._model.list_prompt_names(pair)
        got = torch.stack([handler.score(given, name) for name in prompts])
        wanted = torch.stack([self._model.compute_reference(*pair, name) for name in prompts])
        return compare_scores(got, wanted, names, _BOUND)


def _make_long_pair(max_length: int) -> dict[str, tuple[str, str]]:
    long = samples.make_long_text(max_length)
    return {"a pair that is too long": (long, f"{_QUESTION} {long}")}
