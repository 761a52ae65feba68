"""Keep a take away from the user's checkpoints and loggers."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

from ...adapter.compat.loggers import drop_hyperparameters
from ...entries.containment import contain_savers
from .take import Observer


class Containment(Observer):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        callbacks = vars(trainer)["callbacks"]
        finders = (BatchSizeFinder, LearningRateFinder)  # one would use up this machine's memory
        callbacks[:] = [it for it in callbacks if not isinstance(it, finders)]
        contain_savers(trainer)
        for logger in trainer.loggers:
            drop_hyperparameters(logger)  # which would import wandb
