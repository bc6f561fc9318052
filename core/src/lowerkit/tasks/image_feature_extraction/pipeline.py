"""The pipeline of image embedding."""

from typing import Any

from torch import Tensor

from lowerkit.tasks.handler import Handler
from lowerkit.tasks.media.embeddings import format_embeddings
from lowerkit.tasks.media.frames import shoot
from lowerkit.tasks.media.images import read_image


class ImageEmbedder(Handler):
    tensor_name = "embeddings"

    def run(self, given: Any, /) -> Tensor:
        """Return the pooled result, as [1, width]."""
        return self.methods["forward"](*shoot(read_image(given), self.stored.settings).arguments).clone()

    def format_result(self, result: Any, /) -> str:
        return format_embeddings(result)
