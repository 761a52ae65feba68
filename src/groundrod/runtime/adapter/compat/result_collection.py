"""Let the values of `self.log` be pooled over the ranks by name.

This replaces the class of the loops' private result collections. Lightning's own syncs each value
with a collective of its own, in the order in which this rank has logged. So a value without
`sync_dist` is one rank's share, and ranks that log different names mix them up or hang.
"""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch import Tensor
from torchmetrics import Metric

from .group_of_one import Guard
from .loop_events import listeners, mix_into_loop
from .patching import mix_into


@dataclass(frozen=True)
class Logged:
    """What one rank has logged under one name, for the latest step or for the epoch."""

    key: str
    names: tuple[str, str]  # as it was logged, and with any `_step` or `_epoch`
    hook: str
    loader: int | None  # its index, if there are several
    to_logger: bool
    to_bar: bool
    reduce: str  # mean, sum, min or max
    sync_dist: bool
    rank_zero_only: bool
    metric: str | None  # the attribute, if a torchmetrics object was logged
    value: float
    rows: float  # that a mean is over
    age: int  # the number of `tick`s since it was logged
    unpooled: bool  # whether it has been logged since it was last published
    batch: int | None = None  # that logged it, by its number in the epoch, if the ranks take turns


@dataclass(frozen=True)
class _Pooled:
    logged: Logged
    value: Tensor
    on_host: Tensor  # which can be read without waiting for the device

    def enter(self, for_callbacks: Any, for_logger: Any, bar: Any) -> None:
        name, forked_name = self.logged.names
        for_callbacks[name] = for_callbacks[forked_name] = self.value
        if self.logged.to_logger:
            for_logger[forked_name] = self.on_host
        if self.logged.to_bar:
            bar[forked_name] = self.on_host.item()


class PooledResults(_ResultCollection):
    _ticks: int
    batch_number: int | None = None
    _logged_at: dict[str, tuple[int, int | None]]
    _sync_dist: set[tuple[str, str]]
    _pooled: dict[tuple[str, bool], "_Pooled"]  # by key, and whether it is a step's
    _borrowed: list[Metric]  # computed for other ranks, so Lightning won't reset them

    @classmethod
    def install(cls, results: Any) -> "PooledResults":
        vars(results).update(_ticks=0, _logged_at={}, _sync_dist=set(), _pooled={}, _borrowed=[])
        return mix_into(results, cls, on_top=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        # Step values of the hooks around training_step come too late or too early to be pooled.
        around = self.training and options["on_step"] and fx != "training_step"
        if options["sync_dist"] and options["reduce_fx"] in ("sum", torch.sum, sum):
            Guard.check()
        if options["sync_dist"] and not around:  # whatever its group, as one process has all rows
            self._sync_dist.add((fx, name))
            options["sync_dist"] = False
        super().log(fx, name, value, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        super().update_metrics(key, value, batch_size)
        self._logged_at[key] = self._ticks, self.batch_number
        if self._pooled:
            self._pooled.pop((key, True), None)
            self._pooled.pop((key, False), None)

    def metrics(self, on_step: bool) -> Any:
        found = super().metrics(on_step)
        for (_, of_step), pooled in self._pooled.items():
            if of_step == on_step and pooled.logged.loader == self.dataloader_idx:
                pooled.enter(found["callback"], found["log"], found["pbar"])
        return found

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        super().reset(metrics, fx)
        if metrics is None and fx is None:
            self._pooled.clear()
            while self._borrowed:
                self._borrowed.pop().reset()

    def forget_batches(self) -> None:
        for key in [key for key, it in self.items() if is_of_a_batch(it.meta.fx)]:
            del self[key]
        self._pooled = {key: it for key, it in self._pooled.items() if key[0] in self}
        self._borrowed.clear()

    def tick(self) -> None:
        self._ticks += 1

    def own_values(self, on_step: bool, only_synced: bool = False) -> list[Logged]:
        found = []
        for key, result in self.items():
            meta = result.meta
            of_the_step = result._forward_cache
            has_number = isinstance(of_the_step, Tensor) and of_the_step.numel() == 1
            wanted = meta.on_step and has_number if on_step else meta.on_epoch
            if result.has_reset or meta.sync.should or not wanted:
                continue
            hook = meta.fx.partition(".")[0]
            if only_synced and (hook, meta.name) not in self._sync_dist:
                continue  # before it is read, for which the host waits
            value, rows = 0.0, 1.0
            if is_number := result.is_tensor or on_step:
                value = float((of_the_step if on_step else result.value).detach())
                if meta.is_mean_reduction and not on_step:
                    rows = float(result.cumulated_batch_size)
                    value = value / rows if rows else 0.0
            found.append(
                Logged(
                    key=key,
                    names=self._forked_name(result, on_step),
                    hook=hook,
                    loader=meta.dataloader_idx,
                    to_logger=meta.logger,
                    to_bar=meta.prog_bar,
                    reduce=meta.reduce_fx.__name__,
                    sync_dist=(hook, meta.name) in self._sync_dist,
                    rank_zero_only=meta.sync.rank_zero_only,
                    metric=None if is_number else meta.metric_attribute,
                    value=value,
                    rows=rows,
                    age=self._ticks - self._logged_at[key][0],
                    batch=self._logged_at[key][1],
                    unpooled=(key, on_step) not in self._pooled,
                )
            )
        return found

    def compute(self, logged: Logged, metric: Any) -> Any:
        """Compute a torchmetrics object, which this rank may not have logged."""
        own = self.get(logged.key)
        if own is not None and not own.has_reset:
            return own.compute()
        self._borrowed.append(metric)
        return metric.compute()

    def publish(self, trainer: Trainer, logged: Logged, value: Tensor, on_step: bool) -> None:
        """Make `value` the one that callbacks, schedulers, loggers and the bar get."""
        placed = value.to(trainer.lightning_module.device, non_blocking=value.is_cpu)
        self._pooled[logged.key, on_step] = pooled = _Pooled(logged, placed, value)
        if not trainer.sanity_checking:
            it = trainer._logger_connector
            pooled.enter(it._callback_metrics, it._logged_metrics, it._progress_bar_metrics)


def is_of_a_batch(hook: str) -> bool:
    """The others that may log come once, at the start or the end of an epoch or a stage."""
    once = ("epoch_start", "epoch_end", "train_start", "validation_start")
    return not hook.partition(".")[0].endswith(once)


class _Connector(_LoggerConnector):
    def on_batch_end(self) -> None:
        for listener in listeners(self.trainer) if self.trainer.training else ():
            listener.after_batch_hooks()
        super().on_batch_end()


def pool_results(trainer: Trainer) -> tuple[PooledResults, PooledResults]:
    """Replace the collections of training and of validation, and return them."""
    loop = trainer.fit_loop.epoch_loop
    mix_into_loop(trainer._logger_connector, _Connector)
    return PooledResults.install(loop._results), PooledResults.install(loop.val_loop._results)
