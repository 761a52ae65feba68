"""Give a forked process its own position in each file that it has inherited for reading."""

import io
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from ..safeguards.boundary import walk


def reopen_inherited(objects: dict[str, object]) -> None:
    """Open anew what is only read, by C libraries too, and the readable files in `objects`.

    A log that several processes write must go on sharing its position.
    """
    if sys.platform == "win32":
        return
    import fcntl

    held = None
    for descriptor in (int(it.name) for it in list(Path("/dev/fd").iterdir())):
        with suppress(OSError):  # such as the one that has listed the folder
            if descriptor < 3 or not stat.S_ISREG(os.fstat(descriptor).st_mode):
                continue
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if flags == os.O_RDWR and held is None:
                held = _descriptors_in(objects)
            if flags != os.O_RDONLY and not (flags == os.O_RDWR and held and descriptor in held):
                continue
            if sys.platform == "darwin":
                path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
            else:
                path = f"/proc/self/fd/{descriptor}"
            fresh = os.open(path, flags)
            os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(fresh, descriptor, os.get_inheritable(descriptor))
            os.close(fresh)


def _descriptors_in(objects: dict[str, object]) -> set[int]:
    found = set()
    for _, value, _ in walk(objects):
        with suppress(OSError, ValueError):  # it is closed, or in memory
            if isinstance(value, io.IOBase):
                found.add(value.fileno())
    return found
