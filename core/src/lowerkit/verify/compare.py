"""Compares one result with PyTorch's."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from lowerkit.verify import regions
from lowerkit.verify.error_bound import ErrorBound, as_float, root_mean_square

# This much error is allowed without further thought, as a share of the largest value in an element's region.
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2}
DEFAULT_TOLERANCE = 1e-4
# A comparison says nothing if rounding must excuse more than this share of the values.
_MOST_EXCUSED_VALUES = 0.1
# For indices and flags, the share is this.
_MOST_EXCUSED_CHOICES = 0.5
# A program may have this multiple of a noisy run's `surprises`.
_SURPRISES = 4
# These hold amounts, as in an image or a quantized tensor, so a near value is nearly right. A near index is not.
_AMOUNTS = (torch.int8, torch.uint8, torch.int16)


@dataclass(frozen=True)
class ErrorLimits:
    """How much error is allowed, as shares of the largest value in an element's region."""

    tolerance: float
    # Whatever rounding explains, a larger error than this is not agreement.
    cap: float
    # Whether an error above the cap is a fault even if rounding explains it, as it is where float32 could cure it.
    cap_is_strict: bool = False
    # Whether rounding may move a few elements far, and others in each run, as it does once activations are quantized.
    has_outliers: bool = False


@dataclass(frozen=True)
class Comparison:
    """How one result of one call compares with PyTorch's."""

    # This says what is wrong with the result, if anything is.
    fault: str = ""
    # These are the largest error and the largest bound, of the elements that were not excused.
    error: float = 0.0
    bound: float = 0.0
    # This is the number of elements that differ beyond the cap, each because a near tie or rounding decides it.
    excused: int = 0
    # This says why the comparison shows neither a fault nor agreement, if it does not.
    doubt: str = ""


def form_differs(got: Any, want: Any) -> str:
    """Return how the type, dtype or shape of `got` is wrong, or an empty string if none is."""
    if not isinstance(want, torch.Tensor):
        return "" if type(got) is type(want) else f"is {got!r}, where PyTorch gives {want!r}"
    if isinstance(got, torch.Tensor) and (got.shape, got.dtype) == (want.shape, want.dtype):
        return ""
    actual = f"{got.dtype} {list(got.shape)}" if isinstance(got, torch.Tensor) else repr(got)
    return f"is {actual}, where PyTorch gives {want.dtype} {list(want.shape)}"


def count_differences(first: Any, second: Any, tolerance: float) -> int:
    """Return how many elements of two results differ by over this share of the largest, or all if their forms do."""
    if not isinstance(first, torch.Tensor) or not first.numel():
        return 0
    if form_differs(first, second):
        return first.numel()
    values = as_float(second).nan_to_num(0, 0, 0)
    allowed = tolerance * values.abs().max() if first.is_floating_point() or first.is_complex() else 0
    return int(((as_float(first).nan_to_num(0, 0, 0) - values).abs() > allowed).sum())


def compare(got: Any, want: Any, tolerance: float) -> Comparison:
    """Compare within a fixed tolerance."""
    comparison = compare_within(got, want, ErrorLimits(tolerance, cap=tolerance), coarse=True)
    return replace(comparison, bound=tolerance) if comparison.bound else comparison


def compare_within(
    got: Any, want: Any, limits: ErrorLimits, rounding: ErrorBound | None = None, *, coarse: bool = False
) -> Comparison:
    """Compare within the tolerance, and the error bound if that has been measured.

    Args:
        coarse: Whether to judge by the scales in which errors are stated, and not by the finest.
    """
    if fault := form_differs(got, want):
        if rounding and rounding.may_change_shape and isinstance(got, torch.Tensor) and got.dtype == want.dtype:
            return Comparison(doubt="a near tie decides its size")
        return Comparison(fault)
    if not isinstance(want, torch.Tensor | float):
        return Comparison("" if got == want else f"is {got!r}, where PyTorch gives {want!r}")
    got, want = torch.as_tensor(got), torch.as_tensor(want)
    if want.is_floating_point() or want.is_complex() or (rounding and want.dtype in _AMOUNTS):
        return _compare_amounts(as_float(got), as_float(want), limits, rounding, coarse=coarse)
    return _compare_choices(got, want, rounding)


