import platform

import psutil
import pytest

from kbvqa_hf.runtime.heap import trim_heap_periodically


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators release free pages by themselves")
def test_trim_heap_periodically_releases_fragmented_pages():
    blocks = [b"x" * size for size in [50_000] * 4000]
    blocks = blocks[::-50]
    before = psutil.Process().memory_info().rss
    trim_heap_periodically.cache_clear()
    trim_heap_periodically()
    assert before - psutil.Process().memory_info().rss > 100e6
