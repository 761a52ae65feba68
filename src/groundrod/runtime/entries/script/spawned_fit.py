"""A fit that starts ranks of its own, as under `ddp_spawn`, `ddp_fork` and `hogwild`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...adapter.compat.repeated_writes import RepeatedWrites
from .continuing import OnStop, finish_own_wandb_run
from .fitting import Fit
from .recipe import alone


def train_in_new_ranks(
    fit: Fit, stock: Callable[..., None], arguments: dict[str, Any], writes: RepeatedWrites
) -> None:
    """Lightning brings back little from the ranks, so this process then takes up their state."""
    if not (fit.opened.over and fit.opened.checkpoint):
        fit.train(stock, arguments, [OnStop(finish_own_wandb_run)])
    last = fit.folder.last_checkpoint
    if not (fit.settings.saves and last.exists() and fit.variation.is_a_run):
        return
    plan = replace(fit.settings.plan, strategy="single", start_method=None, devices=1, threads=1)
    settings, opened = (
        replace(fit.settings, plan=plan),
        replace(fit.opened, checkpoint=last, over=True),
    )
    with alone(fit.trainer):
        writes.begin()
        try:
            Fit(fit.trainer, fit.task, settings, opened, fit.variation).train(stock, arguments)
        finally:
            writes.end()