def _compare_choices(got: torch.Tensor, want: torch.Tensor, rounding: ErrorBound | None) -> Comparison:
    """Compare indices or truth values. One is excused only if a near tie was seen to change that very element."""
    differs = got != want
    count = int(differs.sum())
    if count and (rounding is None or (differs & (rounding.own == 0)).any()):
        return Comparison(f"differs from PyTorch's in {count} of {want.numel()} values")
    if count > _MOST_EXCUSED_CHOICES * want.numel():
        return Comparison(excused=count, doubt="near ties decide most of it")
    return Comparison(excused=count)


def _compare_amounts(
    got: torch.Tensor, want: torch.Tensor, limits: ErrorLimits, rounding: ErrorBound | None, *, coarse: bool
) -> Comparison:
    finite = want.isfinite()
    if not torch.equal(got.isnan(), want.isnan()) or bool(((got != want) & (want.isinf() | got.isinf())).any()):
        return Comparison("has NaN or infinity in other places than PyTorch's")
    if not finite.any():
        return Comparison(doubt="it is all NaN in PyTorch too" if want.numel() and want.isnan().all() else "")

    errors = (got - want).abs().where(finite, 0)
    fine_scales = regions.find_scales(want.where(finite, 0))
    scales = regions.coarsen(fine_scales)
    tolerated = limits.tolerance * (scales if coarse else fine_scales)
    allowed = tolerated if rounding is None else tolerated + rounding.own + rounding.typical
    if (wrong := errors > allowed).any() and not (
        limits.has_outliers and _is_like_a_noisy_run(errors, wrong, rounding)
    ):
        return Comparison(_describe_error(errors, scales if coarse else fine_scales, wrong))
    if rounding and _is_too_noisy(errors - tolerated, rounding):
        share = root_mean_square(errors) / max(root_mean_square(want.where(finite, 0)), 1e-30)
        return Comparison(f"is off by {share:.2g} in the root mean square, which rounding does not explain")

    excused = errors > limits.cap * scales
    if excused.any() and limits.cap_is_strict:
        return Comparison(_describe_error(errors, scales, excused))
    count, shares = int(excused.sum()), errors / scales
    if count > _MOST_EXCUSED_VALUES * want.numel():
        moved = f"rounding alone moves it by {float(shares.max()):.2g} of its size"
        return Comparison(excused=count, doubt=f"{moved}, and the most that is allowed for is {limits.cap:g}")
    bound = limits.tolerance if rounding is None else min(float((allowed / scales).max()), limits.cap)
    return Comparison(error=float(shares.where(~excused, 0).max()), bound=bound, excused=count)


def _is_like_a_noisy_run(errors: torch.Tensor, unexplained: torch.Tensor, rounding: ErrorBound | None) -> bool:
    """Return whether the errors that no run has explained are about as few as a further run's, and no larger."""
    if rounding is None or int(unexplained.sum()) > _SURPRISES * rounding.surprises:
        return False
    return bool((errors <= rounding.loudest)[unexplained].all())


def _is_too_noisy(excess: torch.Tensor, rounding: ErrorBound) -> bool:
    """Return whether the errors are too large together, as a wrong scale makes them, though none is by itself."""
    is_a_tie = (excess <= rounding.own) & (rounding.own > 2 * rounding.typical)
    return root_mean_square(excess.clamp(min=0).where(~is_a_tie, 0)) > rounding.overall


def _describe_error(errors: torch.Tensor, scales: torch.Tensor, wrong: torch.Tensor) -> str:
    shares = (errors / scales).where(wrong, 0).flatten()
    worst = int(shares.argmax())
    scale = float(scales.flatten()[worst])
    of = "its largest value" if scale == float(scales.max()) else f"its values that are under {scale:.2g}"
    return f"is off by {float(shares[worst]):.2g} of {of}"
