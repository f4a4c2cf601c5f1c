"""Return the memory of policies that are no longer served."""

import ctypes
import gc
import platform


def give_back_memory() -> None:
    # A policy's parts refer to one another, and Python collects by count of objects, not by size.
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # which keeps freed blocks of under 32 MB for itself
        ctypes.CDLL(None).malloc_trim(0)
