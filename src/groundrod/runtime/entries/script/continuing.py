"""Let a script's own callbacks go on where they were, although the script has started again."""

import os
import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ...adapter.checkpointing.own_checkpoint import OwnCheckpoint
from ...adapter.compat.trainer import callbacks_of
from ...adapter.safeguards import heartbeat


class Continuing(Callback):
    """`over` says that the fit only takes up its last state, and must not train."""

    def __init__(self, trainer: Trainer, over: bool) -> None:
        self._over = over
        expect_saved_config(trainer, keep=over)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A folder that is named by the time or a logger's version would lose the best so far."""
        for saver in (it for it in callbacks_of(trainer) if isinstance(it, ModelCheckpoint)):
            then = checkpoint["callbacks"].get(saver.state_key, {}).get("dirpath")
            if then and os.path.isdir(then) and not isinstance(saver, OwnCheckpoint):  # noqa: PTH112
                saver.dirpath = then

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= self._over


def expect_saved_config(trainer: Trainer, keep: bool = False) -> None:
    """LightningCLI's callback would refuse the file that it has written in an earlier start."""
    cli = sys.modules.get("lightning.pytorch.cli")
    for callback in callbacks_of(trainer):
        if cli and isinstance(callback, cli.SaveConfigCallback):
            callback.overwrite, callback.already_saved = True, keep


def finish_own_wandb_run() -> None:
    """Only on a stop, where the process is killed before its exit handlers can do so."""
    wandb = sys.modules.get("wandb")
    if wandb and wandb.run and heartbeat.current().stop_requested:
        wandb.finish(exit_code=1)


class OnStop(Callback):
    """A rank that is stopped never comes back to the script."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._action()
