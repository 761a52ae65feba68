"""The runtime's own exchanges between ranks, kept apart from the user's collectives.

A backend pairs collectives by their order alone. If ours shared a group with the user's, one that
the user calls on a single rank would be answered by one of ours, with garbage or a crash. On
another group it just waits, and the watchdog can say where. Ours is gloo's even beside NCCL, so it
needs no GPU memory, and doesn't wait for the GPU.
"""

import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

from ..common.processes import COLLECTIVE_TIMEOUT
from .packing import load_here, pack, unpack

T = TypeVar("T")


class OutOfStep(RuntimeError):
    """One rank's exchange was answered by a different one on another rank."""


def group() -> Any:
    """Return our group, or None without ranks. All ranks first call this together."""
    in_group = distributed.is_available() and distributed.is_initialized()
    return _beside(distributed.group.WORLD) if in_group else None


@lru_cache(1)
def _beside(world: object) -> Any:
    return new_group()


def new_group() -> Any:
    """Make a further gloo group of all ranks."""
    with without_gloos_greeting():
        return distributed.new_group(timeout=COLLECTIVE_TIMEOUT, backend="gloo")


def _has_peers() -> bool:
    in_group = distributed.is_available() and distributed.is_initialized()
    return in_group and distributed.get_world_size() > 1


def total(*numbers: float) -> list[float]:
    """Return each number's sum over the ranks. It is quicker than `gather`, and all wait for it."""
    own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    if _has_peers():
        distributed.all_reduce(own, group=group())
    return own.tolist()


def copy_from(rank: int, tensor: torch.Tensor) -> torch.Tensor:
    """Return, on the host, that rank's values of a tensor that has one shape on all."""
    sent = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    distributed.broadcast(sent.reshape(-1).view(torch.uint8), rank, group())
    return sent


def gather(own: T) -> list[T]:
    """Return every rank's value, in the order of the ranks."""
    return _gather(own, sys._getframe(1).f_code.co_qualname)


def gather_tensors(own: T, device: torch.device) -> list[T]:
    """Like `gather`, for a value with tensors. Those of an accelerator arrive on `device`."""
    return [unpack(it, device) for it in _gather(pack(own), sys._getframe(1).f_code.co_qualname)]


def _gather(own: T, caller: str) -> list[T]:
    if not _has_peers():
        return [own]
    answers = [(caller, b"")] * distributed.get_world_size()
    distributed.all_gather_object(answers, (caller, pickle.dumps(own)), group())
    if any(theirs != caller for theirs, _ in answers):
        raise OutOfStep("the ranks are in different places of the loop, or one saves by itself")
    return [load_here(value) for _, value in answers]


def broadcast(own: T, rank: int) -> T:
    """Return that rank's value. Unlike `gather`, it brings no more bytes with more ranks."""
    value = [pickle.dumps(own)]
    if _has_peers():
        distributed.broadcast_object_list(value, rank, group())
    theirs: T = load_here(value[0])
    return theirs


def scatter(shares: Sequence[T] | None) -> T:
    """Return this rank's share of those that rank 0 passes."""
    own: list[Any] = [None]
    distributed.scatter_object_list(own, shares and list(shares), src=0, group=group())
    share: T = own[0]
    return share


@contextmanager
def checked_collectives(enabled: bool) -> Iterator[None]:
    """Make a group that is created in this block compare each collective across the ranks."""
    level = distributed.get_debug_level()
    distributed.set_debug_level(distributed.DebugLevel.DETAIL if enabled else level)
    try:
        with without_gloos_greeting():
            yield
    finally:
        distributed.set_debug_level(level)


@contextmanager
def without_gloos_greeting() -> Iterator[None]:
    """Drop the line that torch 2.9's gloo prints from C++ for each rank of a new group."""
    sys.stdout.flush()
    screen = os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(screen, 1)
        os.close(screen)
