"""Callbacks that tell a benchmark where a run stands."""

import json
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

WARM_UP = 4  # batches of each rank


class FirstStep(Callback):
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 0 and trainer.is_global_zero:
            print(json.dumps({"first_step_at": time.time()}))


class Gate(Callback):
    """Waits after a few batches until the file `go` appears, and says when the last is done."""

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        if not trainer.current_epoch and batch_idx in (0, WARM_UP):
            Path("ready" if batch_idx else "began").touch()
            while batch_idx and not Path("go").exists():
                time.sleep(0.01)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs:
            Path("done").touch()
