"""More modules with one mistake each, for the parts of `check` that the others don't reach."""

import itertools

import torch
import torch.nn.functional as F
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    random_split,
)

from reported_base import BATCH, Classifier, table

FIRST_GPU = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TABLE = None
STEPS = 0


class FirstGpu(Classifier):
    """Sends each batch to cuda:0, which is not the second rank's GPU."""

    def forward(self, x):
        return self.net(x.to(FIRST_GPU))


class LegacyNoise(Classifier):
    """Makes its noise with torch.FloatTensor, which is on the host."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.loss((x + 0.1 * torch.FloatTensor(x.size()).normal_(), y))


class HostTotal(Classifier):
    """Adds its losses in place to a scalar on the host."""

    def training_step(self, batch, batch_idx):
        total = torch.tensor(0.0)
        total += self.loss(batch)
        return total


class NumpyInTheTest(Classifier):
    """Calls numpy() on a device tensor, but only in the test, after all the training."""

    def test_step(self, batch, batch_idx):
        self.log("test/mean", float(self(batch[0]).numpy().mean()))

    def test_dataloader(self):
        return self.loader(False)


class GlobalRows(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return TABLE[index]


class GlobalFromSetup(Classifier):
    """Its dataset reads a global that setup() sets, which a spawned worker doesn't have."""

    def setup(self, stage):
        global TABLE
        TABLE = TensorDataset(*table(True))

    def train_dataloader(self):
        return DataLoader(GlobalRows(), BATCH, num_workers=1)


class BoundCollate(Classifier):
    """Its collate function is a method, so the whole model goes to the worker, from the GPU."""

    def collate(self, rows):
        return default_collate(rows)

    def train_dataloader(self):
        rows = TensorDataset(*table(True))
        return DataLoader(rows, BATCH, num_workers=1, collate_fn=self.collate)


class SplitTwice(Classifier):
    """Takes its rank's share of the rows by hand, and the run then splits that share again."""

    def train_dataloader(self):
        share = range(self.global_rank, 96, self.trainer.world_size)
        return DataLoader(Subset(TensorDataset(*table(True)), share), BATCH)


class SplitByRank(Classifier):
    """Seeds the split into training and validation with the rank."""

    def loader(self, train):
        seed = torch.Generator().manual_seed(self.global_rank)
        parts = random_split(TensorDataset(*table(True)), [64, 32], seed)
        return DataLoader(parts[0 if train else 1], BATCH)


class Files(IterableDataset):
    def __init__(self, rank, ranks):
        self.files = [range(16), range(16, 96)][rank::ranks]

    def __iter__(self):
        rows = TensorDataset(*table(True))
        return (rows[index] for file in self.files for index in file)


class UnevenStream(Classifier):
    """Its ranks read files of different lengths, so one ends its epoch while the other waits."""

    def train_dataloader(self):
        return DataLoader(Files(self.global_rank, self.trainer.world_size), BATCH)


class GlobalCounter(Classifier):
    """Counts its warm-up in a global."""

    def training_step(self, batch, batch_idx):
        global STEPS
        STEPS += 1
        return F.cross_entropy(self(batch[0]) * min(1, STEPS / 50), batch[1])


class CountsByAnIterator(Classifier):
    """Counts its warm-up with an iterator, which no checkpoint can hold."""

    def __init__(self):
        super().__init__()
        self.steps = itertools.count(1)

    def on_before_optimizer_step(self, optimizer):
        share = min(1, next(self.steps) / 50)
        for group in optimizer.param_groups:
            group["lr"] = share * optimizer.defaults["lr"]


class NeverSteps(Classifier):
    """Optimizes manually, and never calls step()."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
