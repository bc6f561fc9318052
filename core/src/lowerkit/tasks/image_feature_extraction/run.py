"""The method `run` of an embedder of images."""

from collections.abc import Mapping
from typing import Any

from lowerkit.assembly import Array
from lowerkit.tasks.app.images import ImageRun
from lowerkit.tasks.app.run_method import App


class ImageEmbeddingRun(ImageRun):
    result = "embedding"

    def write(self, given: Array, options: Mapping[str, Any]) -> Array:
        return self.call_model(given, options)[0][0]

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        return self.ask(app, given)[0], handler.run(given)[0]
