"""Which random numbers the ranks share, and which are their own."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything

from ..checkpointing.random_state import get_random_state, set_random_state
from ..compat import loop_events
from ..loaders.random_streams import seed_stream


def seed_construction(seed: int) -> None:
    """Seed all ranks alike, so that they build the same weights and the same data splits."""
    seed_everything(seed % 2**32, workers=True, verbose=False)


class RankSeeds(Callback, loop_events.LoopListener):
    """Gives each rank its own numbers for its batches, so that dropout and exploration differ.

    The hooks around the batches draw alike on all ranks. They may shuffle a dataset or reset a
    layer, and every rank must get the same result.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: dict[str, Any] | None = None  # this rank's stream, while a shared one is in use

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed, 0)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By epoch, so that a resumed run goes on with new numbers instead of the first ones again.
        seed_stream(self._seed, 0, trainer.current_epoch + 1)

    def before_epoch(self) -> None:
        if rank := self._trainer.global_rank:
            seed_stream(self._seed, rank, self._trainer.current_epoch + 1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share(moment=2)

    def before_validation_batches(self) -> None:
        self._part()

    def after_validation_batches(self) -> None:
        self._share(moment=3)

    def after_validation(self) -> None:
        self._part()

    def before_epoch_hooks(self) -> None:
        self._share(moment=4)

    def after_epoch(self) -> None:
        self._part()
        # Loaders that are made anew for the next epoch must split their data alike on all ranks.
        if vars(self._trainer)["reload_dataloaders_every_n_epochs"]:
            seed_stream(self._seed, -1, self._trainer.current_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._share(moment=5)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed)  # so that `eval` repeats the run's own test

    def _share(self, moment: int) -> None:
        trainer = self._trainer
        if trainer.world_size > 1 and not trainer.sanity_checking:
            self._own = get_random_state(trainer.lightning_module.device)
            seed_stream(self._seed, -moment, trainer.current_epoch, trainer.global_step)

    def _part(self) -> None:
        if self._own:
            set_random_state(self._own, self._trainer.lightning_module.device)
            self._own = None
