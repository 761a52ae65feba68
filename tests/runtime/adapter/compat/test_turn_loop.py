"""One process stands in for two ranks. tests/same has the runs on several."""

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from groundrod.runtime.adapter.compat.turn_loop import Turns
from groundrod.runtime.parallel.rounds import Rounds


class Batches(list):
    def rewind(self):
        pass


class Dealer:
    def readers(self, loaders, fetches_itself):
        return [Batches(it) for it in loaders]

    def validation_batches(self, loader, limited):
        return limited(len(loader))


class Counts(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.global_step, batch_idx, self.trainer.num_training_batches))
        return -self.weight * batch

    def validation_step(self, batch):
        self.seen.append(f"validated at {self.global_step}")

    def configure_optimizers(self):
        self.seen.append(self.trainer.estimated_stepping_batches)
        return torch.optim.SGD(self.parameters(), 1)


@pytest.mark.in_fork
def test_the_trainers_settings_count_in_units_and_each_batch_has_its_weight():
    quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    trainer = Trainer(max_epochs=1, limit_train_batches=3, val_check_interval=2, **quiet)
    turns, module = Turns(trainer, Dealer()), Counts()
    turns.take(Rounds(ranks=1, per_step=2, unit=2))
    turns.count_rounds(True)
    trainer.fit(module, torch.utils.data.DataLoader(range(1, 10)), [0])
    steps = [(step, step, 3) for step in range(3) for _ in range(2)]
    assert module.seen == [3, *steps[:4], "validated at 2", *steps[4:]]
    assert module.weight.item() == (1 + 2) / 2 + (3 + 4) / 2 + (5 + 6) / 2
