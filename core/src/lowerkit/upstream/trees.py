"""PyTorch's pytrees, apart from `pytorch.py`, which imports far more than running a program needs."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
