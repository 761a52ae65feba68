"""Notice a schedule that has as many steps as one device would take, before training."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations
from types import FunctionType, MethodType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from ...common.user_code import defined_at
from ..compat.loop_state import defined_counts
from ..steps import Steps
from .alarm import Alarm

_FEWEST_BATCHES = 32  # in an epoch, for their number to be no coincidence
_DEEPEST = 6


class ScheduleSize(Callback):
    def __init__(self, steps: Steps, alarm: Alarm) -> None:
        self._steps, self._alarm = steps, alarm

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, epochs = self._steps.step, trainer.max_epochs or 0
        batches = defined_counts(trainer)[1] * step.unit  # rounded up to whole units
        if trainer.global_step or epochs < 1 or batches == math.inf:
            return
        per_epoch = math.ceil(batches / step.accumulate)
        most = trainer.max_steps if trainer.max_steps > 0 else math.inf
        taken = min(most, epochs * math.ceil(batches / step.batches))
        alone = range(
            max(int(taken) + epochs, epochs * (per_epoch - step.unit)), epochs * per_epoch + 1
        )
        if step.batches <= step.accumulate or taken == most or not alone:
            return
        an_epoch = range(max(_FEWEST_BATCHES, per_epoch - step.unit), per_epoch + 1)
        for config in trainer.lr_scheduler_configs:
            by_steps = config.interval == "step" or not pl_module.automatic_optimization
            numbers = {*_whole_numbers(config.scheduler)} if by_steps else set()
            # A warm-up and the rest may be two numbers, unless one is the length itself.
            parts = numbers if taken not in numbers else set()
            sums = (a + b for a, b in combinations(parts, 2) if max(a, b) > taken)
            size = max((it for it in parts if it in alone), default=None)
            size = size or max((it for it in sums if it in alone), default=None)
            size = size or next((it * epochs for it in parts if it in an_epoch), None)
            if size and not config.reduce_on_plateau:
                where = defined_at(pl_module.configure_optimizers) or "configure_optimizers"
                # With `run.batches_per_step` the step is the user's own choice, on any devices.
                (self._alarm.error if step.unit > 1 else self._alarm.warn)(
                    "schedule",
                    f"{type(config.scheduler).__name__} is sized for the {size} steps that one "
                    f"device would take, but this run takes {taken}, of {step.batches} batches "
                    f"each.\n  So the schedule from {where} would end before it is done.",
                    "self.trainer.estimated_stepping_batches as its number of steps",
                    where,
                )


def _whole_numbers(value: Any, depth: int = 0) -> Iterator[int]:
    """Yield those that a scheduler holds, also in its parts and in its functions."""
    inner: list[Any] = []
    if type(value) in (int, float):
        yield from [int(value)] if value > 1 and float(value).is_integer() else []
    elif isinstance(value, list | tuple | dict):
        yield len(value)  # of a table with a rate for each step
        inner = [*(value.values() if isinstance(value, dict) else value)][:32]
    elif isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        inner = [value.__self__]
    elif isinstance(value, FunctionType):
        inner = [*(value.__defaults__ or ())]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                inner.append(cell.cell_contents)
    elif isinstance(value, LightningModule):  # whose other numbers are sizes of layers
        inner = []
    elif not isinstance(value, Optimizer | Trainer | type):
        inner = [*getattr(value, "__dict__", {}).values()]
    for each in inner if depth < _DEEPEST else ():
        yield from _whole_numbers(each, depth + 1)
