"""The order of rows that each rank can work out for itself, kept as an array."""

import os
from collections.abc import Iterator, Sized

import torch
from torch.utils.data import RandomSampler, Sampler

_ROWS_AT_ONCE = 4096


def global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))  # set by seed_everything


class RowOrder(Sampler[int]):
    """Follows from the seed and the epoch alone, so every rank can work it out for itself.

    It is kept as an array. RandomSampler's list takes ten times the memory.
    """

    def __init__(self, dataset: Sized, shuffle: bool) -> None:
        self.dataset, self.shuffle = dataset, shuffle
        self.seed, self.epoch = global_seed(), 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        size = len(self)
        if not self.shuffle:
            yield from range(size)
            return
        generator = torch.Generator().manual_seed(self.seed * 1_000_003 + self.epoch)
        yield from _permutation(size, generator)


def is_plain_shuffle(sampler: object) -> bool:
    """Tell whether it is what `shuffle=True` makes, whose order follows from the global seed."""
    if type(sampler) is not RandomSampler or "__iter__" in vars(sampler):
        return False
    is_whole = sampler.num_samples == len(sampler.data_source)
    return is_whole and not sampler.replacement and sampler.generator is None


def shuffled(size: int, first: int = 0) -> Iterator[int]:
    """Yield what such a sampler would, from its row `first` on, without its two lists."""
    seed = int(torch.empty((), dtype=torch.int64).random_())
    yield from _permutation(size, torch.Generator().manual_seed(seed), first)


def _permutation(size: int, generator: torch.Generator, first: int = 0) -> Iterator[int]:
    dtype = torch.int32 if size < 2**31 else torch.int64
    order = torch.randperm(size, generator=generator, dtype=dtype, device="cpu")
    for start in range(first, size, _ROWS_AT_ONCE):
        yield from order[start : start + _ROWS_AT_ONCE].tolist()
