"""Callbacks that tell a benchmark where a run stands."""

import json
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer


class FirstStep(Callback):
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 0 and trainer.is_global_zero:
            print(json.dumps({"first_step_at": time.time()}))


class Gate(Callback):
    """Waits after the first epoch until the file `go` appears, and says when training is done."""

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        if not (batch_idx or trainer.current_epoch):
            Path("began").touch()

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.current_epoch == 1:
            Path("ready").touch()
            while not Path("go").exists():
                time.sleep(0.01)

    def on_fit_end(self, *_: Any) -> None:
        Path("done").touch()
