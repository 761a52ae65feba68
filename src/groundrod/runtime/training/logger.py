"""The logger of a run. Numbers go to the supervisor, and media straight to its W&B run."""

import pickle
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from ..protocol.channel import tell
from ..protocol.messages import MetricsLogged, Opened


class RunLogger(WandbLogger):
    """Lightning's W&B logger, attached to the supervisor's run instead of starting one."""

    def __init__(self, opened: Opened) -> None:
        super().__init__(save_dir=opened.folder)
        self._pickled_run = opened.wandb_run
        self._run: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._run is None:
            import wandb

            pickled = self._pickled_run
            self._run = pickle.loads(pickled) if pickled else wandb.init(mode="disabled")
            self._run.define_metric("epoch")  # any call attaches, which makes wandb.log work too
        return self._run

    @property
    def name(self) -> str:
        return ""  # with `version`, keeps a user's ModelCheckpoint in the run's checkpoints/

    @property
    def version(self) -> str:
        return ""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        numbers, media = {}, {}
        for name, value in metrics.items():
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
                numbers[name] = int(value) if isinstance(value, Integral) else float(value)
            else:
                media[name] = value
        if numbers:
            tell(MetricsLogged(step, numbers))
        if media:
            super().log_metrics(media, step)
