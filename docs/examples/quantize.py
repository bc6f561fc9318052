"""Quantize to int8, raising as many layers as it takes to reach 30 dB."""

import torch
from torch import nn

import lowerkit

model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.Flatten()).eval()
images = [torch.randn(1, 3, 32, 32) for _ in range(16)]

program = lowerkit.lower(model, images[0], quantize=lowerkit.Quantize("int8", min_sqnr=30), calibration=images)
print(program.report)
program.report.check(allowed_fallbacks=[], max_bytes=20_000)
program.report.to_html("report.html")
program.save("quantized.pte")
