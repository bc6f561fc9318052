"""The pipeline of image classification."""

from typing import Any

import torch

from lowerkit.tasks.labelling import Classifier
from lowerkit.tasks.media.frames import shoot
from lowerkit.tasks.media.images import read_image


class ImageClassifier(Classifier):
    def _compute_logits(self, given: Any) -> torch.Tensor:
        return self.methods["forward"](*shoot(read_image(given), self.stored.settings).arguments)
