"""Any resize that is linear and treats height and width apart is two matrix products.

PyTorch itself supplies each matrix, by resizing an identity, so every convention is kept.
"""

from collections.abc import Iterator

import torch

from lowerkit.backends.kit.rules import refuse, require
from lowerkit.ir.types import TensorType
from lowerkit.upstream.pytorch import Op

_MAX_MATRIX = 1 << 20


def resize_matrices(
    op: Op, x: TensorType, out: TensorType, *options: bool, scales: list[float] | None = None
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each of the dims -2 and -1 that the resize changes, with its matrix of [outputs, inputs].

    `op` takes a tensor, a size and `options`, and then the two scale factors if there are any.
    """
    for axis, dim in enumerate((-2, -1)):
        old, new = x.shape[dim], out.shape[dim]
        if not isinstance(old, int) or not isinstance(new, int):
            refuse("its sampling points depend on a dynamic height or width", kind="dynamic_size")
        require(old * new <= _MAX_MATRIX, f"there is no kernel for it, and a {new} x {old} matrix is too large")
        # The other dim has size 2, since PyTorch's antialiasing kernel mishandles a size of 1.
        identity = torch.eye(old)[None, :, None].expand(-1, -1, 2, -1)
        if dim == -2:
            image, size, other_dim = identity.mT, [new, 2], -1
        else:
            image, size, other_dim = identity, [2, new], -2
        factors = [scales[axis] if place == axis else None for place in (0, 1)] if scales else []
        matrix = op(image.contiguous(), size, *options, *factors).select(other_dim, 0)[0].T
        if not torch.equal(matrix, torch.eye(old)):
            yield dim, matrix


def whole_factors(x: TensorType, out: TensorType, scales: list[float] | None) -> list[int] | None:
    """Return the factors, if the resize just multiplies both sizes by integers."""
    if scales:
        return [int(scale) for scale in scales] if all(scale == int(scale) for scale in scales) else None
    sizes = list(zip(x.shape[2:], out.shape[2:], strict=True))
    factors = [next((n for n in range(1, 65) if old * n == new), 0) for old, new in sizes]
    return factors if all(factors) else None
