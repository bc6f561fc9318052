"""Token classification, such as the recognition of names."""

from typing import Any

from lowerkit.pte.stored_task import StoredTask
from lowerkit.recipes.checkpoint import Checkpoint, import_transformers
from lowerkit.recipes.tasks import labels, samples
from lowerkit.recipes.tasks.limits import Limits
from lowerkit.recipes.tasks.text_input import TextInput, TextModel, store_tokenizer
from lowerkit.task import Difference, Task


class TokenClassification(Task):
    name, limits = "token-classification", ("max_length",)
    # Among many tokens there is always one near a border, whose score moves far. So fewer bits have no bound.
    measure = labels.SCORE_MEASURE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForTokenClassification)
        self._text = text = TextInput(checkpoint, model, limits)
        files = store_tokenizer(text.tokenizer) | labels.store_labels(labels.list_labels(model.config))
        self.stored = StoredTask(self.name, checkpoint.public_name, text.settings, files)
        self.methods = {"forward": text.make_method(TextModel(model, "logits"))}
        self.samples = samples.make_texts(text.max_length)

    def compare(self, handler: Any, given: Any) -> Difference:
        wanted = self._model(**self._text.tokenize(given)).logits[0].softmax(-1)
        _, got = handler.score_tokens(given)
        return labels.compare_scores(got, wanted, self.stored.read_labels(), bound=1e-3)
