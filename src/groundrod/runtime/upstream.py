"""Every use of a private name of Lightning or torch. A test says which one an upgrade moved."""

from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _EvaluationLoop, _TrainingEpochLoop
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor


class ObservedTrainer(Trainer):
    """Sees an error in the rank where it happens. Callbacks don't, under spawn and fork."""

    def on_rank_error(self, error: Exception) -> None:
        raise NotImplementedError

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._run(*args, **kwargs)
        except Exception as error:
            self.on_rank_error(error)
            raise


def write_count(tensor: Tensor) -> int:
    return tensor._version


def syncs_batchnorm(strategy: ParallelStrategy) -> bool:
    return strategy._layer_sync is not None


def set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        progress = loop.automatic_optimization.optim_progress.optimizer.step
    else:
        progress = loop.manual_optimization.optim_step_progress
    progress.total.ready = progress.total.completed = step


def validate_within_epoch(trainer: Trainer) -> None:
    """What the epoch loop does when validation is due."""
    first_batch = trainer._logger_connector._first_loop_iter
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    trainer._logger_connector._first_loop_iter = first_batch


class LoopHooks(Protocol):
    """Moments in the training loop for which Lightning gives a strategy no hook."""

    def before_epoch(self) -> None: ...
    def before_batch(self) -> None: ...
    def after_batch(self) -> None: ...
    def before_validation(self) -> None: ...
    def after_validation(self) -> None: ...
    def after_epoch(self) -> None: ...


def hook_into_loops(trainer: Trainer, hooks: LoopHooks) -> None:
    """Also stops the broadcast before each batch, which keeps ranks in lockstep."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop, hooked in ((epoch_loop, _EpochLoop), (epoch_loop.val_loop, _ValidationLoop)):
        loop.__class__ = hooked
        vars(loop)["hooks"] = hooks


class _EpochLoop(_TrainingEpochLoop):
    hooks: LoopHooks

    def _broadcast_sigterm_tensor(self) -> None:
        pass

    def run(self, data_fetcher: Any) -> None:
        self.hooks.before_epoch()
        super().run(data_fetcher)
        self.hooks.after_epoch()

    def advance(self, data_fetcher: Any) -> None:
        self.hooks.before_batch()
        super().advance(data_fetcher)
        self.hooks.after_batch()


class _ValidationLoop(_EvaluationLoop):
    hooks: LoopHooks

    def run(self) -> Any:
        if self.trainer.sanity_checking:
            return super().run()
        self.hooks.before_validation()
        outputs = super().run()
        self.hooks.after_validation()
        return outputs
