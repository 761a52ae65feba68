"""Make forks of this process cheap: each copies and frees one entry of a page table per page."""

import ctypes
from pathlib import Path

SIZE, MADV_COLLAPSE = 2**21, 25  # Linux before 6.1 refuses that advice, which does no harm


def gather():
    """Move this process's own memory into huge pages. Writes beside a fork split some again."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, rights, _, _, _, *name = line.split()
        if rights == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(it, 16) for it in addresses.split(b"-"))
            for page in range(start + -start % SIZE, end - SIZE + 1, SIZE):
                madvise(page, SIZE, MADV_COLLAPSE)
