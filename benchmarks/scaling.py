"""How the time and the memory of lowering grow with a model's depth and with its weights.

python scaling.py
"""

import tempfile
from pathlib import Path

import torch
from compare import in_a_new_process, timed
from torch import nn

import lowerkit


class Cut(nn.Module):
    """XNNPACK has no erf, so each of these ends a partition."""

    def forward(self, x):
        return x.erf()


def lowering(layers, width, cut):
    def block():
        return nn.Sequential(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), *[Cut()] * cut)

    lowerkit.lower(nn.Linear(2, 2), torch.ones(2))  # Start-up would flatter the ratio.
    model = nn.Sequential(*(block() for _ in range(layers))).eval()
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = timed(lambda: lowerkit.lower(model, torch.randn(1, 8, width)).save(Path(folder, "model.pte")))
    return sum(weight.nbytes for weight in model.parameters()) / 1e6, seconds, peak


if __name__ == "__main__":
    print("| layers | partitions | weights, MB | seconds | peak memory, MB |\n|---:|---:|---:|---:|---:|")
    for layers, width, cut in [(12, 64, 0), (120, 64, 0), (12, 64, 1), (120, 64, 1), (12, 640, 0), (12, 2048, 0)]:
        weights, seconds, peak = in_a_new_process(lowering, layers, width, cut)
        print(f"| {layers} | {layers if cut else 1} | {weights:.0f} | {seconds:.1f} | {peak:.0f} |", flush=True)
