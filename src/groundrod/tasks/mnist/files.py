"""MNIST's four files, in torchvision's layout: packed, unpacked or both."""

import gzip
import io
import math
import socket
import tempfile
from contextlib import redirect_stderr, suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torchvision.datasets import MNIST
from torchvision.datasets.utils import check_integrity, download_url

from groundrod.runtime import Refusal

Array = NDArray[np.uint8]
ARCHIVES: dict[str, str] = dict(MNIST.resources)  # name -> MD5; train then test, images then labels
SAMPLE = Path(__file__).with_name("sample.npz")
SILENCE_SECONDS = 5


def present(folder: Path) -> bool:
    return all(_existing(folder / name) for name in ARCHIVES)


def read(folder: Path) -> list[Array]:
    return [_read(folder / name) for name in ARCHIVES]


def read_sample() -> list[Array]:
    with np.load(SAMPLE) as sample:
        return [sample[name] for name in ("images", "labels", "test_images", "test_labels")]


def download(folder: Path, mirrors: list[str] | None) -> str | None:
    """Fetch what is missing or damaged. Returns why that failed, or None."""
    wanted = [folder / name for name in ARCHIVES if _intact(folder / name) is None]
    for archive in wanted:
        if failure := _fetch(archive, MNIST.mirrors if mirrors is None else mirrors):
            # Damage is never a reason to change to the sample.
            for unfetched in wanted[wanted.index(archive) :]:
                if _existing(unfetched):
                    raise _unreadable(unfetched)
            return failure
    return None


def _fetch(archive: Path, mirrors: list[str]) -> str | None:
    failure = "there are no mirrors"
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_SECONDS)  # torchvision itself would wait for ever
    try:
        for mirror in mirrors:
            try:
                archive.parent.mkdir(parents=True, exist_ok=True)
                url = f"{mirror.rstrip('/')}/{archive.name}"
                with tempfile.TemporaryDirectory(dir=archive.parent) as staging:
                    with redirect_stderr(io.StringIO()):  # its progress bar
                        download_url(url, staging, archive.name, ARCHIVES[archive.name])
                    Path(staging, archive.name).replace(archive)
            except (OSError, RuntimeError, ValueError, HTTPException) as error:
                failure = f"{mirror}: {getattr(error, 'reason', error)}"
            else:
                print(f"Downloaded {archive}")
                return None
    finally:
        socket.setdefaulttimeout(timeout)
    return failure


def _existing(archive: Path) -> list[Path]:
    return [path for path in (archive.with_suffix(""), archive) if path.is_file()]


def _intact(archive: Path) -> Path | None:
    """An unpacked file must be as long as its header says; an archive must match its MD5."""
    unpacked = archive.with_suffix("")
    if unpacked.is_file():
        with unpacked.open("rb") as file:
            shape, offset = _header(file.read(16))
        if shape and unpacked.stat().st_size == offset + math.prod(shape):
            return unpacked
    return archive if check_integrity(archive, ARCHIVES[archive.name]) else None


def _header(content: bytes) -> tuple[list[int], int]:
    dimensions = {b"\0\0\x08\x01": 1, b"\0\0\x08\x03": 3}.get(content[:4], 0)
    offset = 4 + 4 * dimensions
    return [int.from_bytes(content[start : start + 4]) for start in range(4, offset, 4)], offset


def _read(archive: Path) -> Array:
    """Mapped, so that all processes share one copy. Only in a read-only folder has each its own."""
    if (path := _intact(archive)) is None:
        raise _unreadable(archive)
    if path == archive:
        content = bytearray(gzip.decompress(path.read_bytes()))
        shape, offset = _header(bytes(content[:16]))
        return np.frombuffer(content, np.uint8, offset=offset).reshape(shape)
    with path.open("rb") as file:
        shape, offset = _header(file.read(16))
    return np.memmap(path, np.uint8, "c", offset, tuple(shape))


def unpack(folder: Path) -> None:
    for archive in (folder / name for name in ARCHIVES if _intact(folder / name) == folder / name):
        with suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as staging:
            Path(staging, "file").write_bytes(gzip.decompress(archive.read_bytes()))
            Path(staging, "file").replace(archive.with_suffix(""))


def _unreadable(archive: Path) -> Refusal:
    found = _existing(archive)
    problem = f"{found[0]} is truncated or damaged" if found else f"{archive} is missing"
    return Refusal(
        f"{problem}, and could not be downloaded.", "copy it again, or use data.source=sample"
    )
