"""How a task's program reads a waveform."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from lowerkit.errors import LowerkitError
from lowerkit.protocols import QuantizationHints
from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface import samples
from lowerkit.tasks.huggingface.inputs.audio_features import KaldiFeatures, Waveform, WhisperFeatures
from lowerkit.tasks.huggingface.inputs.processor_settings import refuse_unknown_settings
from lowerkit.tasks.huggingface.labels import name_logits
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.audio import pad_window, read_windows

_DEFAULT_SECONDS = 30
# A model's convolutions need some frames, so the pipeline pads a shorter clip with silence.
_LEAST_SECONDS = 0.1
# Features span a few units. Near silence their logarithm magnifies the rounding of float32, but not this far.
_MOST_FEATURE_ERROR = 0.02


class AudioInput:
    """The waveform that one method takes: float32 of [samples], from -1 to 1."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self.extractor = extractor = checkpoint.load_part("AutoFeatureExtractor", "a feature extractor")
        self.preprocess = _imitate(extractor)
        refuse_unknown_settings(extractor, checkpoint.name)
        rate, window = extractor.sampling_rate, getattr(self.preprocess, "window", None)
        if window and limits.max_seconds is not None:
            raise LowerkitError(f"max_seconds does not apply to this model, whose window is {window / rate:.3g} s")
        most = window or int((limits.max_seconds or _DEFAULT_SECONDS) * rate)
        least = min(int(_LEAST_SECONDS * rate), most // 2)
        self.settings = {"sampling_rate": rate, "min_samples": least, "max_samples": most}
        self.samples = samples.make_clips(rate, most)
        for clip in self.samples.values():
            got, wanted = self.preprocess(clip), self.process(clip)[extractor.model_input_names[0]]
            if got.shape != wanted.shape or (got - wanted).abs().max() > _MOST_FEATURE_ERROR:
                raise LowerkitError(f"lowerkit's features differ from those of {checkpoint.name}'s feature extractor")

    def read_first_window(self, given: Any) -> Tensor:
        """Return as much of a recording as one call takes, which is what can be compared with transformers."""
        return next(read_windows(given, self.settings), pad_window(torch.zeros(0), self.settings))

    def process(self, window: Tensor) -> Any:
        """Return what transformers gives a model for these samples."""
        return self.extractor(window.numpy(), sampling_rate=self.settings["sampling_rate"], return_tensors="pt")

    def make_method(self, module: nn.Module, **options: Any) -> Method:
        length = Dim("samples", min=self.settings["min_samples"], max=self.settings["max_samples"])
        return Method(module.eval(), dynamic_shapes=({0: length},), **options)


class AudioModel(nn.Module):
    """Returns the logits of a model for a waveform."""

    def __init__(self, preprocess: nn.Module, model: Any) -> None:
        super().__init__()
        self.preprocess, self.model = preprocess, model

    def quantization_hints(self) -> QuantizationHints:
        return QuantizationHints(name_logits(self.model.config))

    def forward(self, waveform: Tensor) -> Tensor:
        return self.model(self.preprocess(waveform), return_dict=True).logits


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
