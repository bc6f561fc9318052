"""Text classification, of one text or of a pair, as a reranker does it."""

from typing import Any

from lowerkit.pipelines.classification import read_pair
from lowerkit.pte.stored_task import StoredTask
from lowerkit.recipes.checkpoint import Checkpoint, import_transformers
from lowerkit.recipes.tasks import labels, samples
from lowerkit.recipes.tasks.limits import Limits
from lowerkit.recipes.tasks.text_input import TextInput, TextModel, store_tokenizer
from lowerkit.task import Difference, Task


class TextClassification(Task):
    name, limits = "text-classification", ("max_length",)
    measure, lossy_bound = labels.SCORE_MEASURE, labels.LOSSY_SCORE_BOUND

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForSequenceClassification)
        self._text = text = TextInput(checkpoint, model, limits, takes_pairs=True)
        settings = {**text.settings, "scores": labels.choose_score_function(model.config)}
        files = store_tokenizer(text.tokenizer) | labels.store_labels(labels.list_labels(model.config))
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, files)
        self.methods = {"forward": text.make_method(TextModel(model, "logits"))}
        self.samples = {**samples.make_texts(text.max_length), "a pair": ("How did Anna travel?", samples.SENTENCE)}

    def compare(self, handler: Any, given: Any) -> Difference:
        logits = self._model(**self._text.tokenize(*read_pair(given))).logits[0]
        return labels.compare_with_logits(handler.score(given), logits, self.stored, bound=1e-3)
