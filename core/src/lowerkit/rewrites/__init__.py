"""Other ways to write the ops that ExecuTorch's kernels lack or get wrong.

A rewrite applies only to an op that no backend took whole, and its pieces are offered to the backends again.
"""

from lowerkit.rewrites.registry import rewrites_of

__all__ = ["rewrites_of"]
