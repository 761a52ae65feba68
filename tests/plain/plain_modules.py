"""Lightning modules as people write them for one process. They import nothing of ours.

Each rank writes what it saw to a file, with no collective.
"""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping
from torch import nn
from torch.nn.functional import mse_loss, softplus
from torch.utils import data
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanMetric


def table(count):
    """Features, a target, and each row's number."""
    features = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return data.TensorDataset(features, features.sum(1).sin(), torch.arange(count))


class Ordinary(LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.head = nn.Linear(6, 1)
        self.seen = {"train": [], "val": []}

    def forward(self, features):
        return self.head(self.backbone(features))[:, 0]

    def loss(self, batch):
        return mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, weight_decay=0.1)

    def train_dataloader(self):
        return data.DataLoader(table(48), 4)

    def val_dataloader(self):
        return data.DataLoader(table(12), 2)

    def on_train_batch_start(self, batch, batch_idx):
        self.seen["train"].append([self.current_epoch, batch[2].tolist()])

    def on_validation_batch_start(self, batch, batch_idx, dataloader_idx=0):
        if self.current_epoch == 0 and not self.trainer.sanity_checking:
            self.seen["val"] += batch[2].tolist()

    def on_train_end(self):
        metrics = self.trainer.callback_metrics.items()
        self.seen["metrics"] = {k: v.item() for k, v in metrics if not k.startswith("perf/")}
        self.seen["weights"] = [
            x for it in self.state_dict().values() for x in it.flatten().tolist()
        ]
        self.seen["lr"] = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.seen["epochs"] = self.current_epoch
        folder = Path(self.trainer.default_root_dir)
        (folder / f"seen{self.global_rank}.json").write_text(json.dumps(self.seen))


# Data


class Typical(Ordinary):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 6, False), nn.BatchNorm1d(6), nn.Dropout(0.2))

    def train_dataloader(self):
        return data.DataLoader(table(51), 4, shuffle=True)


class SubsetSampler(Ordinary):
    def train_dataloader(self):
        return data.DataLoader(table(90), 4, sampler=data.SubsetRandomSampler(range(72)))


class SubsetBatchSampler(Ordinary):
    def train_dataloader(self):
        batches = data.BatchSampler(data.SubsetRandomSampler(range(72)), 4, drop_last=False)
        return data.DataLoader(table(90), batch_sampler=batches)


class Buckets:
    """Batches of equal parity, in an order that no seed controls."""

    def __len__(self):
        return 12

    def __iter__(self):
        batches = [[start, start + 2, start + 4] for start in range(36) if start % 6 < 2]
        random.SystemRandom().shuffle(batches)
        return iter(batches)


class OwnBatchSampler(Ordinary):
    def train_dataloader(self):
        return data.DataLoader(table(40), batch_sampler=Buckets())


class OddRows(Ordinary):
    def train_dataloader(self):
        return data.DataLoader(table(53), 4, shuffle=True)

    def val_dataloader(self):
        return data.DataLoader(table(7), 1)


class ShufflesByHand(Ordinary):
    def __init__(self):
        super().__init__()
        self.rows = data.Subset(table(60), list(range(48)))

    def on_train_epoch_start(self):
        random.shuffle(self.rows.indices)

    on_train_start = on_validation_epoch_end = on_train_epoch_end = on_train_epoch_start

    def train_dataloader(self):
        return data.DataLoader(self.rows, 4)


class Noise(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        draws = [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]
        return torch.zeros(4), torch.zeros(()), torch.tensor(draws, dtype=torch.float64)


class Augmentation(Ordinary):
    def train_dataloader(self):
        return data.DataLoader(Noise(), 2, num_workers=1, persistent_workers=True)


class Rows(data.IterableDataset):
    def __iter__(self):
        return iter(table(24))


class UnsplitStream(Ordinary):
    def train_dataloader(self):
        return data.DataLoader(Rows(), 4)


class Records(data.Dataset):
    def __init__(self):
        self.source = Path(__file__).open("rb")  # noqa: SIM115

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.source.seek(4 * index)
        return torch.tensor([*self.source.read(4).ljust(4)]) / 255, torch.zeros(()), index


class OpenFile(Ordinary):
    def training_step(self, batch, batch_idx):
        self.seen.setdefault("read", []).extend(batch[0].tolist())
        return self.loss(batch)

    def train_dataloader(self):
        return data.DataLoader(Records(), 4, num_workers=2, multiprocessing_context="fork")


# Metrics


class Unsynced(Ordinary):
    def training_step(self, batch, batch_idx):
        self.log("train/row", batch[2].float().mean(), on_step=False, on_epoch=True)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        rows = batch[2].float()
        self.log("val/loss", self.loss(batch))
        self.log("val/square", rows.square().mean())
        self.log("val/count", float(len(rows)), reduce_fx="sum")
        self.log("val/last", rows.max(), reduce_fx="max")

    def val_dataloader(self):
        return data.DataLoader(table(11), 2)


class NamesByBatch(Unsynced):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), sync_dist=True)
        for row in batch[2].tolist():
            self.log(f"val/class{row // 4}", float(row), batch_size=1, sync_dist=True)


