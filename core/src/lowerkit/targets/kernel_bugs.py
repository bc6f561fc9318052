"""The bugs that kernels have in older releases of ExecuTorch.

A call that would meet one is rewritten for such a release, and a file that has one needs the release of the fix.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lowerkit.targets.releases import Release


class CallTensor(NamedTuple):
    """An operand or a result of a kernel's call. A dynamic size is given as its formula."""

    dtype: torch.dtype
    shape: Sequence[int | str]


@dataclass(frozen=True, eq=False)
class KernelBug:
    fixed_in: Release
    kernels: Collection[str]
    # This completes "Before that release, the kernel".
    symptom: str
    # This is given the tensors of a call, with the results last.
    shows: Callable[[Sequence[CallTensor]], bool]


def _is_half(tensors: Sequence[CallTensor]) -> bool:
    return tensors[0].dtype in (torch.float16, torch.bfloat16)


def _broadcasts_operand_of_higher_rank(tensors: Sequence[CallTensor]) -> bool:
    """Return whether an optimized kernel may repeat along one dim the operand that has more leading 1s."""
    if len(tensors) < 3 or len({tensor.dtype for tensor in tensors}) > 1 or _is_half(tensors):
        return False
    full, repeated = sorted((list(tensor.shape) for tensor in tensors[:2]), key=len)
    extra = len(repeated) - len(full)
    if not extra or list(tensors[-1].shape[extra:]) != full or repeated[extra:] == full or set(repeated) == {1}:
        return False
    if any(isinstance(size, int) and size != 1 for size in repeated[:extra]):
        return False
    if any(isinstance(size, str) for size in (*full, *repeated)):  # Any dynamic size may be 1 in a call.
        return True
    full, repeated = _drop_leading_ones(full), _drop_leading_ones(repeated)
    if len(full) != len(repeated):
        return (len(full), len(repeated)) == (2, 1)
    return repeated.count(1) == 1


def _drop_leading_ones(shape: list[int | str]) -> list[int | str]:
    return shape[next(dim for dim, size in enumerate(shape) if size != 1) :]


BATCH_STATISTICS = KernelBug(
    Release(1, 2),
    ["aten::_native_batch_norm_legit.no_stats_out"],
    "starts its sums from uninitialized memory",
    lambda _: True,
)
COMPLEX_DTYPES = KernelBug(
    Release(1, 2),
    ["aten::div.out", "dim_order_ops::_to_dim_order_copy.out"],
    "has no complex dtypes",
    lambda tensors: any(tensor.dtype.is_complex for tensor in tensors),
)
_SUMS_IN_HALF = "adds up in half precision"
HALF_NORMS = KernelBug(
    Release(1, 2), ["aten::native_group_norm.out", "aten::native_layer_norm.out"], _SUMS_IN_HALF, _is_half
)
HALF_SAMPLING = KernelBug(Release(1, 3), ["aten::grid_sampler_2d.out"], _SUMS_IN_HALF, _is_half)
HALF_SUMS = KernelBug(
    Release(1, 4),
    ["aten::_log_softmax.out", "aten::_softmax.out", "aten::mean.dtype_out", "aten::mean.out", "aten::sum.IntList_out"],
    _SUMS_IN_HALF,
    _is_half,
)
SHORT_FILTER = KernelBug(
    Release(1, 4), ["aten::_upsample_bilinear2d_aa.out"], "cuts its filter off at 4 pixels", lambda _: True
)
BROADCAST_RANK = KernelBug(
    Release(1, 5),
    ["aten::add.out", "aten::div.out", "aten::mul.out", "aten::sub.out"],
    "fails if the operand that it broadcasts has the higher rank",
    _broadcasts_operand_of_higher_rank,
)
# The latest fix comes first.
KERNEL_BUGS = (BROADCAST_RANK, SHORT_FILTER, HALF_SUMS, HALF_SAMPLING, HALF_NORMS, COMPLEX_DTYPES, BATCH_STATISTICS)
