"""Returning freed memory to the operating system."""

import ctypes
import platform


def trim_heap() -> None:
    """Release the free pages that glibc keeps in each thread's arena. With another C library, do nothing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
