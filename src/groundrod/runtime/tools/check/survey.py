"""Before any training, read a rank's rows for a whole epoch, and validate."""

import pickle
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Subset
from torchmetrics import Metric

from ...adapter.compat import loop_state
from ...adapter.compat.modules import on_each_batch, on_each_log
from ...adapter.loaders.callback import schedule_of
from ...adapter.safeguards import heartbeat
from ...adapter.safeguards.repeated_rows import is_stream, row_hashes
from ...adapter.throughput import count_rows
from ...common.protocol.channel import ask
from ...common.protocol.messages import Finished
from ...common.user_code import current_place, defined_at
from ...parallel.random_state import get_random_state
from ...parallel.schedule import index_source
from .take import Observer, observe

_SECONDS_TO_READ = 2


@dataclass(frozen=True)
class Census:
    """One rank's epoch of one loader."""

    stage: str
    number: int
    where: str
    rows: int | None  # None if the epoch was too long to read
    batch_size: int
    drops_last: bool
    # Of a map-style dataset: its length, and the rows that were read. Subsets are looked through.
    length: int | None = None
    indices: Any = None


@dataclass(frozen=True)
class Logged:
    where: str
    per_batch: bool  # so that it may depend on which rows share a batch


@dataclass
class Scores:
    """One rank's validation."""

    rank: int
    batches: list[tuple[int, ...]] = field(default_factory=list)  # each row's hash
    logged: dict[str, Logged] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    random: bool = False  # whether its steps draw random numbers


@dataclass(frozen=True)
class Batch:
    loader: int
    pickled: bytes


class Survey(Observer):
    """One process is given the ranks' batches, because its own first ones may be others."""

    def __init__(self, batches: list[Batch]) -> None:
        self._given = batches
        self._scores: Scores | None = None
        self._in_a_step: list[Any] | None = None  # the random state at its start
        self._counts: Counter[int] = Counter()

    def before_first_batch(self) -> None:
        trainer = self.trainer
        for number, loader in enumerate(loop_state.train_loaders(trainer)):
            observe(self._census("training", number, loader))
        if trainer.enable_validation:
            on_each_log(trainer.lightning_module, self._note_log)
            on_each_batch(trainer.lightning_module, self._exchange)
            self._validate()
            if trainer.world_size == 1:  # again, to see which values repeat at all
                self._validate()
            for number, loader in enumerate(loop_state.validation_loaders(trainer)):
                observe(self._census("validation", number, loader))
        ask(Finished())

    def _census(self, stage: str, number: int, loader: Any) -> Census:
        hook = "train_dataloader" if stage == "training" else "val_dataloader"
        where = defined_at(getattr(self.task.data or self.task.model, hook)) or "data"
        drops = any(getattr(it, "drop_last", False) for it in (loader, _source(loader)))
        try:
            if is_stream(loader):
                sizes = [*map(count_rows, _in_time(loader))]
                return Census(stage, number, where, sum(sizes), max(sizes, default=0), drops)
            batches = [*_in_time(index_source(loader))] if self._counts_rows(loader) else []
        except TimeoutError:
            return Census(stage, number, where, None, 0, drops)
        if loader.batch_sampler is None:
            batches = [it if isinstance(it, list) else [it] for it in batches]
        indices, dataset = [it for batch in batches for it in batch], loader.dataset
        size, rows = max(map(len, batches), default=0), len(indices)
        if not all(hasattr(it, "__index__") for it in indices):
            return Census(stage, number, where, rows, size, drops)
        numbers = torch.tensor([*map(int, indices)], dtype=torch.long)
        while type(dataset) is Subset:
            numbers, dataset = torch.as_tensor(dataset.indices).long()[numbers], dataset.dataset
        length = len(dataset) if hasattr(dataset, "__len__") else 0
        return Census(stage, number, where, rows, size, drops, length, numbers.numpy())

    def _counts_rows(self, loader: Any) -> bool:
        """Where the ranks take turns, each has the batches of all."""
        schedule = schedule_of(loader)
        if schedule is not None and schedule.takes_turns:
            return self.trainer.is_global_zero
        return not (schedule is not None and schedule.only_repeats)

    def _validate(self) -> None:
        scores = self._scores = Scores(self.trainer.global_rank)
        self._counts.clear()
        loop_state.validate_within_epoch(self.trainer)
        for name, value in self.trainer.callback_metrics.items():
            plain = name.partition("/dataloader_idx_")[0].removesuffix("_epoch")
            if logged := scores.logged.get(name) or scores.logged.get(plain):
                scores.logged[name], scores.values[name] = logged, float(value)
        observe(scores)

    def _exchange(self, batch: Any, loader: int) -> Any:
        if self.trainer.world_size > 1:
            with suppress(Exception):  # then the one process keeps its own
                observe(Batch(loader, pickle.dumps(batch)))
        given = [it.pickled for it in self._given if it.loader == loader]
        if len(given) != self.trainer.num_val_batches[loader]:  # so short that all read all of it
            return batch
        self._counts[loader] += 1
        return pickle.loads(given[self._counts[loader] - 1])

    def _note_log(self, name: str, value: Any, options: dict[str, Any]) -> None:
        whole = isinstance(value, Metric) or options.get("rank_zero_only")
        if self._scores is not None:
            per_batch = self._in_a_step is not None and not whole
            self._scores.logged[name] = Logged(current_place() or "model", per_batch)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._in_a_step = _random_state(pl_module)
        if self._scores is not None:
            self._scores.batches.append(tuple(row_hashes(batch)))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._scores is not None:
            self._scores.random |= self._in_a_step != _random_state(pl_module)
        self._in_a_step = None


def _source(loader: Any) -> Any:
    return index_source(loader) if isinstance(loader, DataLoader) else None


def _in_time(items: Iterable[Any]) -> Iterator[Any]:
    end = time.monotonic() + _SECONDS_TO_READ
    for item in items:
        heartbeat.current().advance()
        if time.monotonic() > end:
            raise TimeoutError
        yield item


def _random_state(module: LightningModule) -> list[Any]:
    states = get_random_state(module.device).values()
    return [it.tolist() if isinstance(it, Tensor) else it for it in states]
