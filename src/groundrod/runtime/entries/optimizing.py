"""The `optimizer` and `lr_scheduler` sections, which stand in for `configure_optimizers`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, Literal

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..adapter.compat.modules import replace_hook
from ..common.config.config import Config
from ..common.config.signatures import Signature, check_value
from ..common.errors import Refusal
from .objects.building import build_maker
from .objects.checking import Checker
from .objects.imports import import_target, is_dotted
from .objects.nodes import Node

_INTERVAL = "interval"


def check_optimizing(config: Config, checker: Checker) -> None:
    if config.optimizer:
        checker.root("optimizer", config.optimizer, Optimizer, supplied=1)
    if not config.lr_scheduler:
        return
    if not config.optimizer:
        raise Refusal(
            f"{config.origins.label('lr_scheduler')} needs an `optimizer` section beside it.",
            "optimizer._target_=torch.optim.Adam, or a scheduler in configure_optimizers()",
        )
    import_module("lightning.pytorch.cli")  # whose ReduceLROnPlateau takes `monitor`
    node, interval = _without_interval(config)
    checker.root("lr_scheduler", node, LRScheduler, supplied=1)
    check_value(config.origins, f"lr_scheduler.{_INTERVAL}", Literal["epoch", "step"], interval)
    config.lr_scheduler.update(node)  # as the check has normalised it


def _without_interval(config: Config) -> tuple[dict[str, Any], Any]:
    """That key is Lightning's, unless the scheduler has an argument of its name."""
    values, node = config.lr_scheduler, Node("lr_scheduler", config.lr_scheduler)
    if _INTERVAL not in values or (
        is_dotted(values.get(node.target.name))
        and _INTERVAL in Signature.of(import_target(config, node.target)).types
    ):
        return values, "epoch"
    return {name: it for name, it in values.items() if name != _INTERVAL}, values[_INTERVAL]


def give_optimizer(config: Config, model: LightningModule) -> None:
    if not config.optimizer:
        return
    if is_overridden("configure_optimizers", model):
        rank_zero_warn(
            f"{config.origins.label('optimizer')} is used instead of "
            f"{type(model).__name__}.configure_optimizers(), as LightningCLI would do."
        )
    optimizer = build_maker(config, "optimizer", config.optimizer)
    node, interval = _without_interval(config)
    schedule = build_maker(config, "lr_scheduler", node) if node else None
    configure = partial(_configure, model, optimizer, schedule, interval, config.run.monitor)
    replace_hook(model, "configure_optimizers", configure)


def _configure(
    model: LightningModule,
    make_optimizer: Callable[[Any], Optimizer],
    make_scheduler: Callable[[Optimizer], LRScheduler] | None,
    interval: str,
    monitor: str | None,
) -> Any:
    optimizer = make_optimizer(model.parameters())
    if make_scheduler is None:
        return optimizer
    scheduler = make_scheduler(optimizer)
    schedule: dict[str, Any] = {"scheduler": scheduler, "interval": interval}
    if not isinstance(scheduler, ReduceLROnPlateau):
        return [optimizer], [schedule]
    if (monitor := getattr(scheduler, "monitor", monitor)) is None:
        raise Refusal("lr_scheduler is a ReduceLROnPlateau with no metric to watch.", "run.monitor")
    # By steps, the metric is missing until the first validation.
    return [optimizer], [schedule | {"monitor": monitor, "strict": interval == "epoch"}]
