"""Which random numbers the ranks share, and which are their own."""

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything

from ..loaders.random_streams import seed_stream


def seed_construction(seed: int) -> None:
    """Seed all ranks alike, so that they build the same weights and the same data splits."""
    seed_everything(seed % 2**32, workers=True, verbose=False)


class RankSeeds(Callback):
    """Once the weights and loaders exist, lets dropout and exploration differ by rank."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed, trainer.global_rank)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By epoch, so that a resumed run goes on with new numbers instead of the first ones again.
        seed_stream(self._seed, trainer.global_rank, trainer.current_epoch + 1)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed)  # so that `eval` repeats the run's own test
