import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from groundrod.runtime.adapter.compat.turn_loop import Turns


class Reader(list):
    def rewind(self):
        self.reverse()


class Dealer:
    def readers(self, loaders, fetches_itself):
        return [Reader(it) for it in loaders]


class Reads(BoringModel):
    def training_step(self, batch, batch_idx):
        self.seen.append(int(batch))


@pytest.mark.in_fork
def test_each_epoch_rewinds_the_dealers_reader_and_keeps_to_the_limit():
    quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer, module = Trainer(max_epochs=2, limit_train_batches=2, **quiet), Reads()
    module.seen = []
    Turns(trainer, Dealer())
    trainer.fit(module, torch.utils.data.DataLoader(range(1, 10)))
    assert module.seen == [9, 8, 1, 2]
