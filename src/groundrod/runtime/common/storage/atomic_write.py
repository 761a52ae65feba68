"""Write a file so that it is always whole: the old one, or the new one."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


def partial_of(path: Path) -> Path:
    """Return the name that a file has while it is written."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once the block has ended without an error."""
    partial = partial_of(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for patience in range(20, -1, -1):
            try:
                partial.replace(path)
                break
            except PermissionError:  # Windows, while another program reads the file
                if not patience:
                    raise
                time.sleep(0.1)
        with suppress(OSError):  # Windows can't open a folder, and doesn't need to
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)  # makes the new name survive a power cut
            finally:
                os.close(descriptor)
    finally:
        with suppress(OSError):
            partial.unlink()


def link_or_copy(path: Path, other: Path) -> None:
    """Keep the file under another name too, whatever later takes its place."""
    (staged := partial_of(other)).parent.mkdir(parents=True, exist_ok=True)
    staged.unlink(missing_ok=True)
    try:
        staged.hardlink_to(path)
    except (OSError, NotImplementedError):
        shutil.copy2(path, staged)
    with suppress(PermissionError):  # Windows, while another program reads it
        staged.replace(other)
    staged.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
