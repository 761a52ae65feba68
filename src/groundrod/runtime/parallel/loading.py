"""The loader helper: a DataLoader with the plan's workers and exact sharding."""

import math
import os
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

from ..planning.plan import Plan
from . import guard
from .ranks import seed_stream


def loader(
    dataset: Dataset[Any],
    batch_size: int | None = 1,
    *,
    shuffle: bool = False,
    num_workers: int | Literal["auto"] = "auto",
    drop_last: bool = False,
    collate_fn: Callable[[Any], Any] | None = None,
    worker_init_fn: Callable[[int], None] | None = None,
    **options: Any,
) -> DataLoader[Any]:
    """A DataLoader that gives every sample to exactly one rank. Call it in a `*_dataloader` hook.

    Workers, their start method, persistence and pinning come from the run's plan; outside a run,
    `auto` means no workers. `options` go to the DataLoader. An IterableDataset shards itself.
    """
    if clash := options.keys() & {"sampler", "batch_sampler"}:
        raise ValueError(
            f"loader() does the sampling. For your own {clash.pop()}, use a DataLoader"
        )
    plan = Plan.current()
    if num_workers == "auto":
        num_workers = plan.num_workers if plan and not isinstance(dataset, TensorDataset) else 0
    grouped = distributed.is_available() and distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if grouped else (0, 1)

    settings: dict[str, Any] = {"pin_memory": bool(plan and plan.pin_memory)}
    if num_workers:
        settings["multiprocessing_context"] = plan.worker_start_method if plan else "spawn"
        settings["persistent_workers"] = True
        settings["worker_init_fn"] = partial(_start_worker, rank, worker_init_fn)
    if type(dataset) is TensorDataset and collate_fn is None and batch_size:
        dataset, collate_fn = _WholeBatches(*dataset.tensors), list
    settings |= {"num_workers": num_workers, "collate_fn": collate_fn, "drop_last": drop_last}
    settings |= {"batch_size": batch_size, **options}  # by name, so that Lightning can rebuild it
    if isinstance(dataset, IterableDataset):
        result = DataLoader(dataset, shuffle=shuffle, **settings)
    else:
        shard = Shard(dataset, ranks, rank, shuffle, batch_size or 1, drop_last)
        # Starting a pass draws a number, which must not shift the stream that dropout uses.
        settings.setdefault("generator", torch.Generator().manual_seed(torch.initial_seed()))
        result = DataLoader(dataset, sampler=shard, **settings)
        if batch_size:
            # The constructor takes a sampler or a batch sampler, but both are needed: Lightning
            # leaves a loader's sharding alone only if its `sampler` is a DistributedSampler.
            vars(result)["batch_sampler"] = _Batches(shard, batch_size, drop_last)
    if plan is None:  # in a run, every loader is checked as it reaches the Trainer
        guard.check_loader(result)
    return result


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
    """A worker unpickles a batch's indices just before it loads them, and is seeded then. So its
    random numbers depend on the batch alone, not on the worker or on where the run was resumed."""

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


class _Batches(torch.utils.data.BatchSampler):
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


class _WholeBatches(TensorDataset):
    def __getitems__(self, indices: Sequence[int]) -> list[torch.Tensor]:
        index = torch.from_numpy(np.array(indices))
        return [tensor.index_select(0, index.to(tensor.device)) for tensor in self.tensors]


def _start_worker(rank: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    seed_stream(torch.initial_seed(), rank, worker)
    if users_init:
        users_init(worker)
