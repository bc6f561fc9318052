"""Fourier transforms. The runtime has a kernel only for real input, and only in its optimized library."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowerkit.passes.decompositions.complex import Parts, joined, parts
from lowerkit.passes.decompositions.registry import aten, fixed, not_yet_rewritten, rewrite
from lowerkit.upstream.pytorch import untraced

# Up to this length a transform is a matrix product, which a backend can take.
_MAX_MATRIX = 512


@rewrite(aten._fft_c2c.default)
def complex_to_complex(z: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    return joined(*_transform(parts(z), dims, normalization, forward=forward))


@rewrite(aten._fft_r2c.default, when=not_yet_rewritten)
def real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    last = [part.movedim(-1, dims[-1]) for part in _transform_real(x.movedim(dims[-1], -1), onesided=onesided)]
    scale = _scale(x.shape[dims[-1]], normalization)
    return joined(*_transform((last[0] * scale, last[1] * scale), dims[:-1], normalization, forward=True))


@rewrite(aten._fft_c2r.default)
def complex_to_real(z: Tensor, dims: list[int], normalization: int, length: int) -> Tensor:
    """The sum of a spectrum's two parts is a Hartley transform, which one forward transform inverts."""
    real, imaginary = (
        part.movedim(dims[-1], -1).narrow(-1, 0, length // 2 + 1)
        for part in _transform(parts(z), dims[:-1], normalization, forward=False)
    )
    # A frequency that is its own mirror image counts once, and has no imaginary part.
    has_mirror_image = (2 * torch.arange(length // 2 + 1) % length != 0).to(real.dtype)
    if _is_short(length):
        cosines, sines = (matrix.T for matrix in _make_matrices(length, real.dtype, onesided=True))
        counts = (1 + has_mirror_image).unsqueeze(1) * _scale(length, normalization)
        return (real @ (cosines * counts) + imaginary @ (sines * counts)).movedim(-1, dims[-1])
    imaginary = imaginary * has_mirror_image
    real, imaginary = _transform_real(_join_halves(real + imaginary, real - imaginary, length), onesided=True)
    result: Tensor = _join_halves(real + imaginary, real - imaginary, length) * _scale(length, normalization)
    return result.movedim(-1, dims[-1])


def _transform(z: Parts, dims: Sequence[int], normalization: int, *, forward: bool) -> Parts:
    for dim in dims:
        length = z[0].shape[dim]
        (a, b), (c, d) = (_transform_real(part.movedim(dim, -1), onesided=not _is_short(length)) for part in z)
        # Each direction is the mirror image of the other.
        (real, imaginary), mirrored = ((a - d, c + b), (a + d, c - b))[:: 1 if forward else -1]
        if not _is_short(length):
            real, imaginary = _join_halves(real, mirrored[0], length), _join_halves(imaginary, mirrored[1], length)
        scale = _scale(length, normalization)
        z = (real * scale).movedim(-1, dim), (imaginary * scale).movedim(-1, dim)
    return z


def _is_short(length: Any) -> bool:
    return fixed(length) and length <= _MAX_MATRIX


def _transform_real(x: Tensor, *, onesided: bool = False) -> Parts:
    """Return the forward transform of a real signal along its last dim, not normalized."""
    length = x.shape[-1]
    if not _is_short(length):
        real, imaginary = parts(aten._fft_r2c(x, [x.dim() - 1], 0, True))
        if onesided:
            return real, imaginary
        return _join_halves(real, real, length), _join_halves(imaginary, -imaginary, length)
    cosines, sines = _make_matrices(length, x.dtype, onesided=onesided)
    return x @ cosines, x @ sines


def _make_matrices(length: int, dtype: torch.dtype, *, onesided: bool) -> list[Tensor]:
    """Return the real and the imaginary part of the forward transform, each as [places, frequencies]."""
    with untraced():
        turns = torch.outer(torch.arange(length), torch.arange(length // 2 + 1 if onesided else length)) % length
        angles = turns.double() * (-2 * math.pi / length)
        # Exact zeros keep the sign of a vanishing part, on which an angle depends, from being noise.
        return [wave.where(wave.abs() > 1e-12, 0).to(dtype) for wave in (angles.cos(), angles.sin())]


def _join_halves(first: Tensor, second: Tensor, length: Any) -> Tensor:
    """Return a sequence that has `first[k]` at each place k up to the middle, and `second[k]` at `length - k`."""
    half = first.shape[-1]
    if fixed(length):
        return torch.cat([first, second.index_select(-1, torch.arange(length - half, 0, -1))], -1)
    place = torch.arange(length)
    return torch.cat([first, second], -1).index_select(-1, torch.where(place < half, place, half + length - place))


def _scale(length: Any, normalization: int) -> Any:
    return (1.0, length**-0.5, 1 / length)[normalization]
