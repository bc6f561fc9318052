"""From a recording as people have it to the mono waveforms that a program takes."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby, islice, starmap
from numbers import Real
from typing import Any

import numpy as np
import torch

from lowerkit.errors import LowerkitError
from lowerkit.tasks.media.audio_files import WHAT_TO_GIVE, check_length, decode
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.input_files import is_file, name_input, open_file
from lowerkit.tasks.media.options import read_count

_MOST_CHANNELS = 8
# An array is converted in blocks of this many samples, so that a long one is never copied whole.
_BLOCK = 65_536
# Floats may overshoot 1, as they do after a filter. Beyond this they are on the scale of an integer type.
LOUDEST = 16
# The mean of two channels has less than this share of the power of one only if they have opposite polarity.
_CANCELLED = 0.01
# A long recording is cut within this last share of the window, in the middle of the quietest stretch of this length.
_SHARE_SEARCHED, _PAUSE_SECONDS = 0.4, 0.3


def read_windows(given: Any, settings: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    """Check a recording at once, and return the pieces of it that the program takes. An empty one has none."""
    windows = split_into_windows(read_audio(given, settings["sampling_rate"]), settings)
    return chain(list(islice(windows, 1)), windows)


def read_audio(given: Any, rate: int) -> Iterator[torch.Tensor]:
    """Yield blocks of float32 samples at this rate. An array is taken to have that rate, unless it has its own.

    An iterator yields the parts of one recording, as from a microphone. It is read only as far as the blocks are.
    """
    if is_file(given):
        name = name_input(given, "the data")
        with open_file(given, f"This model takes audio. {WHAT_TO_GIVE}") as file:
            for block in _resample(decode(file, name), rate):
                _check_range(block.numpy(), name)
                yield block
        return
    parts = (_separate_rate(part, rate) for part in (given if isinstance(given, Iterator) else [given]))
    for own_rate, alike in groupby(parts, lambda part: part[1]):
        blocks = chain.from_iterable(starmap(_split_into_blocks, alike))
        if own_rate == rate:
            yield from map(torch.from_numpy, blocks)
        else:
            yield from _resample((_make_frame(block, own_rate) for block in blocks), rate)


def _split_into_blocks(samples: Any, rate: int) -> Iterator[Any]:
    array = _arrange(samples)
    check_length(len(array), rate, "the audio")
    scale = _find_full_scale(array)
    return (_mix(array[start : start + _BLOCK]) / scale for start in range(0, len(array), _BLOCK))


def split_into_windows(blocks: Iterable[torch.Tensor], settings: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    """Yield pieces that the program takes. They end at pauses, so that few words are cut in two."""
    most, (pause, start) = settings["max_samples"], plan_search_for_pause(settings)
    waiting, count = [], 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        while count > most:
            samples = torch.cat(waiting)
            energy = samples[start:most].double().square().cumsum(0)
            end = start + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
            yield samples[:end]
            waiting, count = [samples[end:]], count - end
    if count:
        yield pad_window(torch.cat(waiting), settings)


def plan_search_for_pause(settings: Mapping[str, Any]) -> tuple[int, int]:
    """Return the number of samples in a pause, and the sample of a window from which one is looked for."""
    most = settings["max_samples"]
    return min(int(_PAUSE_SECONDS * settings["sampling_rate"]), most // 10), int((1 - _SHARE_SEARCHED) * most)


def pad_window(samples: torch.Tensor, settings: Mapping[str, Any]) -> torch.Tensor:
    """Add silence to a clip that is shorter than the program takes."""
    return torch.nn.functional.pad(samples, (0, max(settings["min_samples"] - len(samples), 0)))


def _resample(frames: Iterable[Any], rate: int) -> Iterator[torch.Tensor]:
    """Yield the mono samples of PyAV's frames. Their rate and layout may change within a file."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = import_extra("av").AudioResampler("flt", rate=rate)
        for frame in chain(alike, [None]):  # None asks for the samples that the filter has held back.
            for done in resampler.resample(frame):
                yield torch.from_numpy(_mix(done.to_ndarray().reshape(done.samples, -1)))


def _mix(samples: Any) -> Any:
    """Return the mean over the channels of [samples, channels], or the first if the mean would silence them."""
    channels = np.array(samples.T, np.float32, order="C")
    mean = channels.mean(0)
    return channels[0] if len(channels) == 2 and mean @ mean < _CANCELLED * (channels[0] @ channels[0]) else mean


def _make_frame(samples: Any, rate: int) -> Any:
    frame = import_extra("av").AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    return frame


def _separate_rate(given: Any, rate: int) -> tuple[Any, int]:
    if isinstance(given, Mapping) and "sampling_rate" in given and ("array" in given or "raw" in given):
        # datasets and transformers have these names.
        return given.get("array", given.get("raw")), read_count("sampling_rate", given["sampling_rate"])
    if isinstance(given, tuple | list) and len(given) == 2:
        # soundfile and torchaudio put the rate last, and scipy and Gradio put it first.
        for samples, own_rate in (given, given[::-1]):
            if isinstance(samples, torch.Tensor | np.ndarray | list) and isinstance(own_rate, Real):
                return samples, read_count("sampling_rate", own_rate)
    return given, rate


def _arrange(given: Any) -> Any:
    """Return the [samples, channels] of an array."""
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    elif isinstance(given, list | tuple) and all(isinstance(sample, int | float | np.number) for sample in given):
        given = np.array(given, np.float64)
    if not isinstance(given, np.ndarray):
        raise LowerkitError(f"this model takes one recording, not {type(given).__name__}. {WHAT_TO_GIVE}")
    array = given[0] if given.ndim == 3 and len(given) == 1 else given
    if array.ndim == 1 or not array.size:
        return array.reshape(array.size, 1)
    if array.ndim != 2 or min(array.shape) > _MOST_CHANNELS:
        raise LowerkitError(
            f"audio has the shape [samples] or [channels, samples], with up to {_MOST_CHANNELS} channels, not "
            f"{list(given.shape)}"
        )
    return array if array.shape[1] < array.shape[0] else array.T


def _find_full_scale(array: Any) -> float:
    """Return the value of the loudest possible sample, or refuse an array that leaves this in doubt."""
    if array.dtype.kind == "f":
        _check_range(array, "the audio")
        return 1
    if array.dtype.name == "int16":
        return 2**15
    if array.dtype.name != "int32":
        raise LowerkitError(
            f"the range of audio in {array.dtype} is ambiguous. Give floats from -1 to 1, or int16 or int32 samples"
        )
    # Fewer bits belong at the top of an int32, which leaves its lowest byte empty.
    if _measure_peak(array) <= 2**23 and np.bitwise_or.reduce(array, axis=None) % 256:
        raise LowerkitError(
            "the audio uses so little of the range of int32 that it may hold samples of 16 or 24 bits. Scale it to "
            "floats from -1 to 1"
        )
    return 2**31


def _check_range(samples: Any, name: str) -> None:
    peak = _measure_peak(samples)
    if not np.isfinite(peak):
        raise LowerkitError(f"{name} holds NaN or infinity")
    if peak > LOUDEST:
        raise LowerkitError(
            f"{name} has samples as large as {peak:.5g}, and floats or a list must run from -1 to 1. If these are "
            "samples of 16 bits, give them as int16, or divide them by 32768"
        )


def _measure_peak(samples: Any) -> float:
    return max(float(samples.max(initial=0)), -float(samples.min(initial=0)))
