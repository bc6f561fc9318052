"""The two halves of VITS, and its noise. Each half is a plain function, since it is given the noise that it adds."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.tasks.app.sampling import PRIME, scramble

# A random number's low bits, which have this number of values, are an angle. Its high bits are a radius.
_ANGLES = 2**15


class Noise(nn.Module):
    """For a seed, each place has one number of the normal distribution. So a frame that is made twice is the same."""

    def forward(self, seed: Tensor, places: Tensor) -> Tensor:
        bits = scramble(places % PRIME, seed % PRIME)
        angles, shares = (bits % _ANGLES).float(), (bits // _ANGLES).float() + 0.5
        radii = (-2 * (shares * (_ANGLES / (PRIME + 1))).log()).sqrt()
        normal: Tensor = radii * (angles * (2 * math.pi / _ANGLES)).cos()  # This is the Box-Muller transform.
        return normal


class _Half(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def _find_voice(self, speaker: Tensor) -> Tensor | None:
        count = self.model.config.num_speakers
        torch._assert_async(((speaker >= 0) & (speaker < count)).all(), f"The speaker must be from 0 to {count - 1}.")
        return self.model.embed_speaker(speaker)[..., None] if count > 1 else None


class PriorEncoder(_Half):
    """From tokens to the number of frames that each lasts, and to the distribution from which its frames are drawn."""

    def forward(self, input_ids: Tensor, noise: Tensor, speaker: Tensor) -> tuple[Tensor, Tensor]:
        """Take [1, tokens] and [2, tokens]. Return [tokens], and means beside log deviations as [tokens, 2 * width]."""
        # The attention has other code for a text within its window, so masked tokens make every text longer than that.
        count, padding = input_ids.shape[1], (0, (self.model.config.window_size or 0) + 1)
        mask = nn.functional.pad(torch.ones(1, count), padding)
        text = self.model.text_encoder(nn.functional.pad(input_ids, padding), mask[..., None], mask, return_dict=True)
        hidden, voice = text.last_hidden_state.transpose(1, 2), self._find_voice(speaker)
        if self.model.config.use_stochastic_duration_prediction:
            logarithms = self._draw_durations(hidden, mask[None], voice, nn.functional.pad(noise, padding)[None])
        else:
            logarithms = self.model.duration_predictor(hidden, mask[None], voice)
        priors = torch.cat([text.prior_means[0], text.prior_log_variances[0]], dim=1)
        return logarithms[0, 0, :count].exp(), priors[:count]

    def _draw_durations(self, hidden: Tensor, mask: Tensor, voice: Tensor | None, noise: Tensor) -> Tensor:
        """The predictor's own code would draw the noise. Its second flow changes only the channel that is not used."""
        predictor = self.model.duration_predictor
        hidden = predictor.conv_pre(hidden) + (0 if voice is None else predictor.cond(voice))
        condition = predictor.conv_proj(predictor.conv_dds(hidden, mask)) * mask
        first, _, *others = predictor.flows
        for flow in reversed([first, *others]):
            noise = flow(noise.flip(1), mask, condition, reverse=True)[0]
        return noise


class WaveformDecoder(_Half):
    """From the distributions of some frames to their samples."""

    def forward(self, priors: Tensor, noise: Tensor, speaker: Tensor) -> Tensor:
        """Take [frames, 2 * width] and [frames, width]."""
        (means, log_deviations), voice = priors.chunk(2, dim=1), self._find_voice(speaker)
        latents = (means + noise * log_deviations.exp()).T[None]
        spectrogram = self.model.flow(latents, torch.ones(1, 1, 1), voice, reverse=True)
        samples: Tensor = self.model.decoder(spectrogram, voice)[0, 0]
        return samples

    def count_context(self) -> int:
        """Return how many frames to either side of one have a part in its samples, by seeing how far a NaN spreads."""
        config, middle = self.model.config, 32
        while True:
            noise = torch.zeros(2 * middle + 1, config.flow_size)
            noise[middle] = math.nan
            samples = self(torch.zeros(len(noise), 2 * config.flow_size), noise, torch.zeros(1, dtype=torch.int64))
            reached = samples.view(len(noise), -1).isnan().any(1).nonzero()
            if (count := int((reached - middle).abs().max())) < middle:
                return count
            middle *= 2
