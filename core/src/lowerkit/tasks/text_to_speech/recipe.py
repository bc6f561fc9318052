"""Speech synthesis by VITS. It is verified against transformers with the same noise, since the noise shapes a voice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from lowerkit.settings import Method
from lowerkit.tasks.checkpoint import Checkpoint, import_transformers
from lowerkit.tasks.huggingface.inputs.text_input import load_tokenizer
from lowerkit.tasks.labels import DISTANCE_MEASURE, compare_vectors
from lowerkit.tasks.recipe import Difference, Fit, Limits, Recipe
from lowerkit.tasks.stored import StoredTask
from lowerkit.tasks.text_to_speech.networks import Noise, PriorEncoder, WaveformDecoder
from lowerkit.tasks.text_to_speech.run import SpeechRun
from lowerkit.tasks.text_to_speech.vocabulary import make_samples, read_spelling

_DEFAULT_LENGTH = 1024
# One call makes this number of frames, which is about six seconds. More would take more memory, and delay the sound.
_PIECE_FRAMES = 384
_BOUND = 1e-3
# A token's duration is rounded up to whole frames, so the last bits of float32 decide it within this share of one.
_ROUNDING = 1e-4
_SPECTRUM_WINDOW = 512


class _GivenNoise(TorchFunctionMode):
    """Hands transformers these tensors where it would draw the noise of the durations, and that of the frames."""

    def __init__(self, of_durations: Tensor, of_frames: Tensor) -> None:
        self._noises: Mapping[Any, Tensor] = {torch.randn: of_durations[None], torch.randn_like: of_frames.T[None]}

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self._noises[func] if func in self._noises else func(*args, **(kwargs or {}))


class TextToSpeech(Recipe):
    name, limits = "text-to-speech", ("max_length",)
    run_method = SpeechRun
    heads = "MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES"
    measure, lossy_measure = f"{DISTANCE_MEASURE} of the samples", f"{DISTANCE_MEASURE} of the spectrum or the rhythm"
    lossy_bound = 0.25

    @classmethod
    def fit(cls, checkpoint: Checkpoint) -> Fit:
        return super().fit(checkpoint) if checkpoint.config.model_type == "vits" else Fit.NONE

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        # Only training uses the posterior's weights.
        model = checkpoint.load_model(import_transformers().VitsModel, may_lack=["posterior_encoder.", ".post_"])
        self._model, self._tokenizer, config = model, load_tokenizer(checkpoint), model.config
        length, decoder = limits.choose_length(torch.inf, _DEFAULT_LENGTH), WaveformDecoder(model).eval()
        spelling, context = read_spelling(self._tokenizer, length, checkpoint.name), decoder.count_context()
        settings = {
            "sampling_rate": config.sampling_rate,
            "max_length": length,
            "spelling": asdict(spelling),
            "speakers": config.num_speakers,
            "manner": {
                one: float(getattr(config, one)) for one in ("speaking_rate", "noise_scale", "noise_scale_duration")
            },
            "width": config.flow_size,
            "piece_frames": _PIECE_FRAMES,
            "context_frames": context,
        }
        self.stored = StoredTask(self.name, checkpoint.public_name, settings)
        tokens, frames = Dim("tokens", max=length), Dim("frames", max=_PIECE_FRAMES + 2 * context)
        places = Dim("places", max=max(2 * length, frames.max * config.flow_size))
        self.methods = {
            "noise": Method(Noise().eval(), dynamic_shapes=(None, {0: places}), quantize=False),
            "encoder": Method(PriorEncoder(model).eval(), dynamic_shapes=({1: tokens}, {1: tokens}, None)),
            "decoder": Method(decoder, dynamic_shapes=({0: frames}, {0: frames}, None)),
            "get_sampling_rate": config.sampling_rate,
        }
        # The durations pass through steep splines and an exponential, and their layers are a small part of the work.
        self.samples, self.in_float = make_samples(spelling), [model.duration_predictor]

    def exercise(self, handler: Any, given: Any) -> None:
        handler.run(given, seed=0)

    def compare(self, handler: Any, given: Any) -> Difference:
        got, wanted, durations, wanted_durations = self._speak_twice(handler, given)
        least, most = ((wanted_durations * (1 + sign * _ROUNDING)).ceil() for sign in (-1, 1))
        if ((durations < least) | (durations > most)).any():
            return Difference(1, _BOUND, f"{int(durations.sum())} frames", f"{int(wanted_durations.ceil().sum())}")
        return compare_vectors(got, wanted, _BOUND)

    def compare_lossy(self, handler: Any, given: Any) -> Difference:
        """No ear hears the phase of a wave, which a small error can shift. So the magnitudes are compared."""
        got, wanted, durations, wanted_durations = self._speak_twice(handler, given)
        spectra = compare_vectors(_make_spectrogram(got), _make_spectrogram(wanted), 0)
        rhythms = compare_vectors(durations.float(), wanted_durations.ceil(), 0)
        return max(spectra, rhythms, key=lambda difference: difference.size)

    def _speak_twice(self, handler: Any, given: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the samples of a text's first part from the program and from transformers, and then their durations.

        transformers tells its own durations, but speaks with the program's, so that the samples belong together.
        """
        manner, ids = handler.read_manner(seed=0), handler.read_parts(given)[0]
        durations, priors = handler.encode(ids, manner, 0)
        got, own = torch.cat(list(handler.speak(durations, priors, manner, 0))), []

        def replace_durations(_module: Any, _inputs: Any, logarithms: Tensor) -> Tensor:
            own.append(logarithms.exp().flatten() / manner.speaking_rate)
            return ((durations - 0.5) * manner.speaking_rate).log().view_as(logarithms)

        of_durations = handler.draw_noise(manner, 0, 0, 2 * len(ids)).view(2, -1)
        starts = range(0, int(durations.sum()), _PIECE_FRAMES)
        of_frames = torch.cat([handler.draw_frames_noise(manner, 0, start, start + _PIECE_FRAMES) for start in starts])
        noise = _GivenNoise(of_durations, of_frames[: starts.stop])
        with self._model.duration_predictor.register_forward_hook(replace_durations), noise:
            wanted = self._model(torch.tensor([ids]), speaker_id=manner.speaker_id, return_dict=True).waveform[0]
        return got, wanted, durations, own[0]


def _make_spectrogram(samples: Tensor) -> Tensor:
    window = torch.hann_window(_SPECTRUM_WINDOW)
    return torch.stft(samples, _SPECTRUM_WINDOW, window=window, pad_mode="constant", return_complex=True).abs()
