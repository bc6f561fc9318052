"""The method `run` of an embedding model."""

from collections.abc import Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array
from lowerkit.tasks.app import texts
from lowerkit.tasks.app.run_method import App, RunMethod
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.tokenization import utf8


class EmbeddingRun(RunMethod):
    result, reads_text = "embedding", True

    def __init__(self, stored: StoredTask) -> None:
        super().__init__(stored)
        self.options = texts.list_prompt_option(self.settings)

    def write(self, given: Array, options: Mapping[str, Any]) -> Array:
        prompt, hidden = texts.read_prompt(self.settings, options)
        ids = self.tokenizer.encode(asm.cat(prompt, utf8.read(given))).ids
        return asm.call("forward", *texts.make_inputs(self.tokenizer, self.settings, [ids], hidden))[0][0]

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any] | None:
        if not isinstance(given, str):
            return None
        names = [None, *self.settings["prompts"]] if self.options else [None]
        got = [app(given, prompt_name=name or "")[0] for name in names]
        return got, [handler.run(given, prompt_name=name)[0] for name in names]
