"""The method `run` of a classifier of images."""

from collections.abc import Mapping
from typing import Any

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Parameter
from lowerkit.tasks.app.run_method import App, RunMethod
from lowerkit.tasks.app.scores import compare_ranked, make_scores
from lowerkit.tasks.preparation import photo


class ImageClassificationRun(RunMethod):
    result = "scores"

    @property
    def parameter(self) -> Parameter:
        return photo.make_parameter(self.settings)

    def write(self, given: Array, _options: Mapping[str, Any]) -> Array:
        return make_scores(asm.call("forward", given)[0][0], self.settings)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        return compare_ranked(app(given)[0], handler.run(given, top_k=None))
