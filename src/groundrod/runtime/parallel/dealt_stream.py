"""Split an IterableDataset over the ranks and their loader workers."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, cast

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .dealing import Rules, deal
from .random_streams import SideStream
from .row_order import global_seed


class DealtStream(IterableDataset[Any]):
    """Yields one reader's share of a stream, as collated batches.

    Every reader goes through the whole stream with the same random numbers, and keeps its part.
    """

    def __init__(
        self,
        stream: IterableDataset[Any],
        batch_size: int | None,
        drop_last: bool,
        collate: Callable[[Any], Any],
        rank: int,
        ranks: int,
    ) -> None:
        self.stream = stream
        self.batch_size, self._drop_last, self._collate = batch_size, drop_last, collate
        self._rank = rank
        regroup = batch_size is not None and not drop_last and ranks > 1
        self._rules = Rules(ranks, regroup, "drop" if drop_last else "repeat")
        self._seed = global_seed()
        self.passes = 0
        self._is_resumed = False

    def give_all(self) -> None:
        """Yield the batches of one process, for a loop that takes turns at them by itself."""
        self._rank, self._rules = 0, Rules(1, False, "uneven")

    def state_dict(self) -> Any:
        return cast(Any, self.stream).state_dict()

    def load_state_dict(self, state: Any) -> None:
        """A worker's copy then stands behind a batch of its own."""
        cast(Any, self.stream).load_state_dict(state)
        self._is_resumed = True

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        stream, self.passes = SideStream(self._seed, self.passes), self.passes + 1
        alone = ([it] for it in self._batches())  # which reads none ahead of the stream's state
        rounds = stream.drawing(
            deal(self._batches(), self._rules) if self._rules.ranks > 1 else alone
        )
        first, self._is_resumed = workers - 1 if self._is_resumed else worker, False
        for each in islice(rounds, first, None, workers):
            yield from map(self._collate, each[self._rank : self._rank + 1])

    def _batches(self) -> Iterator[Any]:
        rows = iter(self.stream)
        if self.batch_size is None:
            yield from rows
            return
        while batch := list(islice(rows, self.batch_size)):
            if len(batch) == self.batch_size or not self._drop_last:
                yield batch


class DealtStreamLoader(DataLoader[Any]):
    """Counts the passes for workers that start anew for each, with a fresh copy of the stream."""

    def __iter__(self) -> Any:
        batches = super().__iter__()
        if isinstance(self.dataset, DealtStream) and self.num_workers:
            self.dataset.passes += 1
        return batches
