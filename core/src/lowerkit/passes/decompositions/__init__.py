"""Other ways to write the ops that ExecuTorch's kernels lack or get wrong.

A rewrite applies only to an op that no backend took whole, and its pieces are offered to the backends again.
"""

from lowerkit.passes.decompositions import (  # noqa: F401  (each registers its rewrites)
    backward,
    bit_casts,
    checked,
    deformable,
    elementwise,
    fourier,
    fused_transformer,
    indexing,
    layers,
    linear_systems,
    matrix_factors,
    numbers,
    ordering,
    pooling,
    prims,
    quantized,
    random_numbers,
    regions,
    resizing,
    rows,
    sampling,
    scans,
    segments,
    selection,
    suppression,
    windows,
    workarounds,
)
from lowerkit.passes.decompositions.complex import is_complex_arithmetic
from lowerkit.passes.decompositions.registry import must_be_exact, rewrites_of

__all__ = ["is_complex_arithmetic", "must_be_exact", "rewrites_of"]
