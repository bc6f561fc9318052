"""Gives the memory that PyTorch has freed back to the system, before the runtime needs as much again."""

import ctypes
import platform


def release_free_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, such as a layer's cache, for as long as a later block is in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
