"""Give the loop of a Trainer's `test`, `validate` or `predict` a team of helpers."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ...common.user_code import is_foreign_hook
from ..compat.detached import read_through
from ..compat.patching import deferred, wrap
from ..state.sites import TRANSFERS
from .team import Devices, Team
from .worker import Job, Step


def job_for(module: LightningModule, step: Step, precision: Any = None) -> Job:
    """Call it where the step would be called."""
    settings = torch.get_num_threads(), torch.get_float32_matmul_precision()
    return Job(module, step, precision, torch.is_grad_enabled(), *settings)


class Helpers(Callback):
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._team: Team | None = None

    def _begin(self, stage: str, trainer: Trainer, module: LightningModule) -> None:
        self._trainer, self._stage, self._team = trainer, stage, Team(self._devices)
        hooks = (
            getattr(it, f"on_{stage}_batch_start") for it in (module, *vars(trainer)["callbacks"])
        )
        data = vars(trainer)["datamodule"]
        if any(map(is_foreign_hook, hooks)) or (
            data and any(is_overridden(it, data) for it in TRANSFERS)
        ):
            self._team.close("a hook prepares each batch")
        else:
            wrap(trainer.strategy, f"{stage}_step", deferred, self._step)
            read_through(trainer, partial(self._team.ahead, offer=lambda it: (it[0], it[1:])))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("test", trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("validation", trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("predict", trainer, pl_module)

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._numbers = batch_idx, dataloader_idx

    on_validation_batch_start = on_predict_batch_start = on_test_batch_start

    def _step(self, call: partial[Any]) -> Any:
        team, trainer = self._team, self._trainer
        assert team
        if team.job is None:
            step = partial(_call_step, f"{self._stage}_step", len(call.args))
            team.job = job_for(trainer.lightning_module, step, trainer.precision_plugin)
        return team.result(self._numbers, call)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._team:
            self._team.close()

    on_exception = teardown


def _call_step(name: str, count: int, module: LightningModule, *args: Any) -> Any:
    """Lightning leaves out the numbers that a step doesn't take."""
    return getattr(module, name)(*args[:count])
