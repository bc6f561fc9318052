"""From a recording as people have it to the mono waveforms that a program takes."""

import io
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lowerkit import files
from lowerkit.errors import LowerkitError
from lowerkit.pipelines.extras import import_extra
from lowerkit.pipelines.options import read_count

_MOST_CHANNELS = 8
_WHAT_TO_GIVE = "Give the path of a WAV, FLAC, Ogg or MP3 file, or an array of samples"
# A long recording is cut within this last share of the window, in the middle of the quietest stretch of this length.
_SHARE_SEARCHED, _PAUSE_SECONDS = 0.4, 0.3


def read_audio(given: Any, rate: int) -> torch.Tensor:
    """Return float32 samples at this rate. An array is taken to have that rate, unless it comes with its own."""
    if isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], torch.Tensor | np.ndarray):
        given = {"array": given[0], "sampling_rate": given[1]}  # soundfile and torchaudio return such a pair.
    if isinstance(given, Mapping) and "sampling_rate" in given and ("array" in given or "raw" in given):
        frames = _arrange(given.get("array", given.get("raw")))  # datasets and transformers have these names.
        own_rate = read_count("sampling_rate", given["sampling_rate"])
    elif isinstance(given, str | os.PathLike | bytes):
        frames, own_rate = _decode(given)
    else:
        frames, own_rate = _arrange(given), rate
    samples = frames.mean(axis=1, dtype=np.float32)
    if not np.isfinite(samples).all():
        raise LowerkitError("the audio holds NaN or infinity")
    if own_rate != rate and len(samples):
        common = math.gcd(rate, own_rate)
        samples = import_extra("scipy.signal").resample_poly(samples, rate // common, own_rate // common)
    return torch.from_numpy(samples)


def split_into_windows(samples: torch.Tensor, settings: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    """Yield pieces that the program takes. They end at pauses, so that few words are cut in two."""
    least, most = settings["min_samples"], settings["max_samples"]
    pause = min(int(_PAUSE_SECONDS * settings["sampling_rate"]), most // 10)
    while len(samples) > most:
        start = int((1 - _SHARE_SEARCHED) * most)
        energy = samples[start:most].double().square().cumsum(0)
        end = start + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
        yield _pad(samples[:end], least)
        samples = samples[end:]
    yield _pad(samples, least)


def _pad(samples: torch.Tensor, least: int) -> torch.Tensor:
    return torch.nn.functional.pad(samples, (0, max(least - len(samples), 0)))


def _decode(given: Any) -> tuple[Any, int]:
    """Return the [frames, channels] of a file, and its rate."""
    soundfile = import_extra("soundfile")
    try:
        data = given if isinstance(given, bytes) else files.read(given)
    except LowerkitError as error:
        raise LowerkitError(f"{error}. This model takes audio. {_WHAT_TO_GIVE}") from error
    try:
        frames, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        name = "the data" if isinstance(given, bytes) else os.fspath(given)
        raise LowerkitError(f"this model takes audio, and {name} cannot be read as such. {_WHAT_TO_GIVE}") from error
    return frames, rate


def _arrange(given: Any) -> Any:
    """Return the [frames, channels] of an array, with integer samples scaled to run from -1 to 1."""
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    elif isinstance(given, list | tuple) and all(isinstance(sample, int | float | np.floating) for sample in given):
        given = np.array(given, np.float32)
    if not isinstance(given, np.ndarray):
        raise LowerkitError(f"this model takes one recording, not {type(given).__name__}. {_WHAT_TO_GIVE}")
    if given.ndim not in (1, 2) or (given.ndim == 2 and not 1 <= min(given.shape) <= _MOST_CHANNELS):
        raise LowerkitError(f"audio has the shape [samples] or [channels, samples], not {list(given.shape)}")
    if given.dtype in (np.int16, np.int32):
        given = given / -np.iinfo(given.dtype).min
    elif given.dtype.kind != "f":
        raise LowerkitError(f"audio must be an array of floats from -1 to 1, or of int16 or int32, not {given.dtype}")
    if given.ndim == 1:
        return given[:, None]
    return given if given.shape[1] < given.shape[0] else given.T
