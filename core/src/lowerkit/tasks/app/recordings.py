"""Takes a recording from an app, and cuts it into the windows that a model reads."""

from collections.abc import Mapping
from typing import Any

import torch

from lowerkit import assembly as asm
from lowerkit.assembly import Array, Number, Parameter
from lowerkit.tasks.app.run_method import Option
from lowerkit.tasks.media.audio import LOUDEST, plan_search_for_pause

CONTINUES = Option("continues", 0, "1 if more of the recording follows in a later call, and 0 if this is its end.")
# One call takes this much of a recording. Memory is planned for it.
_MOST_SECONDS = 300


def make_audio_parameter(settings: Mapping[str, Any]) -> Parameter:
    most = max(_MOST_SECONDS * settings["sampling_rate"], settings["max_samples"])
    return Parameter("audio", torch.float32, ["samples"], [most])


def require_samples(audio: Array) -> None:
    asm.require(~(~(audio.abs() <= LOUDEST)).any(), "the samples must be numbers from -1 to 1")


def cut_window(samples: Array, settings: Mapping[str, Any]) -> Array:
    """Take the next window off the front of a variable. It ends at a pause, unless it is the last."""
    most, (pause, start) = settings["max_samples"], plan_search_for_pause(settings)
    end = asm.variable(samples.size)
    with asm.when(end > most):
        searched = samples.narrow(start, most, most - start).to(torch.float64)
        energy = (searched * searched).cumsum()
        end.set(start + (energy[pause:] - energy[:-pause]).argmin() + pause // 2)
    window = pad_window(samples.narrow(0, end, most), settings)
    samples.set(samples[end:])
    return window


def pad_window(window: Array, settings: Mapping[str, Any]) -> Array:
    """Add silence to a window that is shorter than a model takes."""
    padded = asm.cat(window, asm.full(settings["min_samples"], 0, torch.float32))
    return padded.narrow(0, asm.larger(window.size, settings["min_samples"]), settings["max_samples"])


class AudioBuffer:
    """Keeps the samples that have not been read yet from one call to the next.

    Attributes:
        is_new: This call starts a recording.
    """

    def __init__(self, given: Array, continues: Number, is_busy: Number, settings: Mapping[str, Any]) -> None:
        """`is_busy` says whether the last call has told the app that there is more to come."""
        self._settings, self._is_open = settings, asm.kept(False)
        self._samples = samples = asm.kept_array(given.room + settings["max_samples"], dtype=torch.float32)
        require_samples(given)
        has_samples = (given.size > 1) | given[:1].to(torch.bool).any()
        self.is_new = ~self._is_open & (has_samples | ~is_busy)
        with asm.when(self.is_new):
            samples.set(asm.empty(torch.float32))
        with asm.when(has_samples):
            asm.require(samples.size + given.size <= samples.room, "read the text so far before you give more audio")
            samples.set(asm.cat(samples, given, room=samples.room))
        self._is_open.set(continues != 0)

    def has_window(self) -> Number:
        return self._samples.size > asm.where(self._is_open, self._settings["max_samples"], 0)

    def take_window(self) -> Array:
        return cut_window(self._samples, self._settings)
