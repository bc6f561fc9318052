"""Ops that the portable kernels lack or get wrong, with no backend and no verification."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import check, trained
from lowerkit.testing import RandomGraphs

NAN = float("nan")
TIES = torch.tensor([[3.0, 1, 3, 1, 2, 3] * 4, [2, NAN, 2, 0, 5, 2] * 4])
INTS = torch.arange(-7, 8)
VOLUME = (2, 4, 5, 6, 7)
BAGS = torch.tensor([1, 2, 4, 0, 4, 3]), torch.tensor([0, 2, 2, 5])
SCATTER = (3, 4), torch.tensor([[0, 2, 2], [2, 2, 0]]), (2, 3)

CASES = {
    "cropping pad": (nn.ConstantPad2d((1, -2, -1, 0), 0.5), (1, 2, 5, 6)),
    "crop past the old edge": (lambda x: F.pad(x, (-2, 3)), (2, 2)),
    "circular pad": (nn.CircularPad2d((1, 2, 0, 1)), (1, 2, 4, 5)),
    "conv3d": (nn.Conv3d(4, 6, (3, 2, 1), (2, 1, 2), (1, 0, 1), (2, 1, 1), groups=2), VOLUME),
    "transposed conv3d": (
        nn.ConvTranspose3d(4, 2, (2, 3, 1), (3, 1, 2), (1, 1, 0), (2, 0, 1), dilation=(2, 1, 1)),
        VOLUME,
    ),
    "avg_pool3d": (nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False), VOLUME),
    "avg_pool3d with a divisor": (nn.AvgPool3d(2, divisor_override=3), VOLUME[1:]),
    "max_pool3d": (nn.MaxPool3d(2, 2, 1, (2, 1, 1), ceil_mode=True), VOLUME),
    "max_pool3d with indices": (nn.MaxPool3d(2, return_indices=True), VOLUME),
    "adaptive_avg_pool3d": (nn.AdaptiveAvgPool3d((2, 4, 3)), VOLUME),
    "adaptive_max_pool2d": (nn.AdaptiveMaxPool2d((3, 4), return_indices=True), torch.randint(3, (1, 2, 7, 9)).float()),
    "adaptive_max_pool3d": (nn.AdaptiveMaxPool3d((2, 3, 4)), VOLUME),
    "bicubic": (nn.Upsample(scale_factor=1.7, mode="bicubic"), (1, 2, 3, 4)),
    "trilinear": (nn.Upsample(scale_factor=2, mode="trilinear"), (1, 1, 2, 3, 2)),
    "grid_sample in 3d": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), VOLUME, (2, 2, 3, 2, 3)),
    "layer norm far from zero": (lambda x: F.layer_norm(x + 300, [64]), (3, 64)),
    "group norm far from zero": (lambda x: F.group_norm(x + 300, 2), (2, 4, 30)),
    "instance norm": (trained(nn.InstanceNorm1d(3, affine=True, track_running_stats=True)), (2, 3, 5)),
    "bilinear": (nn.Bilinear(3, 4, 5), (2, 3), (2, 4)),
    "addbmm": (lambda c, a, b: torch.addbmm(c, a, b, beta=0.5), (3, 5), (2, 3, 4), (2, 4, 5)),
    "lstm": (nn.LSTM(3, 4, bidirectional=True), (2, 1, 3)),
    "nan_to_num": (lambda x: (x.nan_to_num(2), x.nan_to_num(0, 1)), torch.tensor([NAN, -torch.inf, torch.inf, 5])),
    "cumprod": (lambda x: x.cumprod(1), (3, 11)),
    "cummax": (lambda x: (*x.cummax(1), *x.cummin(-1)), TIES),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), (5, 2)),
    "stable sort": (lambda x: (*x.sort(stable=True), *x.sort(descending=True, stable=True), x.argsort(0)), TIES),
    "median": (lambda x: (x.median(), x.nanmedian(), x.median(1).values, x.nanmedian(1, True).values), TIES),
    "kthvalue": (lambda x: x.kthvalue(2, 0), (5, 3)),
    "mode": (lambda x: x.mode(1).values, TIES.nan_to_num()),
    "bucketize": (
        lambda x, edges: [torch.bucketize(x, edges, right=r) for r in (False, True)],
        TIES,
        torch.arange(5.0),
    ),
    "searchsorted": (lambda edges, x: torch.searchsorted(edges.sort().values, x, out_int32=True), (2, 6), (2, 9)),
    "histc": (lambda x: (x.histc(4), x.histc(3, -1, 1)), (40,)),
    **{
        f"embedding bag {mode}": (nn.EmbeddingBag(5, 3, mode=mode, padding_idx=4), *BAGS)
        for mode in ("sum", "mean", "max")
    },
    "embedding bag of rows": (nn.EmbeddingBag(5, 3), BAGS[0].view(2, 3)),
    **{
        f"scatter_reduce {how}": (
            lambda x, i, s, how=how: [x.scatter_reduce(0, i, s, how, include_self=b) for b in (True, False)],
            *SCATTER,
        )
        for how in ("sum", "prod", "mean", "amax", "amin")
    },
    "writes through a diagonal": (lambda x: ((y := x.clone()).diagonal(1).zero_(), y)[1], (3, 4)),
    "gather by int32": (lambda x, i: x.gather(0, i), (3, 4), SCATTER[1].int()),
    "as_strided of a transposed result": (lambda x: (x.T * 2)[1:].as_strided((2, 2), (1, 3)), (3, 4)),
    "integer remainder": (lambda x: (x % 3, x % -4, x // 3, 5 % (x * 2 + 1)), INTS),
    "sums beyond float32": (
        lambda x: (x.sum(0), x.sum((-1, 0), keepdim=True), (x.double().sum(1) % 8).long(), x[:0].sum(0)),
        (INTS * 2**40 + INTS).view(5, 3) + 1,
    ),
    "shifts": (lambda x: (x << 2, x >> 1, x >> x.abs()), INTS),
    "integers with floats": (lambda n, x: (n + 0.5, n * x, torch.add(n, 1.5, alpha=2)), INTS, (15,)),
    "alpha with the first operand broadcast": (lambda x, y: (x.add(y, alpha=-2), x.sub(y, alpha=3)), (), (6,)),
    "a small number times halves": (lambda x: x * 1e-8, torch.full((3,), 6e4).half()),
    "a dim of a scalar": (lambda x: (x.cumsum(0), x.sum(0), x.logsumexp(0), x.softmax(-1)), ()),
    "empty tensors": (lambda x, y: (x.sum(0), x.relu(), torch.cat([x, y]), x.T @ x), (0, 3), (2, 3)),
    "rare functions": (
        lambda x, y: [
            x.exp2(),
            x.erfc(),
            x.tanh().erfinv(),
            x.lgamma(),
            x.hypot(y),
            x.copysign(y),
            x.round(decimals=1),
        ],
        (9,),
        (9,),
    ),
    "functions of NaN": (lambda x: (x.fmax(x.flip(0)), x.fmin(x.flip(0)), x.isclose(x.flip(0)), x.signbit()[0]), TIES),
    "log_softmax of doubles": (lambda x: x.double().log_softmax(0), (4, 2)),
    "fft": (
        lambda x: (
            torch.fft.rfft(x),
            torch.fft.fft2(x, norm="ortho"),
            torch.fft.irfft(torch.fft.rfft(x, dim=0) * 2, 5, 0),
        ),
        (5, 6),
    ),
    "long fft": (lambda x: (torch.fft.fft(x).abs(), torch.fft.irfft(torch.fft.rfft(x).conj())), (2, 600)),
    "fft of integers": (torch.fft.irfft, INTS),
    "spectrogram": (
        lambda x: torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs() ** 2,
        (2, 50),
    ),
    "rotary embedding": (
        lambda x, a: torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones(3), a)),
        (4, 3, 2),
        (3,),
    ),
    "complex inputs": (
        lambda z, n: (z / (z + n), z.T @ z, z.angle(), z.imag),
        torch.randn(2, 15, dtype=torch.cfloat),
        INTS,
    ),
    "bfloat16": (nn.Sequential(nn.Linear(3, 4), nn.Softmax(-1)).bfloat16(), torch.randn(2, 3).bfloat16()),
}


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check(*CASES[name], backends=[])


class TestStatic(RandomGraphs):
    backend = "portable"


class TestDynamic(TestStatic):
    dynamic = True
