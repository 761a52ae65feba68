"""Give every rank the metrics that one process would have logged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ..parallel import peers
from .compat import loop_events, loop_state
from .compat.result_collection import Logged, PooledResults, pool_results
from .compat.turn_loop import in_rounds
from .loaders.callback import LoaderSetup
from .safeguards.alarm import Alarm
from .safeguards.partial_scores import check_scores
from .throughput import count_rows


def combine(entries: Sequence[Logged], on_step: bool) -> float:
    """Return the value of one name, from the entries of the ranks that have logged it."""
    first = entries[0]
    numbered = [each for each in entries if each.batch is not None]
    if on_step and numbered and not (first.sync_dist or first.rank_zero_only):
        return max(numbered, key=lambda each: each.batch or 0).value  # as on one process
    if on_step:  # a rank may hold a value from some steps ago
        entries = [each for each in entries if each.age == min(e.age for e in entries)]
    if first.rank_zero_only:
        return first.value
    values = [each.value for each in entries]
    if first.reduce in ("min", "max"):
        pick = min if first.reduce == "min" else max
        return math.nan if any(map(math.isnan, values)) else pick(values)
    if first.reduce == "sum":
        # What an epoch's hook logs alike on all ranks, the user has summed already.
        summed = _is_per_epoch(first) and not first.sync_dist and len(set(values)) == 1
        return values[0] if summed else sum(values)
    counted = [each for each in entries if each.rows] or entries
    if len({each.value for each in counted}) == 1:
        return counted[0].value
    return sum(each.value * each.rows for each in counted) / (sum(e.rows for e in counted) or 1)


def _is_per_epoch(logged: Logged) -> bool:
    return "epoch" in logged.hook or logged.hook in ("on_train_start", "on_validation_start")


class MetricPooling(Callback, loop_events.LoopListener):
    """Pools before and after the hooks at the end of each epoch and each validation.

    A step's values are pooled in each step only if something needs that, and never under Hogwild.
    """

    def __init__(self, in_lockstep: bool, alarm: Alarm, loaders: LoaderSetup) -> None:
        self._in_lockstep, self._loaders = in_lockstep, loaders
        self._alarm = alarm
        self._steps = self._validated_rows = 0
        self._each_step = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        self._training, self._validation = pool_results(trainer)
        loop_events.listen(trainer, self)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = trainer.lr_scheduler_configs
        savers = [
            each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)
        ]
        self._decides_by_steps = any(
            each.reduce_on_plateau and each.interval == "step" for each in schedulers
        ) or any(each.monitor and not each.every_n_epochs for each in savers)

    def after_fetch(self, number: int | None) -> None:
        self._training.batch_number = number if in_rounds(self._trainer) else None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._steps += 1
        # A rank can't know whether another logs with sync_dist, so all ask at steps 1, 2, 4, ...
        asks = self._steps.bit_count() == 1
        wanted = self._decides_by_steps
        if self._in_lockstep and (self._each_step or wanted or asks):
            own = [it for it in self._training.own_values(on_step=True) if it.sync_dist or wanted]
            pooled = self._pool(self._training, own, on_step=True)
            self._each_step |= any(entries[0].sync_dist for entries in pooled)

    def after_batch_hooks(self) -> None:
        if in_rounds(self._trainer) and loop_state.logs_this_step(self._trainer):
            self._pool(self._training, self._training.own_values(on_step=True), on_step=True)
        self._training.tick()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_rows = 0
        loaders = loop_state.validation_loaders(trainer)
        repeat = self._loaders.only_repeat
        self._repeated = {number for number, each in enumerate(loaders) if id(each) in repeat}

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._validated_rows += 0 if dataloader_idx in self._repeated else count_rows(batch)

    def after_validation_batches(self) -> None:
        own = []
        for each in self._validation.own_values(on_step=False):
            if _is_per_epoch(each):  # a mean that the user has taken over this rank's rows
                own.append(replace(each, rows=self._validated_rows) if each.rows == 1 else each)
            elif (each.loader or 0) not in self._repeated or each.metric:
                own.append(each)
        self._pool(self._validation, own, on_step=False)

    after_validation_hooks = after_validation_batches

    def before_epoch_hooks(self) -> None:
        # A scheduler may monitor a value that is logged only for steps, and then gets the last.
        self._pool(self._training, self._training.own_values(on_step=True), on_step=True)
        self._pool_training_epoch()

    def before_monitors(self) -> None:
        self._pool_training_epoch()
        self._trainer.should_stop = any(peers.gather(self._trainer.should_stop))

    def _pool_training_epoch(self) -> None:
        self._pool(self._training, self._training.own_values(on_step=False), on_step=False)

    def _pool(self, results: PooledResults, own: list[Logged], on_step: bool) -> list[list[Logged]]:
        """Exchange and publish the values, and return each name's entries."""
        module = self._trainer.lightning_module
        by_key = _by_key(peers.gather(own))
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        for entries in by_key.values():
            if (first := entries[0]).metric is None:
                value = torch.tensor(combine(entries, on_step), dtype=dtype, device=module.device)
            elif first.loader is None and any(each.unpooled for each in entries):
                # torchmetrics syncs by itself, so all ranks must compute in the same order.
                value = results.compute(first, module.get_submodule(first.metric))
            else:
                continue
            if isinstance(value, torch.Tensor):
                results.publish(self._trainer, first, value, on_step)
        if self._trainer.is_global_zero:
            per_epoch = [entries for entries in by_key.values() if _is_per_epoch(entries[0])]
            check_scores(module, per_epoch, self._alarm)
        return list(by_key.values())


def _by_key(ranks: Iterable[list[Logged]]) -> dict[str, list[Logged]]:
    found = defaultdict(list)
    for entries in ranks:
        for entry in entries:
            found[entry.key].append(entry)
    return found
