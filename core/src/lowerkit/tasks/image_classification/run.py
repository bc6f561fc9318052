"""The method `run` of a classifier of images."""

from collections.abc import Mapping
from typing import Any

from lowerkit.assembly import Array
from lowerkit.tasks.app.images import ImageRun
from lowerkit.tasks.app.run_method import App
from lowerkit.tasks.app.scores import compare_ranked, make_scores


class ImageClassificationRun(ImageRun):
    result = "scores"

    def write(self, given: Array, options: Mapping[str, Any]) -> Array:
        return make_scores(self.call_model(given, options)[0][0], self.settings)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        return compare_ranked(self.ask(app, given)[0], handler.run(given, top_k=None))
