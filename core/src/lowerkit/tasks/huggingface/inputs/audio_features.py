"""Modules that do inside a program what a checkpoint's feature extractor does to a waveform."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.checkpoint import import_transformers
from lowerkit.tasks.preparation.audio_input import fill_with_silence

# Kaldi's filter banks have these settings, which the Audio Spectrogram Transformer does not let a checkpoint change.
_KALDI_FRAME, _KALDI_HOP, _KALDI_FFT, _KALDI_EMPHASIS, _KALDI_LOWEST_HZ = 400, 160, 512, 0.97, 20
# Whisper's features span this number of powers of ten below the loudest.
_WHISPER_DECADES = 8


class _MelPower(nn.Module):
    """The power in each mel band and frame.

    The transform of the frames is a convolution, which every backend has. The samples are laid out in rows of one hop,
    so it has many channels and few taps, and is as quick as a matrix product.
    """

    def __init__(self, weighting: Tensor, fft_length: int, hop: int, frames: int, bands: Tensor) -> None:
        """`weighting` is the matrix that is applied to a frame before its transform, and `bands` is [bins, bands]."""
        super().__init__()
        taps = math.ceil(len(weighting) / hop)
        self._hop, self.samples = hop, (frames + taps - 1) * hop
        basis = torch.fft.rfft(weighting.double(), fft_length, dim=0)
        kernel = nn.functional.pad(torch.cat([basis.real, basis.imag]), (0, taps * hop - len(weighting)))
        self.register_buffer("kernel", kernel.view(-1, taps, hop).transpose(1, 2).float().contiguous())
        self.register_buffer("bands", torch.cat([bands, bands]).T[..., None].float().contiguous())

    def forward(self, samples: Tensor) -> Tensor:
        rows = samples.view(1, -1, self._hop).transpose(1, 2)
        spectrum = nn.functional.conv1d(rows, self.get_buffer("kernel"))
        return nn.functional.conv1d(spectrum.square(), self.get_buffer("bands"))


class WhisperFeatures(nn.Module):
    """The log-mel spectrogram of a clip that is padded with silence to the whole window: [1, bands, frames]."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.window, self._margin = extractor.n_samples, extractor.n_fft // 2
        weighting = torch.hann_window(extractor.n_fft, dtype=torch.float64).diag()
        frames, bands = self.window // extractor.hop_length, torch.as_tensor(extractor.mel_filters)
        self.power = _MelPower(weighting, extractor.n_fft, extractor.hop_length, frames, bands)

    def forward(self, waveform: Tensor) -> Tensor:
        whole, margin = fill_with_silence(waveform, self.window), self._margin
        # The frames are centred on their hops, and the clip is mirrored at both ends to make up for that.
        mirrored = torch.cat([whole[1 : margin + 1].flip(0), whole, whole[-margin - 1 : -1].flip(0)])
        power = self.power(nn.functional.pad(mirrored, (0, self.power.samples - len(mirrored))))
        decades = power.clamp(min=1e-10).log() / math.log(10)
        return (decades.maximum(decades.amax() - _WHISPER_DECADES) + 4) / 4


class KaldiFeatures(nn.Module):
    """The normalized filter banks of the Audio Spectrogram Transformer: [1, frames, bands]."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self._frames, rate = extractor.max_length, extractor.sampling_rate
        self.window = _KALDI_FRAME + (self._frames - 1) * _KALDI_HOP
        self._mean: float = extractor.mean if extractor.do_normalize else 0
        self._scale: float = 2 * extractor.std if extractor.do_normalize else 1
        # A frame loses its mean, then each sample a share of the one before, and then it is faded in and out.
        identity = torch.eye(_KALDI_FRAME, dtype=torch.float64)
        emphasis = identity - _KALDI_EMPHASIS * torch.cat([identity[:1], identity[:-1]])
        fading = torch.hann_window(_KALDI_FRAME, periodic=False, dtype=torch.float64).diag()
        bands = import_transformers().audio_utils.mel_filter_bank(
            _KALDI_FFT // 2 + 1,
            extractor.num_mel_bins,
            _KALDI_LOWEST_HZ,
            rate // 2,
            rate,
            mel_scale="kaldi",
            triangularize_in_mel_space=True,
        )
        weighting = fading @ emphasis @ (identity - 1 / _KALDI_FRAME)
        self.power = _MelPower(weighting, _KALDI_FFT, _KALDI_HOP, self._frames, torch.as_tensor(bands))

    def forward(self, waveform: Tensor) -> Tensor:
        logarithms = (
            self.power(fill_with_silence(waveform, self.power.samples)).clamp(min=torch.finfo(torch.float32).eps).log()
        )
        # A frame that reaches past the end of the clip is 0.
        is_whole = torch.arange(self._frames) * _KALDI_HOP + _KALDI_FRAME <= waveform.shape[0]
        return ((logarithms * is_whole.float() - self._mean) / self._scale).transpose(1, 2)