class OwnMean(Unsynced):
    def on_validation_epoch_start(self):
        self.values = []

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))
        self.values.append(batch[2].float().square())

    def on_validation_epoch_end(self):
        self.log("val/square", torch.cat(self.values).mean())


class OwnMedian(OwnMean):
    def on_validation_epoch_end(self):
        self.log("val/typical", torch.cat(self.values).median())


class TorchMetrics(Unsynced):
    def __init__(self):
        super().__init__()
        self.every, self.late, self.by_hand = MeanMetric(), MeanMetric(), MeanMetric()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))
        self.by_hand.update(batch[2].float())
        self.every.update(batch[2].float())
        self.log("val/every", self.every)
        if 10 in batch[2]:
            self.late.update(10.0)
            self.log("val/late", self.late)

    def on_validation_epoch_end(self):
        self.log("val/by_hand", self.by_hand.compute(), reduce_fx="sum")
        self.by_hand.reset()


class TwoLoaders(Unsynced):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val/square", batch[2].float().square().mean())

    def val_dataloader(self):
        return [data.DataLoader(table(7), 2), data.DataLoader(table(1), 2)]


class Plateau(Unsynced):
    """Over all rows the score never improves. For any one rank's rows it does."""

    def validation_step(self, batch, batch_idx):
        slope = (batch[2].float() - 5).mean()
        self.log("val/loss", 100 + self.current_epoch * (slope + 0.01))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        slower = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": slower, "monitor": "val/loss"}]

    def configure_callbacks(self):
        return EarlyStopping("val/loss", patience=3)


class LogsOnRankZero(Ordinary):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("size", self.head.weight.norm(), sync_dist=True)

    def configure_callbacks(self):
        return EarlyStopping("size", patience=9, check_on_train_epoch_end=True)


# One model


class ThawByCallback(Ordinary):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), 0.02)

    def configure_callbacks(self):
        return BackboneFinetuning(unfreeze_backbone_at_epoch=1)


class ThawByHand(Ordinary):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.backbone.requires_grad_(self.global_step in (2, 3, 7))
        return self.loss(batch)


class Experts(Ordinary):
    """Each batch uses one of five layers."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def training_step(self, batch, batch_idx):
        expert = self.experts[batch[2][0] // 4 % 5]
        return self.loss([expert(batch[0]), batch[1]])


class Recomputed(Ordinary):
    def forward(self, features):
        hidden = self.backbone(features)
        return checkpoint(self.head, hidden, use_reentrant=True)[:, 0]


class QuasiNewton(Ordinary):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe")


class Gan(Ordinary):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Linear(2, 4)

    def training_step(self, batch, batch_idx):
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            self.toggle_optimizer(optimizer)
            fake = self(self.generator(torch.randn(4, 2, device=self.device)))
            real = softplus(-self(batch[0])).mean() if sign == 1 else 0
            optimizer.zero_grad()
            self.manual_backward(softplus(sign * fake).mean() + real)
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        critic = [*self.backbone.parameters(), *self.head.parameters()]
        return torch.optim.Adam(self.generator.parameters()), torch.optim.Adam(critic)


class EditsOnRankZero(Ordinary):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.head.weight.data.clamp_(-0.01, 0.01)


# Collectives


class ZeroLoss(Ordinary):
    def training_step(self, batch, batch_idx):
        return torch.tensor(0.0, requires_grad=True) if 6 in batch[2] else self.loss(batch)


class NoLoss(Ordinary):
    def training_step(self, batch, batch_idx):
        return None if 6 in batch[2] else self.loss(batch)


class GathersOnRankZero(Ordinary):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.all_gather(self.head.bias)


class SavesOnRankZero(Ordinary):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.trainer.save_checkpoint(Path(self.trainer.default_root_dir, "mine.ckpt"))


class DifferentCollectives(Ordinary):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            torch.distributed.broadcast(torch.ones(3, device=self.device), 0)
        else:
            torch.distributed.all_reduce(torch.ones(3, device=self.device))


class SlowRank(Ordinary):
    seconds = 14

    def on_train_epoch_end(self):
        time.sleep(self.seconds if self.global_rank == 1 and self.current_epoch == 0 else 0)


# Errors


class StateInPrepareData(Ordinary):
    def prepare_data(self):
        self.rows = table(48)

    def train_dataloader(self):
        return data.DataLoader(self.rows, 4)


class Lazy(Ordinary):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(1)


class Hungry(Noise):
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGKILL)


class WorkerKilled(Ordinary):
    def train_dataloader(self):
        return data.DataLoader(Hungry(), num_workers=1)
