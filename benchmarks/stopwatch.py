"""A callback that notes when the first training step begins."""

import json
import time
from typing import Any

from lightning.pytorch import Callback, Trainer


class FirstStep(Callback):
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 0 and trainer.is_global_zero:
            print(json.dumps({"first_step_at": time.time()}))
