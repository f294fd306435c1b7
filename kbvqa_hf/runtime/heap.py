"""Returning memory to the operating system. Both functions do nothing outside Linux."""

import ctypes
import mmap
import sys

from cachetools.func import ttl_cache
from torch import nn

from kbvqa_hf.utils.heap import trim_heap

MADV_PAGEOUT = 21


@ttl_cache(maxsize=1, ttl=5)
def trim_heap_periodically() -> None:
    """Release the free pages of glibc's heap, at most every five seconds, since touching them again takes time.

    Tensors of varying sizes fragment the heap by gigabytes over a few hundred images.
    """
    trim_heap()


def page_out_weights(module: nn.Module) -> None:
    """Evict the pages of `module`'s memory-mapped weights. They are read from disk again if they are used."""
    if sys.platform == "linux":
        for parameter in module.parameters():
            offset = parameter.data_ptr() % mmap.PAGESIZE
            address, length = (
                ctypes.c_void_p(parameter.data_ptr() - offset),
                ctypes.c_size_t(parameter.nbytes + offset),
            )
            ctypes.CDLL(None).madvise(address, length, MADV_PAGEOUT)
