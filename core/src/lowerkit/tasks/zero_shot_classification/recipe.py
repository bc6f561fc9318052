"""Zero-shot classification of texts, by a model of natural language inference such as BART on MNLI."""

from typing import Any

from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.inputs.text_input import TextInput, TextModel, store_tokenizer
from lowerkit.tasks.labels import LOSSY_SCORE_BOUND, SCORE_MEASURE, compare_findings
from lowerkit.tasks.recipe import Difference, Fit, Limits
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_recipe import TextRecipe
from lowerkit.tasks.zero_shot_classification.run import BRIEFLY, ZeroShotRun

_BOUND = 1e-3


class ZeroShotClassification(TextRecipe):
    name, limits = "zero-shot-classification", ("max_length",)
    run_method = ZeroShotRun
    heads = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
    measure, lossy_bound = SCORE_MEASURE, LOSSY_SCORE_BOUND

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        """Such a model is a classifier of pairs too, which it stays unless the user names this task."""
        return Fit.NONE if _find_entailment(checkpoint.config) is None else min(super().fit(checkpoint), Fit.POSSIBLE)

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        hf = import_transformers()
        model = checkpoint.load_model(hf.AutoModelForSequenceClassification)
        text, entailment = TextInput(checkpoint, model, limits, takes_pairs=True), _find_entailment(model.config)
        # As in transformers, the label at the other end stands for a contradiction.
        contradiction = model.config.num_labels - 1 if entailment == 0 else 0
        settings = {**text.settings, "entailment": entailment, "contradiction": contradiction}
        self.stored = StoredTask(self.name, checkpoint.public_name, settings, store_tokenizer(text.tokenizer))
        self.methods = {"forward": text.make_method(TextModel(model, "logits"))}
        self.samples = samples.make_texts(text.max_length)
        text.tokenizer.model_max_length = text.max_length
        self._pipeline = hf.pipeline(self.name, model, tokenizer=text.tokenizer, device="cpu")

    def exercise(self, handler: Any, given: Any) -> None:
        handler.run(given, candidate_labels=samples.LABELS, **BRIEFLY)

    def compare(self, handler: Any, given: Any) -> Difference:
        options = {"candidate_labels": samples.LABELS, "multi_label": True, **BRIEFLY}
        got, wanted = (_list_findings(run(given, **options)) for run in (handler.run, self._pipeline))
        return compare_findings(got, wanted, _BOUND)


def _find_entailment(config: Any) -> int | None:
    labels = getattr(config, "label2id", None) or {}
    return next((int(number) for label, number in labels.items() if str(label).lower().startswith("entail")), None)


def _list_findings(result: Any) -> list[dict[str, Any]]:
    return [{"label": label, "score": score} for label, score in zip(result["labels"], result["scores"], strict=True)]
