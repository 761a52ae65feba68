"""Save last.ckpt: by the clock or steps, before a long validation, after epochs, and on request."""

import threading
import time
from math import inf
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ...common.config.settings import RunSettings
from ...common.protocol.channel import ask, tell
from ...common.protocol.messages import Halted, Saving, Unsaved
from ...common.storage.run_folder import POSITION, RunFolder
from ...parallel import peers
from ..compat import loop_events
from ..compat.loop_state import batches_done, between_steps
from ..compat.trainer import call_interrupt_hooks
from ..hogwild.strategy import HogwildStrategy
from ..safeguards import heartbeat
from .background import writer
from .own_checkpoint import OwnCheckpoint
from .position import Position
from .resume import Resumer
from .users_files import UsersFiles

_SECONDS_BETWEEN_LOOKS, _MOST_BATCHES_BETWEEN_LOOKS = 0.25, 8
_LONG_VALIDATION_SECONDS = 2


class PeriodicCheckpoint(OwnCheckpoint, loop_events.LoopListener):
    """Saves only between whole steps, at a step that all ranks agree on.

    It is a ModelCheckpoint for code that reads `trainer.checkpoint_callback`. With `save_top_k=0`,
    the inherited hooks save nothing.
    """

    def __init__(
        self, folder: RunFolder, run: RunSettings, resumer: Resumer, files: UsersFiles
    ) -> None:
        super().__init__(folder.checkpoints, save_top_k=0)
        self._path, self.files = folder.last_checkpoint, files
        self._seconds = run.checkpoint_every or inf
        self._steps = run.checkpoint_steps or inf
        self._resumer = resumer
        self._position: Position | None = None
        self._unsaved = self._is_in_an_epoch = False
        self._long_validation = True  # until one has been timed
        self._countdown = self._stride = 1
        self._cost = 0.0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer
        self._saved_at = self._looked_at = self._validation_began = time.monotonic()
        loop_events.listen(trainer, self)

    def before_fit_loop(self) -> None:
        self.files.adapt(self._trainer, ours=OwnCheckpoint)
        if self._path.exists():
            self.best_model_path = self.last_model_path = str(self._path)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Spare each step the inherited checks."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def before_epoch(self) -> None:
        self._is_in_an_epoch, self._period = True, self._trainer.global_step // self._steps

    def before_batch(self) -> None:
        writer().check()
        self._countdown -= 1
        is_new = self._trainer.global_step // self._steps > self._period
        looks = is_new or self._countdown <= 0
        if looks and between_steps(self._trainer) and (is_new or self._is_due()):
            if isinstance(strategy := self._trainer.strategy, HogwildStrategy):
                strategy.meet()  # calls at_meeting once the other workers have come
            else:
                self.at_meeting()
        if not self._unsaved:
            self._set_unsaved(True)

    def _is_due(self) -> bool:
        """Ask all ranks whether to save. That costs time, so quick steps ask less often."""
        now = time.monotonic()
        quick = now - self._looked_at < max(_SECONDS_BETWEEN_LOOKS / 2, 50 * self._cost)
        overdue = now - self._saved_at > self._seconds
        due, slow = self._anywhere(overdue or heartbeat.current().stop_requested, not quick)
        self._cost = min(self._cost or inf, time.monotonic() - now)  # it grows with the ranks
        self._stride = 1 if slow else min(2 * self._stride, _MOST_BATCHES_BETWEEN_LOOKS)
        self._countdown, self._looked_at = self._stride, now
        return due

    def at_meeting(self) -> None:
        self._period = self._trainer.global_step // self._steps
        self._save(epoch_over=False)

    def before_validation(self) -> None:
        """Save, so that a stop need not wait for a validation, and a crash in it loses nothing."""
        whole = batches_done(self._trainer)[1] or between_steps(self._trainer)
        wanted = self._long_validation or heartbeat.current().stop_requested
        if self._is_in_an_epoch and self._anywhere(wanted, not whole) == [True, False]:
            self._save(epoch_over=False)
        self._validation_began = time.monotonic()

    def after_validation(self) -> None:
        self._long_validation = time.monotonic() - self._validation_began > _LONG_VALIDATION_SECONDS

    def after_epoch(self) -> None:
        self._is_in_an_epoch = False
        self._save(epoch_over=True)

    def before_train_end(self) -> None:
        writer().release()
        self._anywhere(False)  # no rank goes on before the files are there

    def _anywhere(self, *flags: bool) -> list[bool]:
        apart = isinstance(strategy := self._trainer.strategy, HogwildStrategy) and strategy.apart
        return [*flags] if apart else [it > 0 for it in peers.total(*flags)]

    def _set_unsaved(self, unsaved: bool) -> None:
        self._unsaved = unsaved
        tell(Unsaved(self._trainer.global_rank, unsaved))

    def _save(self, epoch_over: bool) -> None:
        trainer = self._trainer
        heartbeat.current().advance("between")
        (stop,) = self._anywhere(heartbeat.current().stop_requested)
        rows = ask(Saving(trainer.global_rank, trainer.global_step))
        self._position = self._resumer.position(epoch_over, rows)
        with self.files.own_save(foreseen=epoch_over):
            trainer.save_checkpoint(self._path, weights_only=False)
        if trainer.is_global_zero:
            writer().then(self.files.forget_journal)
        self.best_model_path = self.last_model_path = str(self._path)
        self._position, self._saved_at = None, time.monotonic()
        for listener in loop_events.listeners(trainer):
            listener.after_saving()
        if stop:
            writer().finish()
            call_interrupt_hooks(trainer)
            self._anywhere(False)
            tell(Halted(trainer.global_rank, heartbeat.current().terminated))
            threading.Event().wait()  # for the supervisor, which ends every process
        self._set_unsaved(False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._position:
            checkpoint[POSITION] = self._position
            checkpoint["epoch"] = self._position["epoch"]
