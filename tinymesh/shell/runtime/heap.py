"""Return freed heap memory to the operating system."""

import ctypes
import sys

lazy import pyarrow as pa


def release_free_memory() -> None:
    """Release the free blocks that Arrow and glibc retain, which later large allocations cannot reuse."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
