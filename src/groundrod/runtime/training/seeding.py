"""Which random numbers the ranks share, and which are their own."""

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything

from ..compat import loop_events
from ..loaders.random_streams import seed_stream


def seed_construction(seed: int) -> None:
    """Seed all ranks alike, so that they build the same weights and the same data splits."""
    seed_everything(seed % 2**32, workers=True, verbose=False)


class RankSeeds(Callback, loop_events.LoopListener):
    """Once the weights and loaders exist, lets dropout and exploration differ by rank."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed, trainer.global_rank)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By epoch, so that a resumed run goes on with new numbers instead of the first ones again.
        seed_stream(self._seed, trainer.global_rank, trainer.current_epoch + 1)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)

    def after_epoch(self) -> None:
        # Loaders that are made anew for the next epoch must split their data alike on all ranks.
        if vars(self._trainer)["reload_dataloaders_every_n_epochs"]:
            seed_stream(self._seed, -1, self._trainer.current_epoch)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed)  # so that `eval` repeats the run's own test
