"""A fit that starts ranks of its own, as under `ddp_spawn`, `ddp_fork` and `hogwild`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...adapter.compat.repeated_writes import RepeatedWrites
from .continuing import OnStop, finish_own_wandb_run
from .fitting import Fit
from .ranks_attributes import ReceiveAttributes, SendAttributes
from .recipe import alone


def train_in_new_ranks(
    fit: Fit, stock: Callable[..., None], arguments: dict[str, Any], writes: RepeatedWrites
) -> None:
    """Lightning brings back little from the ranks, so this process then takes up their state."""
    sys.modules["__mp_main__"] = sys.modules["__main__"]  # a spawned rank's name for the script
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not (fit.opened.over and fit.opened.checkpoint):
            sending = [SendAttributes(Path(folder))] if fit.variation.is_a_run else []
            fit.train(stock, arguments, [OnStop(finish_own_wandb_run), *sending])
        receiving = ReceiveAttributes(Path(folder))
        if not (
            fit.settings.saves and fit.folder.last_checkpoint.exists() and fit.variation.is_a_run
        ):
            receiving.exchange(fit.trainer)
            return
        with alone(fit.trainer), writes.for_hooks_that_have_run():
            _without_batches(fit).train(stock, arguments, [receiving])


def _without_batches(fit: Fit) -> Fit:
    plan = replace(fit.settings.plan, strategy="single", start_method=None, devices=1, threads=1)
    opened = replace(fit.opened, checkpoint=fit.folder.last_checkpoint, over=True)
    return Fit(fit.trainer, fit.task, replace(fit.settings, plan=plan), opened, fit.variation)
