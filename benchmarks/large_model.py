"""A module with a checkpoint of 720 MB. As a script it is stock Lightning: `TRAINER_AS_JSON`."""

import json
import sys
import time
from statistics import median
from typing import Any

from lightning.pytorch import Trainer
from scale_tasks import Square


class Model(Square):
    """Times the gap between one epoch's last step and the next one's first."""

    def __init__(self) -> None:
        super().__init__(millions=60)
        self.pauses: list[float] = []

    def optimizer_step(self, *arguments: Any, **named: Any) -> None:
        super().optimizer_step(*arguments, **named)
        self.stepped = time.perf_counter()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.current_epoch and not batch_idx:
            self.pauses.append(time.perf_counter() - self.stepped)

    def on_train_end(self) -> None:
        self.print(json.dumps({"pause": median(self.pauses)}))


if __name__ == "__main__":
    Trainer(**json.loads(sys.argv[1]), logger=False, enable_progress_bar=False).fit(Model())
