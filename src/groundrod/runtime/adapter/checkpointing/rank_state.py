"""What each rank has of its own: logged values, metrics and gradients."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from ..compat import logged_values, loop_events, loop_state
from ..compat.modules import is_sharded, own_part
from ..compat.strategies import SHARDING
from ..loaders.positions import LoaderPosition
from .position import Position, RankState


class EpochLogs(loop_events.LoopListener):
    """What `self.log` has gathered. An epoch that a limit cuts short needs it after its end."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._at_end: list[dict[str, Any]] = []
        loop_events.listen(trainer, self)

    def after_last_batch(self) -> None:
        self._at_end = logged_values.epoch_logs(self._trainer)

    def after_epoch(self) -> None:
        logged_values.forget_epoch_logs(self._trainer)

    def get(self, epoch_over: bool) -> list[dict[str, Any]]:
        return self._at_end if epoch_over else logged_values.epoch_logs(self._trainer)


def capture(
    trainer: Trainer, logs: list[dict[str, Any]], loaders: list[LoaderPosition]
) -> RankState:
    module = trainer.lightning_module
    metrics = {name: it.metric_state for name, it in _metrics(module).items() if it.update_called}
    own: RankState = {
        "logs": logs,
        "metrics": metrics,
        "callbacks_metrics": {
            name: logged_values.whole_state(it) for name, it in _callbacks_metrics(trainer).items()
        },
        "latest": {
            k: v.detach() for k, v in trainer.callback_metrics.items() if isinstance(v, Tensor)
        },
        "loaders": [],
        "gradients": gradients(trainer, sharded=True),
    }
    on_cpu: RankState = move_data_to_device(own, "cpu")
    on_cpu["loaders"] = loaders  # which may hold objects that must stay as they are
    return on_cpu


def gradients(trainer: Trainer, sharded: bool) -> dict[str, Tensor]:
    """Return what manual optimization may have accumulated, if the weights are of that kind."""
    module = trainer.lightning_module
    wanted = isinstance(trainer.strategy, SHARDING) == sharded
    if not wanted or module.automatic_optimization or loop_state.batches_done(trainer)[1]:
        return {}
    return {k: own_part(it.grad) for k, it in module.named_parameters() if it.grad is not None}


def _taken_over(trainer: Trainer, saved: Position) -> list[RankState]:
    """Return the saved ranks for which this one goes on counting, so that each counts once."""
    return saved["ranks"][trainer.global_rank :: trainer.world_size]


def restore_metrics(trainer: Trainer, saved: Position) -> None:
    """Restore what outlasts an epoch."""
    module, ranks = trainer.lightning_module, _taken_over(trainer, saved)
    latest = (ranks or saved["ranks"])[0]["latest"]
    trainer.callback_metrics.update(move_data_to_device(latest, module.device))
    for name, metric in _callbacks_metrics(trainer).items():
        if states := [
            it["callbacks_metrics"][name] for it in ranks if name in it["callbacks_metrics"]
        ]:
            state = logged_values.merged_state(metric, move_data_to_device(states, module.device))
            vars(metric.to(module.device)).update(state)
    for name, metric in _metrics(module).items():
        if states := [it["metrics"][name] for it in ranks if name in it["metrics"]]:
            state = logged_values.merged_state(metric, move_data_to_device(states, module.device))
            logged_values.restore_metric(metric, state)


def restore(trainer: Trainer, saved: Position) -> None:
    """Restore what belongs to the epoch under way."""
    module, gradients = trainer.lightning_module, saved["gradients"]
    if trainer.world_size == len(saved["ranks"]):
        gradients = gradients | saved["ranks"][trainer.global_rank]["gradients"]
    logs = [call for rank in _taken_over(trainer, saved) for call in rank["logs"]]
    # Lightning forgets sync_dist on one device, and refuses a name that is logged in two ways.
    if not saved["last_batch"] and saved["parallel"] != isinstance(
        trainer.strategy, ParallelStrategy
    ):
        logs = [it for it in logs if it["fx"] == "training_step" or not it["on_step"]]
    logged_values.restore_epoch_logs(module, move_data_to_device(logs, module.device))
    for name, weight in module.named_parameters():
        if name in gradients and gradients[name].shape == own_part(weight).shape:
            if is_sharded(weight):
                weight.grad = torch.zeros_like(weight)
                own_part(weight.grad).copy_(gradients[name])
            else:
                weight.grad = gradients[name].to(module.device)


def _metrics(module: nn.Module, prefix: str = "") -> dict[str, Metric]:
    return {name: it for name, it in module.named_modules(prefix=prefix) if isinstance(it, Metric)}


def _callbacks_metrics(trainer: Trainer) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    for callback in vars(trainer)["callbacks"]:
        for name, value in vars(callback).items():
            if Metric in type(value).__mro__:  # isinstance would ask each of its many subclasses
                found |= _metrics(value, f"{callback.state_key}.{name}")
    return found
