"""The callback that prepares each loader of a run, the user's plain ones too."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, IterableDataset

from ...parallel import peers
from ...parallel.dealing import Rules
from ...parallel.dealt_stream import DealtStream
from ...parallel.random_streams import seed_of
from ...parallel.readers import ScheduleReader, StreamReader, StreamSeed
from ...parallel.rounds import Rounds
from ...parallel.row_order import RowOrder
from ...parallel.schedule import Schedule, index_source, rules_for, splits_itself
from ...parallel.shares import Gives, Share, Way
from ..compat import loop_events, loop_state
from ..compat.loaders import (
    seed_each_fetch,
    set_sampler_epoch,
    with_indices_from,
    without_distributed_sampler,
)
from ..compat.strategies import on_each_loader
from ..steps import OWN_DATA, Steps
from .attribute_state import AttributeState, kept_generators
from .stream_log import StreamLog
from .stream_marks import WorkersMarks, holder_of
from .workers import prepare_workers, with_workers, without_repeating_workers


class LoaderSetup(Callback, loop_events.LoopListener):
    """`even_training` says whether the ranks need equally many batches.

    `workers` replaces each loader's own number. Only a `fit` has `steps`.
    """

    def __init__(
        self,
        seed: int,
        split: bool,
        even_training: bool,
        workers: int | None = None,
        steps: Steps | None = None,
    ) -> None:
        self._seed, self._workers, self._steps = seed, workers, steps
        self._split = split
        self._even_training = even_training
        self._several_in_a_step = False
        self._stream_seeds: dict[int, StreamSeed] = {}
        self._workers_marks: dict[int, WorkersMarks] = {}
        self.stream_logs: dict[int, StreamLog] = {}  # by the training loader's number
        self.training_readers: list[ScheduleReader | StreamReader] = []
        self._begun = False  # before this epoch's hooks
        self._validation_readers: dict[int, tuple[Any, Any, Gives]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        seed_each_fetch(kept_generators)
        on_each_loader(trainer.strategy, self._prepare)
        loop_events.listen(trainer, self)

    def before_training_loaders(self, count: int) -> None:
        self._several_in_a_step = count > 1

    def _prepare(self, loader: Any) -> object:
        trainer, seed = self._trainer, None
        if self._workers is not None:
            loader = with_workers(loader, self._workers)
        validates = bool(self._steps) and not trainer.training
        if validates and trainer.world_size > 1:
            loader = without_distributed_sampler(loader)
        if (schedule := self._schedule(loader)) is not None:
            loader = with_indices_from(loader, schedule)
            loader.generator = torch.Generator()  # for the workers' seeds; the sampler has its own
        elif isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
            if not isinstance(loader.dataset, DealtStream):
                loader = without_repeating_workers(loader, trainer.global_rank)
            elif trainer.training:
                loader.dataset.passes = trainer.current_epoch
            else:
                loader.dataset.give_all()
            if trainer.training or validates:
                loader.generator = loader.generator or torch.Generator()
                seed = self._stream_seeds[id(loader)] = StreamSeed()
            if trainer.training and loader.num_workers and holder_of(loader) is loader.dataset:
                self._workers_marks[id(loader)] = WorkersMarks(loader)
        prepare_workers(loader, trainer.global_rank, seed, self._workers_marks.get(id(loader)))
        return loader

    def _schedule(self, loader: object) -> Schedule | None:
        trainer = self._trainer
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        rules = self._rules(loader)
        if trainer.predicting and not rules:  # Lightning reads the indices from its own stand-in
            return None
        source, dataset = index_source(loader), loader.dataset
        parts = {"sampler": source, "dataset": dataset, "collate": loader.collate_fn}
        state = AttributeState(parts, dataset) if trainer.training else None
        place, kept = (trainer.global_rank, trainer.world_size), partial(kept_generators, loader)
        if self._steps and not trainer.training and not rules:
            place = 0, 1  # so that only the data can make the ranks' batches differ
        return Schedule(loader, self._seed, *place, rules, state, kept)

    def _rules(self, loader: DataLoader[Any]) -> Rules | None:
        """Say how the batches are dealt to the ranks, if they are and take no turns."""
        trainer = self._trainer
        ranks, training = trainer.world_size, trainer.training
        is_helpers = isinstance(loader.sampler, RowOrder)  # loader() always splits
        wanted = ranks > 1 and (self._split or is_helpers)
        if not wanted or splits_itself(loader, trainer.global_rank, ranks):
            return None
        even = self._even_training and training
        return rules_for(index_source(loader), ranks, even, training and self._several_in_a_step)

    def readers(self, loaders: list[Any], fetches_itself: bool) -> list[Any]:
        """Return what to read for each training loader. All ranks call this together."""
        trainer, steps = self._trainer, self._steps
        assert steps
        self.training_readers = [] if fetches_itself else list(map(self._reader, loaders))
        self.stream_logs = {
            number: StreamLog(loader, reader, self._workers_marks.pop(id(loader), None))
            for number, (loader, reader) in enumerate(
                zip(loaders, self.training_readers, strict=False)
            )
            if isinstance(reader, StreamReader)
        }
        self._begin_streams()
        steps.before_dealing()
        if fetches_itself:
            steps.end_turns("its training_step fetches its own batches")
        elif steps.rounds and trainer.world_size > 1 and not self._are_one_process(loaders):
            steps.end_turns(OWN_DATA)
        for loader, reader in zip(loaders, self.training_readers, strict=False):
            if isinstance(reader, StreamReader) and not steps.rounds:
                self._give_a_share(loader, reader)
        for loader in loaders:
            if steps.rounds and (schedule := schedule_of(loader)) is not None:
                schedule.take_turns(steps.rounds)
        self._begun = starts_before_the_hooks(loaders, trainer.current_epoch)
        if self._begun:
            self.begin_training(loaders)
        return self.training_readers

    def _reader(self, loader: Any) -> ScheduleReader | StreamReader:
        if (schedule := schedule_of(loader)) is not None:
            return ScheduleReader(loader, schedule)
        seed = self._stream_seeds.pop(id(loader), None) or StreamSeed()
        return StreamReader(loader, seed, kept_generators(loader))

    def _give_a_share(self, loader: Any, reader: StreamReader) -> None:
        """Under Hogwild, whose workers need not have equally many batches, a stream is dealt."""
        rank, ranks = self._trainer.global_rank, self._trainer.world_size
        is_sharded = isinstance(getattr(loader, "dataset", None), DealtStream)
        if ranks > 1 and not (self._even_training or is_sharded) and self._gives_all(reader):
            reader.keep_only(rank, ranks)
        else:
            reader.rank = rank

    def _gives_all(self, reader: StreamReader) -> bool:
        """A stream shows by its start that it does not split itself."""
        firsts = set(peers.gather(reader.peek())) if self._split else {None}
        return len(firsts) == 1 and None not in firsts

    def _are_one_process(self, loaders: list[Any]) -> bool:
        """Tell whether every rank's loaders give all the data."""
        sharded = []
        for number, (loader, reader) in enumerate(zip(loaders, self.training_readers, strict=True)):
            if isinstance(getattr(loader, "dataset", None), DealtStream):
                sharded.append(self.stream_logs[number])
            elif isinstance(reader, StreamReader):
                if not self._gives_all(reader):
                    return False
            elif not index_source(loader).is_dealt:
                return False
        for log in sharded:
            log.loader.dataset.give_all()
            log.note_the_start()
        return True

    def before_epoch(self) -> None:
        if not self._begun or self._trainer.current_epoch:
            self.begin_training(loop_state.train_loaders(self._trainer))
        self._begun = False

    def begin_training(self, loaders: list[Any]) -> None:
        """Fix the batches of this epoch. All ranks call this together."""
        self._begin_streams()
        for number, loader in enumerate(loaders):
            if schedule_of(loader) is not None:
                self._begin(loader, 0, number)

    def _begin_streams(self) -> None:
        own = 0 if self._even_training or self._split else self._trainer.global_rank
        for number, log in self.stream_logs.items():
            identity = self._seed, self._trainer.current_epoch, number, own
            _reseed(log.loader, *identity)
            log.reader.begin(*identity)

    def after_last_batch(self) -> None:
        trainer = self._trainer
        for loader in loop_state.train_loaders(trainer) if trainer.is_last_batch else ():
            if (schedule := schedule_of(loader)) is not None:
                schedule.end_epoch(whole=repr(trainer.limit_train_batches) == "1.0")

    def shares(
        self, loaders: list[Any], limited: Callable[[float], float], way: Way
    ) -> list[Share]:
        """Return what to read for each validation loader. All ranks call this together."""
        trainer, shares, known = self._trainer, [], self._validation_readers
        assert self._steps
        unit, place = self._steps.unit, (trainer.global_rank, trainer.world_size)
        self._validation_readers = {}
        for number, loader in enumerate(loaders):
            identity = self._seed, trainer.current_epoch, 1 + trainer.global_step, number
            found = known.get(id(loader)) or self._validation_reader(loader, *identity)
            _, reader, gives = self._validation_readers[id(loader)] = found
            if isinstance(reader, StreamReader):
                _reseed(loader, *identity)
                reader.begin(*identity)
            if reader is not loader:
                reader.rewind()
            whole = sized_len(loader)
            if gives == "own":
                lengths = peers.gather(whole)
                whole = None if None in lengths else len(lengths) * max(map(int, lengths))  # type: ignore[arg-type]
            wanted = limited(inf if whole is None else -(-whole // unit)) * unit
            length = wanted if whole is None else min(wanted, whole)
            shares.append(Share(reader, gives, length, way, *place, trainer.strategy.root_device))
        return shares

    def _validation_reader(self, loader: Any, *identity: int) -> tuple[Any, Any, Gives]:
        """A loader that is not dealt shows by its first batch whether each rank has all of it."""
        ranks, schedule = self._trainer.world_size, schedule_of(loader)
        if schedule is not None and ranks == 1:
            return loader, loader, "all"
        if schedule is not None and schedule.has_rules:
            schedule.take_turns(Rounds(ranks, ranks))
            return loader, ScheduleReader(loader, schedule), "numbered"
        seed = self._stream_seeds.pop(id(loader), None) or StreamSeed()
        reader = StreamReader(loader, seed, kept_generators(loader))
        _reseed(loader, *identity)
        reader.begin(*identity)
        if ranks == 1 or len(set(peers.gather((reader.peek(), sized_len(loader))))) == 1:
            return loader, reader, "all"
        reader.rank = self._trainer.global_rank
        return loader, reader, "own"

    def before_validation_loaders(self) -> None:
        for number, loader in enumerate(loop_state.validation_loaders(self._trainer)):
            if schedule_of(loader) is not None:
                self._begin(loader, 1 + self._trainer.global_step, number)

    def _begin(self, loader: DataLoader[Any], *identity: int) -> None:
        epoch = self._trainer.current_epoch
        set_sampler_epoch(loader, epoch)
        _reseed(loader, self._seed, epoch, *identity)
        index_source(loader).begin(epoch, *identity)


def _reseed(loader: object, *identity: int) -> None:
    """Seed the generator from which a loader's workers get their seeds."""
    if isinstance(loader, DataLoader) and loader.generator:
        loader.generator.manual_seed(seed_of(*identity))


def starts_before_the_hooks(loaders: list[Any], epoch: int) -> bool:
    """Tell whether Lightning fetches a batch before the epoch's hooks can change the data."""
    return not epoch and any(sized_len(loader) is None for loader in loaders)


def schedule_of(loader: object) -> Schedule | None:
    source = index_source(loader) if isinstance(loader, DataLoader) else None
    return source if isinstance(source, Schedule) else None
