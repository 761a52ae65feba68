"""Have glibc keep freed memory. Otherwise tensors go back to the kernel at every step."""

import ctypes
import os
from contextlib import suppress

# A new process reads these by itself. They mean nothing to another C library.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}  # glibc's numbers for them


def keep_freed_memory() -> None:
    """Put the settings into effect in a process that has started without them."""
    with suppress(AttributeError, TypeError, ValueError):  # another C library, or the user's value
        for name, option in _MALLOPT.items():
            ctypes.CDLL(None).mallopt(option, int(os.environ.get(name, ALLOCATOR[name])))
