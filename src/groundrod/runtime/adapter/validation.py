"""Give validation the values of one process, whatever its code does.

Batches that only log and update metrics are split over the ranks. Such a pass can be taken back:
if any batch turns out to do more, every rank goes through all of them. The other hooks run on every
rank, with the metrics of all rows. All of it sees one process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..common.errors import Refusal
from ..parallel import peers
from ..parallel.shares import Own, Way
from .compat import alone, loop_events
from .compat.hook_calls import hook_calls
from .compat.metric_states import PooledMetrics, SavedMetrics, unsynced
from .compat.muted_effects import MutedLoggers, MutedWrites, logging_nothing
from .compat.strategies import SHARDING
from .compat.validation_loop import StartAgain, StepLogs, lead_validation, takes_one_batch_at_a_time
from .loaders.callback import LoaderSetup
from .settings import Settings
from .state.callback import BatchState
from .state.held import Held
from .state.kept_ranks import KeptRanks
from .state.own_values import OwnValues
from .state.parts import Slot
from .state.uses import AllUses
from .state.workers import WorkersState


class Validation(Callback, loop_events.LoopListener):
    def __init__(self, loaders: LoaderSetup, settings: Settings, state: BatchState) -> None:
        self._loaders, self._state, self._origins = loaders, state, settings.origins
        self._may_split = settings.run.split_validation
        self.is_split = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._several = trainer, trainer.world_size > 1
        self._is_sharded = isinstance(trainer.strategy, SHARDING)
        self._lasting = self._latest = self._said = ""  # reasons to validate whole
        self._held: Held | None = None
        self._uses = AllUses()
        loop_events.listen(trainer, self)
        lead_validation(trainer, self)
        if self._several:
            self.metrics = PooledMetrics(trainer.global_rank, trainer.strategy.root_device)
            self._writes, self._kept_ranks = MutedWrites(), KeptRanks(trainer, self._origins)
            self._own = OwnValues(trainer, isinstance(self._state, WorkersState))
            loop_events.listen(trainer, self._own)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._several:
            hook_calls(trainer).add(self._at_the_epochs_end, "on_train_epoch_end".__eq__)

    @property
    def is_combined(self) -> bool:
        return self._several and self._state.is_combined

    def before_epoch_hooks(self) -> None:
        if self._several:
            self._pool(Held(self._trainer, copies=False))
            unsynced.for_the_rest = alone.among_the_ranks

    def _at_the_epochs_end(self, owner: object, name: str, call: Callable[[], Any]) -> Any:
        """Code that gathers what is combined already would count it twice."""
        is_whole = self.is_combined and self.metrics.is_pooled
        with self._as_one_of_equals() if is_whole else nullcontext():
            return call()

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        lead_validation(trainer, None)

    def readers(self, loaders: list[Any], limited: Callable[[float], float]) -> list[Any]:
        trainer = self._trainer
        if not takes_one_batch_at_a_time(trainer):
            self._lasting = "its step doesn't take one batch of one loader"
        elif any(isinstance(it, Iterator) for it in loaders):
            self._lasting = "its loader is an iterator, which can be read only once"
        # The sanity check is short, and shows what most code does before any is split.
        is_safe = not (self._lasting or self._latest or trainer.sanity_checking)
        self.is_split = self._several and self._may_split and is_safe
        way: Way = "whole" if not self.is_split else "even" if self._is_sharded else "split"
        return self._loaders.shares(loaders, limited, way)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        if not self._several:
            yield
            return
        self._pool(Held(self._trainer, copies=False))
        with self._as_one_of_equals(self._own.is_gathered):
            yield
            with alone.among_the_ranks():
                self._trainer.should_stop = any(peers.gather(self._trainer.should_stop))

    def _pool(self, held: Held) -> None:
        self.metrics.metrics, self._writes.files = held.metrics, held.files
        self._kept = self._kept_ranks.among(held)
        self._own.sizes.update(name for _, name in self._kept.sizes)
        self.metrics.pool()
        self._writes.begin()
        self._writes.takes_all_back = False

    def _as_one_of_equals(self, is_real: Callable[[], bool] | None = None) -> alone.View:
        muted = [self._writes] if self._trainer.global_rank else []
        return alone.as_one_of_equals(
            self._trainer, self._kept, self.metrics.apart, *muted, is_real=is_real
        )

    def _begin_batches(self) -> Held:
        trainer, self._effect = self._trainer, ""
        self._held = held = Held(trainer)
        self._pool(held)
        if self.is_split:
            self.metrics.part()
            self._writes.takes_all_back = True
            self._saved, self._writes.written = SavedMetrics(held.metrics), None
            self._loggers, self._logs = MutedLoggers(trainer), StepLogs(trainer)
            effects = self._writes, self._loggers, self._logs
            self._view = alone.as_the_only_rank(trainer, self._kept, self._saves, *effects)
        else:
            self._view = self._as_one_of_equals()
        return held

    def _saves(self, *_: Any, **__: Any) -> None:
        self._effect = "its batches save a checkpoint"

    def step(self, compute: Callable[[Any], None], item: Any, loader: int, number: int) -> None:
        if not self._several:
            return compute(item)
        if self._held is None:
            self._begin_batches()
        if self.is_split:
            self.metrics.part()
            if item is not None and (self._is_sharded or not self._effect):
                self._compute_own(compute, item, number)
                self.metrics.note_batch(loader, number)
            return None
        with self._view:
            return compute(item)

    def _compute_own(self, compute: Callable[[Any], None], own: Own, number: int) -> None:
        # Samples are mostly logged for the first batch, which is rank 0's.
        computed = unsynced.computed
        self._loggers.is_wanted = number > 0 or not own.counts
        try:
            with self._view, nullcontext() if own.counts else self._unrecorded():
                compute(own.batch)
        except Exception as error:  # the second pass raises it again, if one process would
            if self._is_sharded:  # whose other ranks wait for the rest of this forward pass
                raise
            self._effect = self._effect or f"a batch raises {type(error).__name__} when it is split"
        if self._writes.written:
            self._effect = f"its batches write {self._writes.written}"
        elif unsynced.computed != computed:
            self._effect = "its batches compute a metric of the batches so far"
        elif self._loggers.were_used:
            self._effect = "its batches use the logger"

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        saved, logs = SavedMetrics(self.metrics.metrics), len(self._logs.kept)
        with logging_nothing(self._trainer.lightning_module):
            yield
        saved.restore()
        del self._logs.kept[logs:]

    def after_validation_loader(self) -> None:
        if not self._several:
            return
        held, trainer = self._held or self._begin_batches(), self._trainer
        slots = held.changed()
        whole = self._own.names_of(slots, held.metrics)
        shared = (it for it in slots if not self._is_each_ranks_own(it, held))
        changed = next((f"its batches change {it.path}" for it in shared), "")
        logs = self._logs.kept if self.is_split else []
        effects, changes, stops, kept, wholes = zip(
            *peers.gather((self._effect, changed, trainer.should_stop, logs, whole)), strict=True
        )
        self._own.whole.update(*wholes)
        trainer.should_stop = any(stops)
        self._lasting = self._lasting or next(filter(None, effects), "")
        self._latest = next(filter(None, changes), "")
        reason = self._lasting or self._latest
        if reason and self._may_split and not trainer.sanity_checking:
            self._say(reason)
        if self.is_split and reason:
            self._take_back(held, reason)
        if self.is_split:
            self._logs.send([*chain(*kept)])
            logs.clear()
            self.metrics.pool()

    def _is_each_ranks_own(self, slot: Slot, held: Held) -> bool:
        """Each rank writes its share to a file of its own after training."""
        self._uses.held = held
        uses = self._uses.of(slot.owner, slot.name)
        reads = (it.function for it in uses.sites if it.use == "reads")
        return uses.is_for_each_ranks_file and not any("validation" in it for it in reads)

    def _take_back(self, held: Held, reason: str) -> None:
        self.metrics.part()
        self._saved.restore()
        self._held = None
        if lost := [*chain(*peers.gather([it.path for it in held.restore()]))]:
            raise Refusal(
                f"validation can't be split over the ranks, because {reason}. That has shown only "
                f"now, and {lost[0]} is too large to have been kept as it was.",
                "run.split_validation=false",
            )
        raise StartAgain

    def _say(self, reason: str) -> None:
        if not self._said and self._trainer.is_global_zero:
            print(
                f"note: every rank goes through all of validation, because {reason}. "
                "To have it split again, let them only call self.log and update torchmetrics.",
                flush=True,
            )
        self._said = reason

    def end(self) -> None:
        self._held = unsynced.for_the_rest = None
        if self._several:
            self.metrics.part()
            self._writes.end()
