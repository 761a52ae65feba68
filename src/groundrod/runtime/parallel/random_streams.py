"""Streams of random numbers, each of which belongs to an identity such as a batch's."""

import random
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from hashlib import blake2b
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
_CPU = torch.device("cpu")


def _seeds(identity: tuple[int, ...]) -> "array[int]":
    parts = array("Q", [part % 2**64 for part in identity])
    return array("I", blake2b(parts, digest_size=12).digest())


def seed_of(*identity: int) -> int:
    return _seeds(identity)[0]


def seed_stream(*identity: int) -> None:
    """Seed torch on every device, NumPy and `random` with the stream of `identity`."""
    seed_on(_CPU, *identity)
    torch.manual_seed(seed_of(*identity))


def seed_on(device: torch.device, *identity: int) -> None:
    """Like `seed_stream`, but for the CPU and one device, which is many times quicker."""
    seeds = _seeds(identity)
    seed_torch(device, seeds[0])
    np.random.seed(seeds[1])
    random.seed(seeds[2])


def seed_torch(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def borrowed_stream(*identity: int) -> Iterator[None]:
    """Like `seed_stream`, but for the CPU and for this block alone."""
    outside = _get_state()
    seed_on(_CPU, *identity)
    try:
        yield
    finally:
        _set_state(outside)


class _SeededNext:
    """In this block, loading need not put the generators back, since they are seeded after it."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


seeded_next = _SeededNext()


def loading_with(*identity: int) -> AbstractContextManager[None]:
    if not seeded_next.depth:
        return borrowed_stream(*identity)
    seed_on(_CPU, *identity)
    return nullcontext()


def _get_state() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_state(state: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


class SideStream:
    """Within each `with` block the global generators of the CPU continue this stream.

    Outside, they go on as if nothing had been drawn.
    """

    def __init__(self, *identity: int) -> None:
        seeds = np.random.SeedSequence([part % 2**64 for part in identity]).generate_state(3)
        self._state: tuple[Any, Any, Any] = (
            torch.Generator().manual_seed(int(seeds[0])).get_state(),
            np.random.RandomState(seeds[1]).get_state(),
            random.Random(int(seeds[2])).getstate(),
        )

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        other = _get_state()
        _set_state(self._state)
        self._state = other

    def drawing(self, items: Iterator[T], at_once: int = 1) -> Iterator[T]:
        """Yield from `items`, which draw from this stream while they are made."""
        while True:
            with self:
                made = list(islice(items, at_once))
            if not made:
                return
            yield from made
