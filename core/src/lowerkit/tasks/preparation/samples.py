"""Pictures and sounds on which a task's result is verified. They are made by formulas, and show nothing real."""

import math

import torch
from torch import Tensor

# This is a photograph's usual shape, one that stands upright, and one that must be enlarged.
_IMAGE_SIZES = ((480, 640), (517, 333), (90, 121))


def make_images(max_side: int) -> dict[str, Tensor]:
    images = {}
    for height, width in _IMAGE_SIZES:
        factor = min(max_side / max(height, width), 1)
        height, width = int(height * factor), int(width * factor)
        images[f"a made-up image of {width} by {height} pixels"] = make_image(height, width)
    return images


def make_clips(rate: int, max_samples: int) -> dict[str, Tensor]:
    counts = (min(4 * rate, max_samples), min(rate + 77, max_samples // 2))
    return {f"a made-up clip of {count / rate:.2g} s": _make_clip(count, rate) for count in counts}


def make_image(height: int, width: int) -> Tensor:
    """Return blotches of several sizes. As in a photograph, the finer ones are the fainter."""
    generator = torch.Generator().manual_seed(height)
    image = torch.full((1, 3, height, width), 128.0)
    for cells in (3, 8, 24, 72, 216):
        coarse = torch.randn(1, 3, cells, cells, generator=generator) * 80 / math.sqrt(cells)
        image += torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return image[0].permute(1, 2, 0).clamp(0, 255).to(torch.uint8).contiguous()


def _make_clip(count: int, rate: int) -> Tensor:
    """Return something like a voice: the overtones of a pitch that wavers, in syllables, over a little noise."""
    time = torch.arange(count, dtype=torch.float64) / rate
    pitch = 130 + 25 * torch.sin(2 * math.pi * 0.7 * time)
    overtones = torch.arange(1, 25, dtype=torch.float64)[:, None]
    resonance = 1100 + 700 * torch.sin(2 * math.pi * 2.3 * time)
    loudness = 1 / overtones + torch.exp(-(((overtones * pitch - resonance) / 200) ** 2))
    voice = (loudness * torch.sin(2 * math.pi * overtones * pitch.cumsum(0) / rate)).sum(0)
    syllables = torch.sin(2 * math.pi * 1.8 * time).square()
    noise = torch.randn(count, generator=torch.Generator().manual_seed(count))
    return (0.1 * voice * syllables + 0.003 * noise).float()
