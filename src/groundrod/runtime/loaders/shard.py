"""Deal a dataset's samples out to the ranks, each exactly once."""

import math
import os
from collections.abc import Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import Dataset, DistributedSampler

from .random_streams import seed_stream


class Shard(DistributedSampler[int]):
    """One rank's part of a dataset, without DistributedSampler's padding.

    Ranks must have equally many batches, or DDP waits for ever. A sample is repeated only when
    that needs it: with fewer samples than ranks, or in batches of one.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        ranks: int,
        rank: int,
        shuffle: bool,
        batch_size: int,
        drop_last: bool,
    ) -> None:
        seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))  # set by seed_everything
        super().__init__(dataset, ranks, rank, shuffle, seed)
        self.skip = 0  # batches to leave out of the next pass
        self.size = len(cast(Sized, dataset))
        if drop_last:
            self.batches = self.size // ranks // batch_size
            self.num_samples = self.batches * batch_size
        else:
            self.batches = math.ceil(math.ceil(self.size / ranks) / batch_size)
            self.num_samples = max(len(range(rank, self.size, ranks)), self.batches)

    def allow_uneven(self) -> None:
        """Repeat no sample just to give the ranks equally many batches."""
        if 0 < (own := len(range(self.rank, self.size, self.num_replicas))) < self.num_samples:
            self.batches = self.num_samples = own

    @property
    def only_repeats(self) -> bool:
        """Whether there are too few samples for this rank to get one of its own."""
        return self.rank >= self.size

    def __iter__(self) -> Iterator[int]:
        return self.hand_out(self.indices(), _SeededIndex)

    def indices(self) -> list[int]:
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed * 1_000_003 + self.epoch)
            order = torch.randperm(self.size, generator=generator)
        else:
            order = torch.arange(self.size)
        positions = self.rank + self.num_replicas * torch.arange(self.num_samples)
        return list(order[positions % max(self.size, 1)].tolist())

    def hand_out(self, batches: list[Any], kind: type[Any]) -> Iterator[Any]:
        first, self.skip = self.skip % max(len(batches), 1), 0
        for number in range(first, len(batches)):
            batch = kind(batches[number])
            batch.identity = self.seed, self.size, self.epoch, self.rank, number
            yield batch


class _Seeded:
    """Indices that seed the worker which unpickles them, as it does just before it loads them.

    So its random numbers depend on the batch alone, not on the worker or on where the run resumed.
    """

    identity: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.identity, list(self) if isinstance(self, list) else int(self))  # type: ignore[call-overload]


class _SeededIndex(_Seeded, int):
    pass


class _SeededIndices(_Seeded, list[int]):
    pass


def _arrive(identity: tuple[int, ...], indices: object) -> object:
    if torch.utils.data.get_worker_info():
        seed_stream(*identity)
    return indices


class ShardBatches(torch.utils.data.BatchSampler):
    def __len__(self) -> int:
        return self.sampler.batches if isinstance(self.sampler, Shard) else super().__len__()

    def __iter__(self) -> Iterator[list[int]]:
        if not isinstance(shard := self.sampler, Shard):  # Lightning has replaced it
            yield from super().__iter__()
            return
        indices, size = shard.indices(), self.batch_size
        starts = list(range(0, len(indices), size))
        if len(starts) < len(self):  # another rank has a batch more, so split the last one
            starts.append(len(indices) - size // 2)
        bounds = zip(starts, [*starts[1:], None], strict=False)
        yield from shard.hand_out([indices[start:end] for start, end in bounds], _SeededIndices)
