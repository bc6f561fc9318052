"""The method `run` of a classifier of audio."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Parameter
from lowerkit.tasks.app import recordings
from lowerkit.tasks.app.run_method import App, RunMethod
from lowerkit.tasks.app.scores import compare_ranked, make_scores


class AudioClassificationRun(RunMethod):
    result = "scores"

    @property
    def parameter(self) -> Parameter:
        return recordings.make_audio_parameter(self.settings)

    def write(self, given: Array, _options: Mapping[str, Any]) -> Array:
        """Take the mean of the logits over the windows, in which each counts by its length."""
        asm.require(given.size > 0, "the audio has no samples, so there is nothing to classify")
        recordings.require_samples(given)
        samples, weighted, total = asm.variable(given), asm.full(len(self.labels), 0, torch.float32), asm.variable(0)
        with asm.loop() as windows:
            windows.leave_unless(samples.size > 0)
            window = recordings.cut_window(samples, self.settings)
            weighted.set(weighted + asm.call("forward", window)[0][0] * window.size)
            total.set(total + window.size)
        return make_scores(weighted / total, self.settings)

    def compare(self, app: App, handler: Any, given: Any) -> tuple[Any, Any]:
        return compare_ranked(app(given)[0], handler.run(given, top_k=None))
