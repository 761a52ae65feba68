"""Find monitors that are never logged, and keep them from ending a take."""

from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from ...adapter.checkpointing.best import BestCheckpoint
from ...adapter.monitor import may_come_later
from .take import observe


@dataclass(frozen=True)
class Unlogged:
    owner: str
    monitor: str
    logged: list[str]
    may_come_later: bool


def settle_monitors(trainer: Trainer, due: bool) -> None:
    """Call this at an epoch's end. `due` says that it has validated, if the task ever does."""
    logged = [name for name in trainer.callback_metrics if name != "perf/samples_per_s"]

    def is_missing(owner: str, monitor: str | None) -> bool:
        if monitor in (None, "step", "epoch", *trainer.callback_metrics):
            return False
        if due:
            observe(Unlogged(owner, str(monitor), logged, may_come_later(str(monitor), trainer)))
        return True

    for it in vars(trainer)["callbacks"]:
        owner = f"{type(it).__name__}.monitor"
        if isinstance(it, BestCheckpoint):
            is_missing("run.monitor", it.monitor)
        elif isinstance(it, ModelCheckpoint) and is_missing(owner, it.monitor):
            it.save_top_k = 0
        elif isinstance(it, EarlyStopping) and is_missing(owner, it.monitor):
            it.strict = False
    for schedule in trainer.lr_scheduler_configs:
        owner = f"{type(schedule.scheduler).__name__}.monitor"
        if schedule.reduce_on_plateau and is_missing(owner, schedule.monitor):
            schedule.strict = False
