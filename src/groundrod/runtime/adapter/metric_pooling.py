"""Give every rank the metrics that one process would have logged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ..parallel import peers
from .compat import loop_events, loop_state
from .compat.alone import among_the_ranks
from .compat.result_collection import Logged, PooledResults, is_of_a_batch, pool_results
from .compat.turn_loop import in_rounds
from .validation import Validation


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
        return sum(values)
    counted = [each for each in entries if each.rows] or entries
    if len({each.value for each in counted}) == 1:
        return counted[0].value
    return sum(each.value * each.rows for each in counted) / (sum(e.rows for e in counted) or 1)


class MetricPooling(Callback, loop_events.LoopListener):
    """Pools before and after the hooks at the end of each epoch and each validation.

    A step's values are pooled in each step only if something needs that, and never under Hogwild.
    """

    def __init__(self, in_lockstep: bool, validation: Validation) -> None:
        self._in_lockstep, self._sharing = in_lockstep, validation
        self._steps = 0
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
            own = self._training.own_values(on_step=True, only_synced=not wanted)
            pooled = self._pool(self._training, own, on_step=True)
            self._each_step |= any(entries[0].sync_dist for entries in pooled)

    def after_batch_hooks(self) -> None:
        if (turns := in_rounds(self._trainer)) and loop_state.logs_this_step(self._trainer):
            own = self._training.own_values(on_step=True)
            last = peers.broadcast(own, turns.numbers[-1] % self._trainer.world_size)
            (is_needed,) = peers.total(not _supersedes(last, own))
            self._publish(self._training, peers.gather(own) if is_needed else [last], on_step=True)
        self._training.tick()

    def after_validation_loader(self) -> None:
        own = self._validation.own_values(on_step=False)
        loader = self._validation.dataloader_idx
        self._pool(self._validation, [it for it in own if it.loader == loader], on_step=False)

    def after_validation_hooks(self) -> None:
        own = self._validation.own_values(on_step=False)
        with among_the_ranks():
            self._pool(self._validation, [it for it in own if not is_of_a_batch(it.hook)], False)

    def before_epoch_hooks(self) -> None:
        # A scheduler may monitor a value that is logged only for steps, and then gets the last.
        self._pool(self._training, self._training.own_values(on_step=True), on_step=True)
        self._pool_training_epoch()

    def before_monitors(self) -> None:
        self._pool_training_epoch()
        self._sharing.end()  # for a checkpoint takes each rank's share of the metrics
        self._trainer.should_stop = any(peers.gather(self._trainer.should_stop))

    def _pool_training_epoch(self) -> None:
        self._pool(self._training, self._training.own_values(on_step=False), on_step=False)

    def _pool(self, results: PooledResults, own: list[Logged], on_step: bool) -> list[list[Logged]]:
        return self._publish(results, peers.gather(own), on_step)

    def _publish(
        self, results: PooledResults, ranks: list[list[Logged]], on_step: bool
    ) -> list[list[Logged]]:
        """Return each name's entries."""
        module, by_key = self._trainer.lightning_module, _by_key(ranks)
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        for entries in by_key.values():
            if (first := entries[0]).metric is None:
                shares = entries if self._is_a_share(results, first) else [first]
                value = torch.tensor(combine(shares, on_step), dtype=dtype, device="cpu")
            elif any(each.unpooled for each in entries):
                value = results.compute(first, module.get_submodule(first.metric))
            else:
                continue
            if isinstance(value, torch.Tensor):
                results.publish(self._trainer, first, value, on_step)
        return list(by_key.values())

    def _is_a_share(self, results: PooledResults, logged: Logged) -> bool:
        """Otherwise each rank has logged it from all rows, and the first one's value stands."""
        if results is self._validation:
            return self._sharing.is_split and is_of_a_batch(logged.hook)
        return is_of_a_batch(logged.hook) or not (self._in_lockstep or self._sharing.is_combined)


def _supersedes(last: list[Logged], own: list[Logged]) -> bool:
    """Tell whether one process would have logged the values of the last batch, and no others."""
    latest = {it.key: it.batch for it in last if it.batch is not None}
    return all(
        it.batch is not None
        and it.batch <= latest.get(it.key, -1)
        and is_of_a_batch(it.hook)
        and not (it.metric is not None or it.sync_dist or it.rank_zero_only)
        for it in own
    )


def _by_key(ranks: Iterable[list[Logged]]) -> dict[str, list[Logged]]:
    found = defaultdict(list)
    for entries in ranks:
        for entry in entries:
            found[entry.key].append(entry)
    return found
