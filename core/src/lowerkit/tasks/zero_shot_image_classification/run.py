"""The methods `run` and `embed_text` of a model that has images and texts in one space."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Routine
from lowerkit.tasks.app import texts
from lowerkit.tasks.app.candidates import Candidates, list_candidate_options
from lowerkit.tasks.app.images import ImageRun
from lowerkit.tasks.app.run_method import App
from lowerkit.tasks.app.scores import compare_ranked, make_scores
from lowerkit.tasks.huggingface.samples import LABELS
from lowerkit.tasks.media.candidates import MOST_LABELS
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization import utf8
from lowerkit.tasks.tokenization.methods import make_text_parameter
from lowerkit.tasks.zero_shot_image_classification.pipeline import TEMPLATE


class ImageMatchingRun(ImageRun):
    result, reads_text = "scores", True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        self.options = [*list_candidate_options(TEMPLATE), *self.options]
        text = make_text_parameter("text", self.most_bytes)
        self.further_routines = {"embed_text": Routine(lambda given: self._embed(utf8.read(given)), [text])}

    def write(self, given: Array, options: Mapping[str, Any]) -> Array:
        candidates, width = Candidates(options), self.settings["width"]
        embeddings, image = self._embed_labels(candidates, options), self.call_model(given, options)[0][0]
        cosines = asm.full(candidates.count, 0, torch.float32, MOST_LABELS)
        for number in asm.each(candidates.count):
            cosines[number] = asm.sum_up(embeddings.narrow(number * width, (number + 1) * width, width) * image)
        return make_scores(cosines * self.settings["logit_scale"] + self.settings["logit_bias"], self.settings)

    def _embed_labels(self, candidates: Candidates, options: Mapping[str, Any]) -> Array:
        """Return the labels' embeddings in a row. They are kept, since a camera's frames come with the same labels."""
        width = self.settings["width"]
        asked = asm.cat(options["hypothesis_template"], asm.array([-1]), options["candidate_labels"])
        known, embeddings = asm.kept_array(asked.room), asm.kept_array(MOST_LABELS * width, dtype=torch.float32)
        is_known = asm.variable(False)
        with asm.when(known.size == asked.size):
            is_known.set(~(known != asked).any())
        with asm.when(~is_known):
            known.set(asm.empty())  # A call that fails leaves the embeddings unknown.
            embeddings.set(asm.full(candidates.count * width, 0, torch.float32, embeddings.room))
            for number, hypothesis in candidates.each_hypothesis():
                embeddings[asm.arange(width) + number * width] = self._embed(hypothesis)
            known.set(asked)
        return embeddings

    def _embed(self, codes: Array) -> Array:
        inputs = texts.make_inputs(self.tokenizer, self.settings, [self.tokenizer.encode(codes).ids])
        return asm.call("text_encoder", *inputs)[0][0]

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        [got] = self.ask(app, given, candidate_labels="\n".join(LABELS), hypothesis_template="{}")
        return compare_ranked(got, handler.run(given, candidate_labels=LABELS, hypothesis_template="{}"))
