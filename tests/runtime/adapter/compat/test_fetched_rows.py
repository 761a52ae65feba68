import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, IterableDataset

from groundrod.runtime.adapter.compat.fetched_rows import fetched_rows, note_rows

from warm import linux


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(6))


@linux
@pytest.mark.in_fork
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("beside", [[], [Stream()]], ids=["alone", "fetched ahead"])
def test_the_rows_are_those_of_the_batch_under_way(make_trainer, workers, beside):
    seen = []

    class Looks(LightningModule):
        def training_step(self, batch):
            seen.append(fetched_rows(self.trainer) == [(range(12), batch[0].tolist())])

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    note_rows()
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loaders = [DataLoader(range(12), 2, shuffle=True, **options), *map(DataLoader, beside)]
    make_trainer(max_epochs=2, limit_train_batches=5).fit(Looks(), loaders)
    assert seen == [True] * 10
