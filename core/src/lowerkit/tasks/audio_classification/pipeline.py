"""The pipeline of audio classification."""

from typing import Any

import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.labelling import Classifier
from lowerkit.tasks.media.audio import read_windows


class AudioClassifier(Classifier):
    def _compute_logits(self, given: Any) -> torch.Tensor:
        """Return the mean over the windows of a recording, in which each counts by its length."""
        weighted, total = torch.zeros(()), 0
        for window in read_windows(given, self.stored.settings):
            weighted, total = weighted + self.methods["forward"](window) * len(window), total + len(window)
        if not total:
            raise LowerkitError("the audio has no samples, so there is nothing to classify")
        return weighted / total
