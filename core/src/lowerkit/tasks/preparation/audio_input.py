"""How a task's program reads a waveform."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from lowerkit.errors import LowerkitError
from lowerkit.settings import Method
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.audio import pad_window, read_windows
from lowerkit.tasks.preparation import samples

_DEFAULT_SECONDS = 30
# A model's convolutions need some frames, so the pipeline pads a shorter clip with silence.
_LEAST_SECONDS = 0.1


class Waveform(nn.Module):
    """The samples as a batch of one, with a mean of 0 and a variance of 1 if the model wants that."""

    def __init__(self, *, normalizes: bool, window: int | None = None) -> None:
        """With a `window`, silence follows the clip up to that number of samples."""
        super().__init__()
        self._normalizes, self._window = normalizes, window

    def forward(self, waveform: Tensor) -> Tensor:
        if self._normalizes:
            centered = waveform - waveform.mean(0, keepdim=True)
            waveform = centered / (centered.square().mean(0, keepdim=True) + 1e-7).sqrt()
        return (fill_with_silence(waveform, self._window) if self._window else waveform)[None]


class AudioInput:
    """The waveform that one method takes: float32 of [samples], from -1 to 1."""

    def __init__(self, preprocess: nn.Module, rate: int, window: int | None, limits: Limits) -> None:
        """`window` is the most samples that `preprocess` takes, if it has such a bound."""
        if window and limits.max_seconds is not None:
            raise LowerkitError(f"max_seconds does not apply to this model, whose window is {window / rate:.3g} s")
        most = window or int((limits.max_seconds or _DEFAULT_SECONDS) * rate)
        least = min(int(_LEAST_SECONDS * rate), most // 2)
        self.settings = {"sampling_rate": rate, "min_samples": least, "max_samples": most}
        self.preprocess, self.samples = preprocess, samples.make_clips(rate, most)

    def read_first_window(self, given: Any) -> Tensor:
        """Return as much of a recording as one call takes, which is what can be compared with the model's library."""
        return next(read_windows(given, self.settings), pad_window(torch.zeros(0), self.settings))

    def make_method(self, module: nn.Module, **options: Any) -> Method:
        length = Dim("samples", min=self.settings["min_samples"], max=self.settings["max_samples"])
        return Method(module.eval(), dynamic_shapes=({0: length},), **options)


def fill_with_silence(waveform: Tensor, count: int) -> Tensor:
    """Return this number of samples, with silence after the clip. The size of the result is the same for every clip."""
    return torch.cat([waveform, waveform.new_zeros(count)])[:count]
