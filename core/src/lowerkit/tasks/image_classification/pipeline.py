"""The pipeline of image classification."""

from typing import Any

import torch

from lowerkit.tasks.labelling import Classifier
from lowerkit.tasks.media.images import make_pixels, read_image


class ImageClassifier(Classifier):
    def _compute_logits(self, given: Any) -> torch.Tensor:
        return self.methods["forward"](make_pixels(read_image(given), self.stored.settings["max_side"]))
