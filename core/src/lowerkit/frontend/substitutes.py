"""Other ways to write the torch functions that export traces for the example's sizes only, or not at all.

Each takes the arguments of the function that it stands for, and returns NotImplemented where export copes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.frontend import gradients, padding
from lowerkit.frontend.known_values import KnownValues, outside_the_trace
from lowerkit.ir.conditions import upper_bound

# With more differences between two sets of points than this, `cdist` is computed by a matrix product.
_MOST_DIFFERENCES = 1 << 22


def list_substitutes(known: KnownValues) -> dict[Any, Callable[..., Any]]:
    """Return the substitute for each function."""
    return {
        torch.linspace: linspace,
        torch.logspace: logspace,
        torch.hann_window: partial(cosine_window, 0.5),
        torch.hamming_window: partial(cosine_window, 0.54),
        torch.max_pool1d: max_pool1d,
        F.max_pool1d: max_pool1d,
        F.pad: padding.pad,
        torch.linalg.lstsq: least_squares,
        torch.affine_grid_generator: affine_grid,
        F.affine_grid: affine_grid,
        torch.cdist: distances,
        torch.autograd.grad: gradients.grad,
        torch.autograd.backward: gradients.grad,
        Tensor.backward: gradients.backward,
        torch.masked_select: masked_select,
        Tensor.masked_select: masked_select,
        torch.fused_moving_avg_obs_fake_quant: lambda *args: observe_and_fake_quantize(known, *args),
    }


def _is_dynamic(*numbers: Any) -> bool:
    return any(isinstance(number, ir.SYMBOLIC) for number in numbers)


def linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **_placement: Any) -> Any:
    if not _is_dynamic(start, end, steps):
        return NotImplemented
    place = torch.arange(steps, dtype=torch.float64)
    last = torch.scalar_tensor(steps - 1, dtype=torch.float64).clamp(min=1)
    return (place * (end - start) / last + start).to(dtype or torch.get_default_dtype())


def logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **_placement: Any) -> Any:
    if not _is_dynamic(start, end, steps):
        return NotImplemented
    return (base ** linspace(start, end, steps, dtype=torch.float64)).to(dtype or torch.get_default_dtype())


def cosine_window(height: float, window_length: Any, periodic: bool = True, *shaping: Any, **options: Any) -> Any:
    if not _is_dynamic(window_length) or shaping or not set(options) <= set(ir.PLACEMENT_ARGUMENTS) | {"dtype"}:
        return NotImplemented
    period = torch.scalar_tensor(window_length - (0 if periodic else 1), dtype=torch.float64)
    window = height - (1 - height) * (torch.arange(window_length, dtype=torch.float64) * math.tau / period).cos()
    is_one_point = period + (0 if periodic else 1) == 1
    return torch.where(is_one_point, 1, window).to(options.get("dtype") or torch.get_default_dtype())


def max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not _is_dynamic(*input.shape) or return_indices:
        return NotImplemented

    def in_two_dims(height: int, width: Any) -> list[int]:
        return [height, width if isinstance(width, int) else width[0]]

    kernel, steps = in_two_dims(1, kernel_size), in_two_dims(1, stride or kernel_size)
    pooled = F.max_pool2d(
        input.unsqueeze(-2), kernel, steps, in_two_dims(0, padding), in_two_dims(1, dilation), ceil_mode
    )
    return pooled.squeeze(-2)


def least_squares(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """Export cannot tell the shapes of the results. With the default driver, two of them are empty."""
    if driver not in (None, "gelsy") or B.dim() != A.dim():
        return NotImplemented
    results = torch.linalg.pinv(A, rtol=rcond) @ B, A.new_zeros(0), torch.linalg.matrix_rank(A, rtol=rcond)
    return torch.return_types.linalg_lstsq((*results, A.new_zeros(0)))  # type: ignore[attr-defined]


def affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    if not _is_dynamic(*size):
        return NotImplemented
    batch, _, *lengths = size
    # The last column of theta is the shift, and the first goes with the innermost dim.
    spread = [batch, *[1] * len(lengths), len(lengths)]
    grid = theta[..., -1].reshape(spread)
    for axis, length in enumerate(lengths):
        span = torch.scalar_tensor(length - 1 if align_corners else length, dtype=theta.dtype).clamp(min=1)
        places = (2 * torch.arange(length, dtype=theta.dtype) - (length - 1)) / span
        column = theta[..., len(lengths) - 1 - axis].reshape(spread)
        grid = grid + places.reshape(length, *[1] * (len(lengths) - axis)) * column
    return grid


def distances(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    """PyTorch chooses its method by the number of points, which fixes that number to one side of 25."""
    if not _is_dynamic(*x1.shape, *x2.shape):
        return NotImplemented
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    largest = upper_bound(math.prod([*batch, *x1.shape[-2:], x2.shape[-2]]))
    if p == 2 and largest > _MOST_DIFFERENCES and compute_mode != "donot_use_mm_for_euclid_dist":
        squares = x1.square().sum(-1, keepdim=True) + x2.square().sum(-1).unsqueeze(-2)
        return (squares - 2 * x1 @ x2.mT).clamp(min=0).sqrt()
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Export bounds the result by the size of `input`, although a larger mask can select more."""
    x, mask = torch.broadcast_tensors(input, mask)
    return x[mask] if x.dim() else x.reshape(1)[mask.reshape(1)]


def observe_and_fake_quantize(known: KnownValues, x: Tensor, *arguments: Any) -> Any:
    """Trace torch.ao's fused quantizer, which writes to its buffers, as the plain one with its last scales."""
    observes, quantizes, _, _, scale, zero_point, _, low, high, axis, is_by_channel, *_ = (*arguments, False)
    observes, quantizes = known.read(observes), known.read(quantizes)
    with outside_the_trace():
        if observes is None or quantizes is None or observes.any():
            raise LowerkitError(
                "its fake quantizer still observes, and would change its scale with each call. "
                "Call model.apply(torch.ao.quantization.disable_observer) first."
            )
        if not quantizes.any():
            return x
    if is_by_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)
