"""Before any training, read a rank's rows for a whole epoch."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Subset

from ...adapter.compat import loop_state
from ...adapter.loaders.callback import schedule_of
from ...adapter.safeguards import heartbeat
from ...adapter.safeguards.repeated_rows import is_stream
from ...adapter.throughput import count_rows
from ...common.protocol.channel import ask
from ...common.protocol.messages import Finished
from ...common.user_code import defined_at
from ...parallel.schedule import index_source
from .take import Observer, observe

_SECONDS_TO_READ = 2


@dataclass(frozen=True)
class Census:
    """One rank's epoch of one training loader."""

    number: int
    where: str
    rows: int | None  # None if the epoch was too long to read
    batch_size: int
    # Of a map-style dataset: its length, and the rows that were read. Subsets are looked through.
    length: int | None = None
    indices: Any = None


class Survey(Observer):
    def before_first_batch(self) -> None:
        trainer = self.trainer
        for number, loader in enumerate(loop_state.train_loaders(trainer)):
            observe(self._census(number, loader))
        ask(Finished())

    def _census(self, number: int, loader: Any) -> Census:
        where = defined_at((self.task.data or self.task.model).train_dataloader) or "data"
        try:
            if is_stream(loader):
                sizes = [*map(count_rows, _in_time(loader))]
                return Census(number, where, sum(sizes), max(sizes, default=0))
            batches = [*_in_time(index_source(loader))] if self._counts_rows(loader) else []
        except TimeoutError:
            return Census(number, where, None, 0)
        if loader.batch_sampler is None:
            batches = [it if isinstance(it, list) else [it] for it in batches]
        indices, dataset = [it for batch in batches for it in batch], loader.dataset
        size, rows = max(map(len, batches), default=0), len(indices)
        if not all(hasattr(it, "__index__") for it in indices):
            return Census(number, where, rows, size)
        numbers = torch.tensor([*map(int, indices)], dtype=torch.long)
        while type(dataset) is Subset:
            numbers, dataset = torch.as_tensor(dataset.indices).long()[numbers], dataset.dataset
        length = len(dataset) if hasattr(dataset, "__len__") else 0
        return Census(number, where, rows, size, length, numbers.numpy())

    def _counts_rows(self, loader: Any) -> bool:
        """Where the ranks take turns, each has the batches of all."""
        schedule = schedule_of(loader)
        return schedule is None or not schedule.takes_turns or self.trainer.is_global_zero


def _in_time(items: Iterable[Any]) -> Iterator[Any]:
    end = time.monotonic() + _SECONDS_TO_READ
    for item in items:
        heartbeat.current().advance()
        if time.monotonic() > end:
            raise TimeoutError
        yield item
