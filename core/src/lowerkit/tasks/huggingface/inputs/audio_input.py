"""Reads what a checkpoint's feature extractor does to a waveform."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface.inputs.audio_features import KaldiFeatures, WhisperFeatures
from lowerkit.tasks.huggingface.inputs.processor_settings import refuse_unknown_settings
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.preparation.audio_input import AudioInput, Waveform

# Features span a few units. Near silence their logarithm magnifies the rounding of float32, but not this far.
_MOST_FEATURE_ERROR = 0.02


class ExtractorInput(AudioInput):
    """The waveform that a checkpoint's model takes."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits, *, can_shorten: bool = False) -> None:
        """With `can_shorten`, Whisper's window becomes `max_seconds` in whole seconds, and one second of silence."""
        self.extractor = extractor = checkpoint.load_part("AutoFeatureExtractor", "a feature extractor")
        most = None
        if can_shorten and limits.max_seconds is not None:
            if (seconds := math.ceil(limits.max_seconds)) > extractor.chunk_length:
                raise LowerkitError(f"max_seconds must be within the model's window of {extractor.chunk_length} s")
            extractor.chunk_length = min(seconds + 1, extractor.chunk_length)
            extractor.n_samples = extractor.chunk_length * extractor.sampling_rate
            extractor.nb_max_frames = extractor.n_samples // extractor.hop_length
            most, limits = seconds * extractor.sampling_rate, replace(limits, max_seconds=None)
        preprocess = _imitate(extractor)
        refuse_unknown_settings(extractor, checkpoint.name)
        super().__init__(preprocess, extractor.sampling_rate, most or getattr(preprocess, "window", None), limits)
        for clip in self.samples.values():
            got, wanted = self.preprocess(clip), self.process(clip)[extractor.model_input_names[0]]
            if got.shape != wanted.shape or (got - wanted).abs().max() > _MOST_FEATURE_ERROR:
                raise LowerkitError(f"lowerkit's features differ from those of {checkpoint.name}'s feature extractor")

    def process(self, window: Tensor) -> Any:
        """Return what transformers gives a model for these samples."""
        return self.extractor(window.numpy(), sampling_rate=self.settings["sampling_rate"], return_tensors="pt")


def compute_logits(model: nn.Module, features: Tensor) -> Tensor:
    return model(features, return_dict=True).logits


def _imitate(extractor: Any) -> nn.Module:
    match type(extractor).__name__:
        case "Wav2Vec2FeatureExtractor":
            return Waveform(normalizes=extractor.do_normalize)
        case "WhisperFeatureExtractor":
            for name, usual in {"dither": 0, "padding_side": "right", "padding_value": 0}.items():
                if (value := getattr(extractor, name)) != usual:
                    raise LowerkitError(f"lowerkit cannot follow the feature extractor's {name}={value!r} in a program")
            return WhisperFeatures(extractor)
        case "ASTFeatureExtractor":
            return KaldiFeatures(extractor)
        case other:
            raise LowerkitError(
                f"lowerkit cannot do in a program what a {other} does. It has the features of wav2vec2, Whisper and "
                "the Audio Spectrogram Transformer. Lower the bare model, and make the features in the app"
            )
