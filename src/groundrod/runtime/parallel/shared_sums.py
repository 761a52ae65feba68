"""Add up tensors over the ranks of one machine, through memory that they share.

gloo passes each part of a sum between three threads and over a socket, which takes as long as a
small model's backward pass. Here each rank writes its values, adds up its own slice of everyone's,
and reads the result.
"""

import os
import tempfile
from contextlib import ExitStack, suppress
from io import FileIO
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from . import peers

_WINDOW = 2**20  # bytes for each rank; a larger tensor goes through it in parts


class SharedSums:
    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self._folder, self._rank, self._ranks = folder, rank, ranks
        self._heard = [_pipe(folder / f"{rank}-{it}", "r") for it in _distances(ranks)]
        size = (ranks + 1) * _WINDOW
        memory = torch.from_file(str(folder / "memory"), True, size, dtype=torch.uint8)
        self._memory = memory.view(ranks + 1, _WINDOW)

    def connect(self) -> None:
        """A pipe without a reader on this machine can't be opened, even in a shared folder."""
        names = (f"{(self._rank + it) % self._ranks}-{it}" for it in _distances(self._ranks))
        self._told = [_pipe(self._folder / it, "w") for it in names]

    def add(self, values: Tensor, divisor: int = 1) -> None:
        """Replace a contiguous tensor by the sum of all ranks'. All ranks call this together."""
        rank, ranks, rows = self._rank, self._ranks, self._memory.view(values.dtype)
        wide = type_of_sum(values.dtype, ranks)
        for part in values.view(-1).split(rows.shape[1]):
            size = part.numel()
            own = slice(rank * size // ranks, (rank + 1) * size // ranks)
            rows[rank, :size] = part
            self._meet(size)
            rows[ranks, own] = rows[:ranks, own].sum(0, dtype=wide).div_(divisor)
            self._meet(size)
            part.copy_(rows[ranks, :size])

    def _meet(self, size: int) -> None:
        """Wait for all ranks. Each hears from the one that is 1, 2, 4 and so on before it."""
        word = size.to_bytes(4)
        for told, heard in zip(self._told, self._heard, strict=True):
            try:
                told.write(word)
                answer = heard.read(4)
            except BrokenPipeError:
                answer = b""
            if not answer:
                raise ConnectionError("the exchange was closed by peer")
            if answer != word:
                raise peers.OutOfStep("the ranks add up tensors of different sizes")


def type_of_sum(dtype: torch.dtype, ranks: int) -> torch.dtype:
    """Return one in which the order of adding does not matter. Two are rounded once in any."""
    is_exact = ranks == 2 and dtype == torch.float32
    return dtype if is_exact else torch.promote_types(dtype, torch.float64)


def shared_sums(rank: int, ranks: int) -> SharedSums | None:
    """Return None on all ranks if one can't take part. All ranks call this together."""
    if not hasattr(os, "mkfifo"):
        return None
    with ExitStack() as stack:
        folder, sums, connected = None, None, False
        if rank == 0:
            with suppress(OSError):
                folder = _furnish(Path(stack.enter_context(tempfile.TemporaryDirectory())), ranks)
        if folder := peers.broadcast(folder, 0):
            with suppress(OSError, RuntimeError):  # the latter is torch's, if it can't map a file
                sums = SharedSums(folder, rank, ranks)
        if all(peers.gather(sums is not None)) and sums:
            with suppress(OSError):
                sums.connect()
                connected = True
        return sums if all(peers.gather(connected)) else None


def _furnish(folder: Path, ranks: int) -> Path:
    (folder / "memory").write_bytes(bytes((ranks + 1) * _WINDOW))  # so that the disk has room
    for rank, distance in product(range(ranks), _distances(ranks)):
        os.mkfifo(folder / f"{rank}-{distance}")
    return folder


def _distances(ranks: int) -> list[int]:
    return [2**it for it in range((ranks - 1).bit_length())]


def _pipe(path: Path, mode: str) -> FileIO:
    """Open it without waiting for its other end."""
    pipe = FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    os.set_blocking(pipe.fileno(), True)
    return pipe
