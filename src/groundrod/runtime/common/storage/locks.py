"""Keep two launches out of one folder, also on a file system that has no locks.

There the holder keeps rewriting the file. One that it has left behind stops changing, on whichever
machine it is read and whatever the clocks say.
"""

import atexit
import errno
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # such as Lustre's and NFS's answers
_SECONDS_BETWEEN_WRITES, _SECONDS_TO_WATCH, _SECONDS_TO_BE_OLD = 1.0, 5.0, 60
_MOMENT = 0.2  # for which `is_held` holds a lock, or two launches that start together write


class Lock:
    """It is held until this process ends, however that ends."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, FileLock(path, fallback_to_soft=False)
        self._released = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)

    def acquire(self) -> bool:
        try:
            self._lock.acquire(timeout=_MOMENT)
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return self._acquire_by_writing()
        return True

    def release(self) -> None:
        self._lock.release()
        if self._writer.is_alive():
            self._released.set()
            self._writer.join()

    def is_held(self) -> bool:
        """It doesn't wait, so without locks a killed holder counts for a further minute."""
        try:
            with self._lock.acquire(timeout=0):
                return False
        except OSError as error:  # a timeout is one too
            if error.errno not in _NO_LOCKS:
                return True
        return bool(self._read()) and time.time() - self._path.stat().st_mtime < _SECONDS_TO_BE_OLD

    def _acquire_by_writing(self) -> bool:
        first, deadline = self._read(), time.monotonic() + _SECONDS_TO_WATCH
        while first and time.monotonic() < deadline:
            time.sleep(_MOMENT)
            if self._read() != first:
                return False
        own = self._write()
        time.sleep(_MOMENT)
        if self._read() != own:
            return False
        self._writer.start()
        atexit.register(self.release)
        return True

    def _keep_writing(self) -> None:
        while not self._released.wait(_SECONDS_BETWEEN_WRITES):
            with suppress(OSError):
                self._write()
        with suppress(OSError):
            os.truncate(self._path, 0)

    def _write(self) -> bytes:
        """Write in place, so that the file is never empty."""
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(token := secrets.token_hex().encode())
        return token

    def _read(self) -> bytes:
        with suppress(FileNotFoundError):
            return self._path.read_bytes()
        return b""
