"""The ops that `ops.py` times. A case takes a scale, 1 or 10, and returns a function or a module and its inputs.

The scale multiplies the length on which a poor method would be quadratic, or else the amount of data.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, rand, randint, randn
from torch.nn import functional as F

try:
    from torchvision import ops as vision
except ImportError:
    vision = None

Case = Callable[[int], tuple[Any, ...]]
aten = torch.ops.aten


def on_rows(function: Callable[..., Any], operands: int = 1) -> Case:
    return lambda n: (function, *(randn(64, 1024 * n) for _ in range(operands)))


def on_integers(function: Callable[..., Any]) -> Case:
    return lambda n: (function, randint(1000, (64, 1024 * n)))


def on_an_image(function: Callable[..., Any]) -> Case:
    return lambda n: (function, randn(1, 32, 56, 56 * n))


def on_a_volume(function: Callable[..., Any]) -> Case:
    return lambda n: (function, randn(1, 8, 16, 32, 32 * n))


def on_matrices(function: Callable[..., Any]) -> Case:
    """The matrices are symmetric and positive definite."""
    return lambda n: (function, (x := randn(16 * n, 8, 8)) @ x.mT / 8 + torch.eye(8))


def on_edges(function: Callable[..., Any]) -> Case:
    """The inputs are the features of a graph's nodes, the target of each edge, and the edges' messages."""
    return lambda n: (function, randn(500 * n, 32), randint(500 * n, (4000 * n,)), randn(4000 * n, 32))


def on_bags(mode: str) -> Case:
    return lambda n: (nn.EmbeddingBag(5000, 128, mode=mode), randint(5000, (4096 * n,)), torch.arange(0, 4096 * n, 32))


def on_a_grid(**options: Any) -> Case:
    sample = partial(F.grid_sample, align_corners=False, **options)
    return lambda n: (sample, randn(1, 32, 64, 64 * n), rand(1, 64, 64 * n, 2) * 2 - 1)


def scatter_rows(how: str) -> Case:
    return on_edges(lambda x, index, rows: x.scatter_reduce(0, index[:, None].expand_as(rows), rows, how))


def make_boxes(count: int) -> Tensor:
    corners = rand(count, 2) * 40
    return torch.cat([corners, corners + 2 + rand(count, 2) * 14], 1)


def on_regions(function: Callable[..., Any]) -> Case:
    return lambda n: (function, randn(1, 98, 56, 56), F.pad(make_boxes(20 * n), (1, 0)))


def input_gradient(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    return aten.convolution_backward(gradient, x, weight, None, *settings, [True, False, False])[0]


LAYERS: dict[str, Case] = {
    "conv1d, computed weight": lambda n: (F.conv1d, randn(1, 64, 1000 * n), randn(64, 64, 5)),
    "conv2d, computed weight": lambda n: (partial(F.conv2d, padding=1), randn(1, 32, 56, 56 * n), randn(32, 32, 3, 3)),
    "conv2d, computed, strided": lambda n: (partial(F.conv2d, stride=2), randn(1, 32, 56, 56 * n), randn(64, 32, 3, 3)),
    "conv2d, computed, grouped": lambda n: (partial(F.conv2d, groups=4), randn(1, 64, 32, 32 * n), randn(64, 16, 3, 3)),
    "conv2d, computed, depthwise": lambda n: (
        partial(F.conv2d, groups=256),
        randn(1, 256, 29, 29 * n),
        randn(256, 1, 5, 5),
    ),
    "conv2d, computed, transposed": lambda n: (
        partial(F.conv_transpose2d, stride=2),
        randn(1, 32, 32, 32 * n),
        randn(32, 32, 3, 3),
    ),
    "conv1d, computed, long": lambda n: (F.conv1d, randn(1, 1, 16000 * n), randn(16, 1, 251)),
    "conv2d, gradient": lambda n: (input_gradient, *randn(2, 1, 32, 32, 32 * n), randn(32, 32, 3, 3)),
    "conv3d": on_a_volume(nn.Conv3d(8, 8, 3, padding=1)),
    "conv3d, transposed": on_a_volume(nn.ConvTranspose3d(8, 8, 2, 2)),
    "bilinear layer": lambda n: (nn.Bilinear(64, 64, 32), *randn(2, 64 * n, 64)),
    "addbmm": lambda n: (torch.addbmm, randn(64, 64), *randn(2, 8 * n, 64, 64)),
    "lstm": lambda n: (nn.LSTM(64, 64), randn(10 * n, 1, 64)),
    "causal attention": lambda n: (partial(F.scaled_dot_product_attention, is_causal=True), *randn(3, n, 4, 128, 64)),
    "instance_norm": on_an_image(nn.InstanceNorm2d(32)),
    "group_norm": on_an_image(nn.GroupNorm(8, 32)),
    "local_response_norm": on_an_image(nn.LocalResponseNorm(5)),
    "cdist": lambda n: (torch.cdist, randn(256 * n, 64), randn(256, 64)),
    "cdist, p=1": lambda n: (partial(torch.cdist, p=1), randn(128 * n, 64), randn(128, 64)),
    "pdist": lambda n: (F.pdist, randn(128, 64 * n)),
    "linear, float64": lambda n: (nn.Linear(256, 256).double(), randn(128 * n, 256).double()),
    "bmm, float64": lambda n: (torch.bmm, *randn(2, 8 * n, 64, 64).double()),
    "conv2d, float64": lambda n: (nn.Conv2d(16, 16, 3).double(), randn(1, 16, 32, 32 * n).double()),
    "mm, int32": lambda n: (torch.mm, randint(9, (64 * n, 128)).int(), randint(9, (128, 128)).int()),
}

IMAGES: dict[str, Case] = {
    "unfold": on_an_image(nn.Unfold(3, padding=1)),
    "unfold, patches": lambda n: (nn.Unfold(16, stride=16), randn(1, 3, 224, 224 * n)),
    "fold": lambda n: (nn.Fold((56, 56 * n), 3, padding=1), randn(1, 16 * 9, 56 * 56 * n)),
    "Tensor.unfold": lambda n: (lambda x: x.unfold(1, 400, 160) * 2, randn(4, 16000 * n)),
    "pixel_shuffle": on_an_image(nn.PixelShuffle(2)),
    "pad, circular": on_an_image(nn.CircularPad2d(2)),
    "pad, reflecting": on_an_image(nn.ReflectionPad2d(2)),
    "pad, cropping": on_an_image(nn.ZeroPad2d((-1, 2, -1, 2))),
    "resize, linear": lambda n: (nn.Upsample(scale_factor=2, mode="linear"), randn(1, 64, 1000 * n)),
    "resize, nearest in 1d": lambda n: (nn.Upsample(scale_factor=2), randn(1, 64, 1000 * n)),
    "resize, nearest by 1.5": on_an_image(nn.Upsample(scale_factor=1.5)),
    "resize, nearest-exact": on_an_image(nn.Upsample(scale_factor=2, mode="nearest-exact")),
    "resize, nearest in 3d": on_a_volume(nn.Upsample(scale_factor=2)),
    "resize, trilinear": on_a_volume(nn.Upsample(scale_factor=2, mode="trilinear")),
    "resize, bicubic": lambda n: (nn.Upsample(scale_factor=2, mode="bicubic"), randn(1, 3, 128, 128 * n)),
    "resize, antialiased": lambda n: (
        partial(F.interpolate, scale_factor=0.4, mode="bilinear", antialias=True),
        randn(1, 3, 320, 320 * n),
    ),
    "resize, bytes": lambda n: (
        partial(F.interpolate, scale_factor=0.5, mode="bilinear", antialias=True),
        randint(256, (1, 3, 240, 320 * n), dtype=torch.uint8),
    ),
    "grid_sample": on_a_grid(),
    "grid_sample, border": on_a_grid(padding_mode="border"),
    "grid_sample, reflection": on_a_grid(padding_mode="reflection"),
    "grid_sample, nearest": on_a_grid(mode="nearest"),
    "grid_sample, bicubic": on_a_grid(mode="bicubic"),
    "grid_sample, 3 channels": lambda n: (
        partial(F.grid_sample, align_corners=True),
        randn(1, 3, 128, 128 * n),
        rand(1, 128, 128 * n, 2) * 2 - 1,
    ),
    "grid_sample in 3d": lambda n: (
        partial(F.grid_sample, align_corners=False),
        randn(1, 4, 8 * n, 24, 24),
        rand(1, 8 * n, 24, 24, 3) * 2 - 1,
    ),
    "affine_grid": lambda n: (lambda x: F.affine_grid(x, [1, 3, 128, 128 * n], False), randn(1, 2, 3)),
    "avg_pool3d": on_a_volume(nn.AvgPool3d(2)),
    "max_pool3d": on_a_volume(nn.MaxPool3d(2)),
    "max_pool2d, indices": on_an_image(nn.MaxPool2d(2, return_indices=True)),
    "max_pool3d, indices": on_a_volume(nn.MaxPool3d(2, return_indices=True)),
    "max_unpool2d": lambda n: (nn.MaxUnpool2d(2), *F.max_pool2d(randn(1, 32, 56, 56 * n), 2, return_indices=True)),
    "adaptive_avg_pool2d": on_an_image(nn.AdaptiveAvgPool2d(6)),
    "adaptive_avg_pool3d": on_a_volume(nn.AdaptiveAvgPool3d(3)),
    "adaptive_max_pool2d": on_an_image(nn.AdaptiveMaxPool2d(6)),
}

INDEXING: dict[str, Case] = {
    "embedding": lambda n: (nn.Embedding(5000, 128), randint(5000, (8, 512 * n))),
    "embedding, max_norm": lambda n: (
        lambda table, ids: aten.embedding_renorm(table, ids, 1.0, 2.0),
        randn(2000 * n, 64),
        randint(2000 * n, (1000 * n,)),
    ),
    **{f"embedding_bag, {mode}": on_bags(mode) for mode in ("sum", "mean", "max")},
    "embedding_bag, equal bags": lambda n: (nn.EmbeddingBag(5000, 128), randint(5000, (128 * n, 32))),
    "index, rows": on_edges(lambda x, index, _: x[index]),
    "index, rows by a matrix": on_edges(lambda x, index, _: x[index.view(-1, 8)]),
    "index, two indices": lambda n: (
        lambda x, index: x[torch.arange(4)[:, None], index],
        randn(4, 1024 * n, 64),
        randint(1024 * n, (4, 512 * n)),
    ),
    "index, pixels": lambda n: (lambda x, a, b: x[:, :, a, b], randn(1, 32, 56, 56), *randint(56, (2, 2000 * n))),
    "index, mask": on_rows(lambda x: x[x > 0]),
    "index_select, columns": lambda n: (
        lambda x, index: x.index_select(1, index),
        randn(64, 1024 * n),
        randint(1024 * n, (1024 * n,)),
    ),
    "gather": lambda n: (lambda x, index: x.gather(1, index), randn(64, 1024 * n), randint(1024 * n, (64, 1024 * n))),
    "gather, rows": lambda n: (
        lambda x, index: x.gather(1, index[..., None].expand(-1, -1, 128)),
        randn(2, 512 * n, 128),
        randint(512 * n, (2, 256 * n)),
    ),
    "take": lambda n: (torch.take, randn(64, 1024 * n), randint(65536 * n, (65536 * n,))),
    "index_add": on_edges(lambda x, index, rows: x.index_add(0, index, rows)),
    "index_put, accumulating": on_edges(lambda x, index, rows: x.index_put((index,), rows, accumulate=True)),
    "index_copy": lambda n: (
        lambda x, index, rows: x.index_copy(0, index, rows),
        randn(2000 * n, 64),
        torch.randperm(2000 * n)[: 1000 * n],
        randn(1000 * n, 64),
    ),
    "index_fill": on_edges(lambda x, index, _: x.index_fill(0, index, 0.0)),
    "index_reduce": on_edges(lambda x, index, rows: x.index_reduce(0, index, rows, "amax")),
    "scatter": lambda n: (lambda x, index: x.scatter(1, index, x), randn(64, 1024 * n), rand(64, 1024 * n).argsort()),
    "scatter_add": lambda n: (
        lambda x, index: x.scatter_add(1, index, x),
        randn(64, 1024 * n),
        randint(1024 * n, (64, 1024 * n)),
    ),
    "scatter_add, rows": on_edges(lambda x, index, rows: x.scatter_add(0, index[:, None].expand_as(rows), rows)),
    **{f"scatter_reduce, rows, {how}": scatter_rows(how) for how in ("mean", "amax", "prod")},
    "scatter_reduce, amin": lambda n: (
        lambda x, index, values: x.scatter_reduce(1, index, values, "amin"),
        randn(4, 250 * n),
        randint(250 * n, (4, 2000 * n)),
        randn(4, 2000 * n),
    ),
    "masked_fill": on_rows(lambda x: x.masked_fill(x > 0, 0.0)),
    "masked_scatter": on_rows(lambda x, y: x.masked_scatter(x > 0, y), 2),
    "masked_select": on_rows(lambda x: x.masked_select(x > 0)),
    "nonzero": on_rows(lambda x: (x > 1).nonzero()),
    "one_hot": lambda n: (partial(F.one_hot, num_classes=100), randint(100, (1000 * n,))),
    "diagonal_scatter": lambda n: (lambda x: x.diagonal_scatter(x[..., 0], 0, 1, 2), randn(16 * n, 64, 64)),
    "repeat_interleave": on_rows(lambda x: x.repeat_interleave(2, 1)),
    "flip": on_rows(lambda x: x.flip(1)),
    "flip, image": on_an_image(lambda x: x.flip(2, 3)),
    "roll": on_rows(lambda x: x.roll(5, 1)),
    "tril": lambda n: (torch.tril, randn(4 * n, 128, 128)),
    "transpose": on_rows(lambda x: x.T.contiguous()),
    "permute, image": on_an_image(lambda x: x.permute(0, 2, 3, 1).contiguous()),
    "slice with a step": on_rows(lambda x: x[:, ::2].contiguous()),
    "expand": on_rows(lambda x: x[:, :, None].expand(-1, -1, 4).contiguous()),
    "cat": on_rows(lambda x, y: torch.cat([x, y], 1), 2),
    "stack": on_rows(lambda x, y: torch.stack([x, y], -1), 2),
}

ORDER_AND_SCANS: dict[str, Case] = {
    "sort": on_rows(partial(torch.sort, stable=True)),
    "topk": on_rows(lambda x: x.topk(10)),
    "median": on_rows(lambda x: x.median(1).values),
    "kthvalue": on_rows(lambda x: x.kthvalue(7).values),
    "mode": on_integers(lambda x: x.mode().values),
    "argmax": on_rows(lambda x: x.argmax(1)),
    "argmax, channels": on_an_image(lambda x: x.argmax(1)),
    "max, with indices": on_an_image(lambda x: x.max(1)),
    "searchsorted": lambda n: (torch.searchsorted, randn(1000 * n).sort().values, randn(10000 * n)),
    "unique": lambda n: (partial(torch.unique, return_counts=True), randint(1000 * n, (10000 * n,))),
    "unique_consecutive": lambda n: (torch.unique_consecutive, randint(3, (10000 * n,))),
    "bincount": lambda n: (torch.bincount, randint(1000 * n, (50000 * n,))),
    "histc": on_rows(lambda x: x.histc(64, -4, 4)),
    "cumsum": on_rows(lambda x: x.cumsum(1)),
    "cumsum, first dim": lambda n: (lambda x: x.cumsum(0), randn(1024 * n, 64)),
    "cumprod": on_rows(lambda x: x.cumprod(1)),
    "cummax": on_rows(lambda x: x.cummax(1)),
    "logcumsumexp": on_rows(lambda x: x.logcumsumexp(1)),
    "sum": on_rows(lambda x: x.sum(1)),
    "sum, integers": on_integers(lambda x: x.sum(1)),
    "amax": on_rows(lambda x: x.amax(1)),
    "prod": on_rows(lambda x: x.prod(1)),
    "any": on_rows(lambda x: (x > 4).any(1)),
    "var": on_rows(lambda x: x.var(1)),
    "norm": on_rows(lambda x: x.norm(dim=1)),
    "logsumexp": on_rows(lambda x: x.logsumexp(1)),
    "log_softmax": on_rows(lambda x: x.log_softmax(1)),
}

TRANSFORMS_AND_MATRICES: dict[str, Case] = {
    "rfft": lambda n: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(32, 2048 * n)),
    "rfft and irfft": lambda n: (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2), randn(32, 2048 * n)),
    "fft, complex": lambda n: (
        lambda x: torch.view_as_real(torch.fft.fft(torch.view_as_complex(x))),
        randn(32, 2048 * n, 2),
    ),
    "rfft2 and irfft2": on_an_image(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2)),
    "stft": lambda n: (
        lambda x, w: torch.stft(x, 400, 160, window=w, return_complex=True).abs(),
        randn(48000 * n),
        rand(400),
    ),
    "stft, long window": lambda n: (
        lambda x, w: torch.stft(x, 2048, 512, window=w, return_complex=True).abs(),
        randn(48000 * n),
        rand(2048),
    ),
    "istft": lambda n: (
        lambda x, w: torch.istft(torch.view_as_complex(x), 1024, 256, window=w),
        randn(513, 100 * n, 2),
        rand(1024) + 1,
    ),
    "complex product": lambda n: (
        lambda x, y: torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(y)),
        *randn(2, 64, 1024 * n, 2),
    ),
    "inv": on_matrices(torch.linalg.inv),
    "det": on_matrices(torch.linalg.det),
    "solve": on_matrices(lambda x: torch.linalg.solve(x, x[..., :2] + 1)),
    "solve_triangular": on_matrices(lambda x: torch.linalg.solve_triangular(x, x + 1, upper=True)),
    "cholesky": on_matrices(torch.linalg.cholesky),
    "qr": on_matrices(lambda x: torch.linalg.qr(x).R.abs()),
    "svdvals": on_matrices(torch.linalg.svdvals),
    "eigvalsh": on_matrices(torch.linalg.eigvalsh),
    "pinv": on_matrices(torch.linalg.pinv),
    "matrix_exp": on_matrices(torch.linalg.matrix_exp),
}

ELEMENTWISE: dict[str, Case] = {
    **{
        name: on_rows(getattr(torch, name))
        for name in "sin erf erfc exp2 expm1 atan sinh sign signbit round isnan angle lgamma".split()
    },
    **{name: on_rows(getattr(torch, name), 2) for name in "atan2 fmax hypot isclose remainder gt".split()},
    **{name: on_rows(getattr(F, name)) for name in "softplus mish selu logsigmoid".split()},
    "erfinv": lambda n: (torch.erfinv, rand(64, 1024 * n)),
    "log1p": lambda n: (torch.log1p, rand(64, 1024 * n)),
    "pow": lambda n: (torch.pow, *rand(2, 64, 1024 * n)),
    "where": on_rows(lambda x, y: torch.where(x > 0, x, y), 2),
    "where, broadcast": on_rows(lambda x, y: torch.where(x[:, :1] > 0, x, y), 2),
    "nan_to_num": on_rows(torch.nan_to_num),
    "logical_and": on_rows(lambda x, y: (x > 0) & (y > 0), 2),
    "to int64": on_rows(lambda x: x.long()),
    "bit cast": on_rows(lambda x: x.view(torch.int32).clone()),
    "integer arithmetic": on_integers(lambda x: x * 3 + 1),
    "integer remainder": on_integers(lambda x: x % 7),
    "integer shift": on_integers(lambda x: x >> 2),
    "tanh, float64": lambda n: (torch.tanh, randn(64, 1024 * n).double()),
    "fake_quantize": on_rows(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.125, 0, -128, 127)),
    "binary_cross_entropy": lambda n: (F.binary_cross_entropy, *rand(2, 64, 1024 * n)),
    "cross_entropy": lambda n: (F.cross_entropy, randn(64, 1024 * n), randint(1024, (64,))),
    "random, normal": on_rows(torch.randn_like),
    "random, bernoulli": lambda n: (torch.bernoulli, rand(64, 1024 * n)),
    "random, multinomial": lambda n: (lambda x: x.multinomial(1), rand(1, 32000 * n)),
    "random, many draws": lambda n: (lambda x: x.multinomial(1000 * n, True), rand(1000 * n)),
    "random, permutation": lambda n: (lambda x: x[torch.randperm(len(x))], randn(10000 * n)),
}

CASES = LAYERS | IMAGES | INDEXING | ORDER_AND_SCANS | TRANSFORMS_AND_MATRICES | ELEMENTWISE
if vision:
    CASES |= {
        "torchvision nms": lambda n: (partial(vision.nms, iou_threshold=0.5), make_boxes(300 * n), rand(300 * n)),
        "torchvision roi_align": on_regions(partial(vision.roi_align, output_size=7, sampling_ratio=2)),
        "torchvision roi_pool": on_regions(partial(vision.roi_pool, output_size=7)),
        "torchvision ps_roi_align": on_regions(partial(vision.ps_roi_align, output_size=7, sampling_ratio=2)),
        "torchvision deform_conv2d": lambda n: (
            vision.DeformConv2d(32, 32, 3, padding=1),
            randn(1, 32, 28, 28 * n),
            randn(1, 18, 28, 28 * n),
        ),
    }
