"""The method `run` of a classifier of texts or of pairs."""

from collections.abc import Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app import texts
from lowerkit.tasks.app.run_method import App, Option, RunMethod
from lowerkit.tasks.app.scores import make_scores
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_classification.pipeline import read_pair
from lowerkit.tasks.tokenization import utf8


class TextClassificationRun(RunMethod):
    result, reads_text = "scores", True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        pair = Option("text_pair", "", "The second text of a pair, or empty for a single text.", self.most_bytes)
        self.options = [pair, *texts.list_prompt_option(self.settings)]

    def write(self, given: Array, options: Mapping[str, Any]) -> Array:
        settings, tokenizer, second = self.settings, self.tokenizer, options["text_pair"]
        prompt, hidden = texts.read_prompt(settings, options)
        first = tokenizer.encode(asm.cat(prompt, utf8.read(given))).ids
        inputs = texts.make_inputs(tokenizer, settings, [first], hidden)
        with asm.when(second.size > 0):
            of_pair = texts.make_inputs(tokenizer, settings, [first, tokenizer.encode(second).ids], hidden)
            for one, new in zip(inputs, of_pair, strict=True):
                one.set(new)
        return make_scores(asm.call("forward", *inputs)[0][0], settings)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        text, second = read_pair(given)
        return app(text, text_pair=second or "")[0], handler.score(given)
