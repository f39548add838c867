"""Tunes glibc's allocator for a process that runs a model. With another C library, these do nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3


def configure_malloc() -> None:
    """By default, glibc returns each layer's activations to the OS, and the next layer page-faults them in again."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _GLIBC.mallopt(_M_TOP_PAD, 64 << 20)


def trim_heap() -> None:
    """Returns the heap's free pages to the OS."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
