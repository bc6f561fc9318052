"""The method `run` of a zero-shot classifier of texts."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app import texts
from lowerkit.tasks.app.candidates import Candidates, list_candidate_options
from lowerkit.tasks.app.run_method import App, Option, RunMethod
from lowerkit.tasks.huggingface.samples import LABELS
from lowerkit.tasks.media.candidates import MOST_LABELS
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.zero_shot_classification.pipeline import TEMPLATE

# The template that verification uses is short, so that it fits any model.
BRIEFLY = {"hypothesis_template": "{}"}


class ZeroShotRun(RunMethod):
    result, reads_text = "scores", True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        several = Option("multi_label", 0, "With 1, each label is scored by itself, so that several can be true.")
        self.options = [*list_candidate_options(TEMPLATE), several]

    def write(self, given: Array, options: Mapping[str, Any]) -> Array:
        settings, candidates = self.settings, Candidates(options)
        premise, limit = self.tokenizer.encode(utf8.read(given)).ids, settings["max_length"]
        entailed, margins = (asm.full(candidates.count, 0, torch.float32, MOST_LABELS) for _ in range(2))
        for number, hypothesis in candidates.each_hypothesis():
            second = self.tokenizer.encode(hypothesis).ids
            room = limit - self.tokenizer.find_frame(2).special_count - second.size
            asm.require(room >= 1, f"a label leaves no room for the text in the {limit} tokens of a call")
            start = 0 if settings["truncation_side"] == "right" else asm.larger(premise.size - room, 0)
            pair = [premise.narrow(start, start + room, limit), second]
            logits = asm.call("forward", *texts.make_inputs(self.tokenizer, settings, pair))[0][0]
            entailed[number] = logits[settings["entailment"]]
            margins[number] = logits[settings["entailment"]] - logits[settings["contradiction"]]
        scores = asm.variable(entailed.softmax())
        with asm.when((options["multi_label"] != 0) | (candidates.count == 1)):
            scores.set(margins.sigmoid())
        return scores

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        [got] = app(given, candidate_labels="\n".join(LABELS), **BRIEFLY)
        wanted = handler.run(given, candidate_labels=LABELS, **BRIEFLY)
        return got, torch.tensor([wanted["scores"][wanted["labels"].index(label)] for label in LABELS])
