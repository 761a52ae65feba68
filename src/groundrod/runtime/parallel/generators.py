"""The random generators that an object keeps, of torch, NumPy or `random`."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .random_streams import seed_of

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL = (torch.default_generator, *(f.__self__ for f in (np.random.rand, random.random)))  # type: ignore[attr-defined]


def is_generator(value: object) -> bool:
    return type(value) in KINDS and not any(value is each for each in _GLOBAL)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def signature(generators: Iterable[Any]) -> tuple[int, ...]:
    """Return a part of an identity: the seeds of those that show that they were given one."""
    seeds = []
    for each in generators:
        if isinstance(each, torch.Generator):
            seeds.append(each.initial_seed())
        elif isinstance(each, np.random.Generator):
            entropy = np.ravel(getattr(each.bit_generator.seed_seq, "entropy", ())).tolist()
            seeds += [it for it in entropy if it < 2**64]  # the system's has 128 bits
    return tuple(seeds)


def reseed(generators: Sequence[Any], *identity: int) -> None:
    for number, generator in enumerate(generators):
        seed = seed_of(*identity, number)
        if isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(seed).state)
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


@contextmanager
def reseeded(generators: Sequence[Any], *identity: int) -> Iterator[None]:
    """Leave them as they were, so that they are alike in all ranks and workers."""
    states = [state_of(each) for each in generators]
    reseed(generators, *identity)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)
