"""Extractive question answering, by a model such as DistilBERT on SQuAD."""

from typing import Any

import torch
from torch import Tensor

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.inputs.text_input import TextInput, TextModel, load_tokenizer, store_tokenizer
from lowerkit.tasks.labels import SCORE_MEASURE, compare_scores
from lowerkit.tasks.question_answering.pipeline import MOST_OVERLAP, read_question
from lowerkit.tasks.question_answering.run import AnsweringRun
from lowerkit.tasks.recipe import Difference, Limits
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_recipe import TextRecipe

_BOUND = 1e-3
# Models are trained on SQuAD in windows of this number of tokens.
_USUAL_LENGTH = 384
# A window of fewer tokens has no room for a question, its special tokens and some context.
_LEAST_LENGTH = 16


class _SpanModel(TextModel):
    """Returns for each token the logits of the answer's starting there and of its ending there."""

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        outputs = self.call_model(input_ids, attention_mask, token_type_ids)
        return torch.stack([outputs.start_logits, outputs.end_logits], -1)


class QuestionAnswering(TextRecipe):
    name, limits = "question-answering", ("max_length",)
    run_method = AnsweringRun
    heads = "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES"
    # Where two answers are about as good, fewer bits move their scores far. So those have no bound.
    measure = SCORE_MEASURE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._model = model = checkpoint.load_model(import_transformers().AutoModelForQuestionAnswering)
        tokenizer = load_tokenizer(checkpoint)
        if tokenizer.padding_side != "right":
            raise LowerkitError(f"{checkpoint.name} reads the context before the question, which lowerkit cannot do")
        usual = min(tokenizer.model_max_length, _USUAL_LENGTH)
        self._text = text = TextInput(checkpoint, model, limits, tokenizer=tokenizer, own_limit=usual, takes_pairs=True)
        if text.max_length < _LEAST_LENGTH:
            raise LowerkitError(f"question-answering needs a max_length of {_LEAST_LENGTH}, not {text.max_length}")
        self.stored = StoredTask(self.name, checkpoint.public_name, text.settings, store_tokenizer(tokenizer))
        self.methods = {"forward": text.make_method(_SpanModel(model, ""))}
        self.samples = {label: ("Who?", context) for label, context in samples.make_texts(text.max_length).items()}

    def compare(self, handler: Any, given: Any) -> Difference:
        """Compare each token's probabilities, in the windows that transformers' tokenizer cuts."""
        question, context = read_question(given)
        tokenizer, limit = self._text.tokenizer, self._text.max_length
        room = limit - tokenizer.num_special_tokens_to_add(pair=True) - len(tokenizer.tokenize(question))
        cutting = {"truncation": "only_second", "max_length": limit, "stride": min(room // 2, MOST_OVERLAP)}
        windows = tokenizer([question], [context], return_overflowing_tokens=True, **cutting)
        wanted = [torch.zeros(0, 2)]
        for number in range(len(windows["input_ids"])):
            outputs = self._model(**{name: torch.tensor([windows[name][number]]) for name in self._text.names})
            rows = [0, *(place for place, sequence in enumerate(windows.sequence_ids(number)) if sequence == 1)]
            wanted.append(torch.cat([outputs.start_logits, outputs.end_logits]).T[rows].softmax(0)[1:])
        got = [torch.stack([one.starts, one.ends], 1) for one in handler.score_windows(question, context)]
        return compare_scores(torch.cat([wanted[0], *got]), torch.cat(wanted), ["a start", "an end"], _BOUND)
