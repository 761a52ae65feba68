from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from groundrod.runtime.adapter.compat.validation_loop import lead_validation
from groundrod.runtime.parallel.shares import Share


class Scores(LightningModule):
    def training_step(self, batch):
        pass

    def validation_step(self, batch, batch_idx):
        self.seen.append((batch_idx, batch))

    def configure_optimizers(self):
        pass


class SecondOfTwo:
    hooks = staticmethod(nullcontext)

    def readers(self, loaders, limited):
        return [
            Share(it, "all", limited(len(it)), "split", 1, 2, torch.device("cpu")) for it in loaders
        ]

    def step(self, compute, item, loader, number):
        if item:
            compute(item.batch)

    def end(self):
        pass


def validate():
    quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    trainer, module = (
        Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=5, **quiet),
        Scores(),
    )
    module.seen = []
    lead_validation(trainer, SecondOfTwo())
    trainer.fit(module, [0], [10, 11, 12, 13, 14, 15])
    return module.seen


@pytest.mark.in_fork
def test_a_rank_computes_its_batches_under_their_own_numbers():
    assert validate() == [(1, 11), (3, 13)]
