"""The callback that runs the safeguards inside a rank."""

from typing import Any, get_args

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torch import Tensor

from ...common.config.settings import Checks
from ..compat.hook_calls import forget_hook_calls
from ..compat.loop_state import train_loaders, validation_loaders
from ..compat.turn_loop import in_rounds
from .alarm import Alarm
from .drift import check_one_model
from .edits import Edits
from .finite import FiniteCheck
from .prepared_state import check_prepared_state
from .repeated_rows import SAMPLED_BATCHES, RowSample
from .waiting import SameCollectives


class Safeguards(Callback):
    """Stops on ranks that drift apart and on non-finite values, with a `Refusal`.

    It also warns of streams that are read twice, and of state from `prepare_data`.
    With `checks="warn"` it only warns, and with `"off"` it does nothing.
    """

    def __init__(self, checks: Checks = "stop") -> None:
        if checks not in get_args(Checks):
            raise ValueError(f"checks is stop, warn or off, not {checks!r}")
        self._on = checks != "off"
        self._alarm = Alarm(checks)
        self._finite = FiniteCheck(self._alarm)
        self._training_rows: RowSample | None = None
        self._validation_rows: RowSample | None = None
        self._validated = False
        self._edits: Edits | None = None
        self._first_step: int | None = None  # until it has been taken
        self._epochs = 0  # that this call of fit has begun

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._on and trainer.world_size > 1 and _in_lockstep(trainer):
            self._edits, self._collectives = Edits(trainer), SameCollectives(self._alarm)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        forget_hook_calls(trainer)
        self._edits = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._on:
            self._finite.start(pl_module)
            if trainer.world_size > 1:
                check_prepared_state(trainer, self._alarm)
            self._epochs, self._validated = 0, False
            self._first_step = trainer.global_step

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epochs:  # here, because the module's on_train_epoch_end comes after a callback's
            self._compare_ranks(trainer, f"after epoch {trainer.current_epoch - 1}")
        # The second epoch too, in which a stream that splits itself may shuffle apart.
        if self._on and self._epochs < 2 and not (in_rounds(trainer) and trainer.world_size > 1):
            self._training_rows = _sample(trainer, train_loaders(trainer), "training")
        self._epochs += 1

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._edits:
            self._collectives.before_batch()
        if self._first_step is not None and trainer.global_step > self._first_step:
            self._first_step = None
            self._compare_ranks(trainer, "after the first step")
        if rows := self._training_rows:
            rows.add(batch)
            if rows.batches == SAMPLED_BATCHES and _in_lockstep(trainer):
                self._compare_training_rows(trainer)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._on:
            self._finite.add_loss(trainer, loss)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._on and not self._validated and not trainer.sanity_checking:
            self._validated = True
            self._validation_rows = _sample(trainer, validation_loaders(trainer), "validation")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self._validation_rows:
            self._validation_rows.add(batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if rows := self._validation_rows:
            self._validation_rows = None
            rows.check(trainer, self._alarm)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compare_training_rows(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._on:
            self._finite.check(trainer)
            self._compare_ranks(trainer, "before a save")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._on:
            self._finite.check(trainer)
            self._compare_ranks(trainer, "at the end of training")

    def _compare_training_rows(self, trainer: Trainer) -> None:
        if rows := self._training_rows:
            self._training_rows = None
            rows.check(trainer, self._alarm)

    def _compare_ranks(self, trainer: Trainer, when: str) -> None:
        running = trainer.state.status == TrainerStatus.RUNNING  # or the ranks may have ended
        if self._edits and running and trainer.world_size > 1:
            self._collectives.compare()
            check_one_model(trainer, self._alarm, when, self._edits.take())


def _sample(trainer: Trainer, loaders: list[Any], stage: str) -> RowSample | None:
    rows = RowSample(loaders, stage)
    return rows if rows.is_wanted(trainer) else None


def _in_lockstep(trainer: Trainer) -> bool:
    """Tell whether the ranks take each step together, as all but Hogwild's workers do."""
    return getattr(trainer.strategy, "in_lockstep", True)
