"""Keep best.ckpt."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ...common.config.settings import Direction
from ...common.protocol.channel import tell
from ...common.protocol.messages import BestSaved
from ...common.storage.run_folder import RunFolder
from ..monitor import may_come_later, not_logged
from ..safeguards.alarm import Alarm
from .background import writer
from .own_checkpoint import OwnCheckpoint
from .reading import read_if_whole
from .users_files import UsersFiles


class BestCheckpoint(OwnCheckpoint):
    """Checkpoints store this callback's state under its class's name, so that must not change."""

    def __init__(
        self, folder: RunFolder, monitor: str, mode: Direction, alarm: Alarm, files: UsersFiles
    ) -> None:
        super().__init__(
            folder.checkpoints, "best", monitor, mode=mode, enable_version_counter=False
        )
        self._alarm, self.files = alarm, files
        self._restored_step = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._announce(trainer, self._restored_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._saving(trainer):
            super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._saving(trainer):
            super().on_train_epoch_end(trainer, pl_module)

    @contextmanager
    def _saving(self, trainer: Trainer) -> Iterator[None]:
        """Name a monitor that is missing, and tell the supervisor of a new best value."""
        before = self.best_model_score
        try:
            with self.files.own_save():
                yield
        except MisconfigurationException:
            if self.monitor is None or self.monitor in trainer.callback_metrics:
                raise
            if not may_come_later(self.monitor, trainer):
                self._alarm.error("monitor", *not_logged(self.monitor, trainer.callback_metrics))
        if self.best_model_score is not before:
            self._announce(trainer, trainer.global_step)

    def _announce(self, trainer: Trainer, steps_done: int) -> None:
        if trainer.is_global_zero and self.best_model_score is not None:
            saved = BestSaved(float(self.best_model_score), max(0, steps_done - 1))
            writer().then(partial(tell, saved))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the state from best.ckpt, which may be newer than last.ckpt or have been moved."""
        path = self.format_checkpoint_name({})
        checkpoint = read_if_whole(Path(path)) or {}
        if state := checkpoint.get("callbacks", {}).get(self.state_key):
            self._restored_step = checkpoint["global_step"]
            paths = {"best_model_path": path, "kth_best_model_path": path, "dirpath": self.dirpath}
            super().load_state_dict(state | paths | {"best_k_models": {path: state["kth_value"]}})
