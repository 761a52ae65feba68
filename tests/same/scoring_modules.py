"""Validation as people write it for one process. It imports nothing of ours."""

import csv
import multiprocessing
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from lightning.pytorch import Callback, LightningModule
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import all_gather_object, all_reduce, broadcast_object_list, get_rank
from torch.distributed.nn import functional as differentiable
from torch.utils import data


def table(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return data.TensorDataset(x, x.sum(1).sin(), torch.arange(count))


class Plain(LightningModule):
    """It has 11 training batches and 7 for validation, and each last one is short."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, x):
        return self.net(x)[:, 0]

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def train_dataloader(self):
        return data.DataLoader(table(42), 4, shuffle=True)

    def val_dataloader(self):
        return data.DataLoader(table(25, 1), 4)

    def file(self, name):
        return Path(self.trainer.default_root_dir, f"out-{name}")


class Keeps(Plain):
    def on_validation_epoch_start(self):
        self.kept = []

    def validation_step(self, batch, batch_idx):
        self.kept.append(self(batch[0]))

    def on_validation_epoch_end(self):
        scores = torch.cat(self.kept)
        self.log("val/nearest", (scores[:, None] - scores).abs().fill_diagonal_(9).amin(1).mean())
        self.log("val/ordered", scores.diff().abs().sum())


class Counts(Plain):
    def on_validation_start(self):
        self.rows, self.table, self.kinds = 0, np.zeros(3), defaultdict(Counter)

    def validation_step(self, batch, batch_idx):
        self.rows += len(batch[0])
        np.add.at(self.table, batch[2].numpy() % 3, 1)
        self.kinds["sign"].update((batch[1] > 0).tolist())

    def on_validation_epoch_end(self):
        self.log("val/rows", float(self.rows), reduce_fx="sum", sync_dist=True)
        self.log_dict({"val/most": self.table.max(), "val/up": float(self.kinds["sign"][True])})


class Writer(Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        with module.file("rows.csv").open("a", newline="") as file:
            csv.writer(file).writerows([trainer.current_epoch, it] for it in batch[2].tolist())


class WritesInACallback(Plain):
    def configure_callbacks(self):
        return Writer()


class OnRankZero(Keeps):
    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("val/median", torch.cat(self.kept).median(), rank_zero_only=True)
            self.file("count").write_text(str(len(torch.cat(self.kept))))


class GathersItself(Keeps):
    def on_validation_epoch_end(self):
        scores = self.all_gather(torch.cat(self.kept)).flatten()
        rows = torch.tensor(float(len(torch.cat(self.kept))))
        if distributed.is_initialized():
            distributed.all_reduce(rows)
        self.log_dict({"val/sum": scores.sum(), "val/rows": rows})


class GathersInEachStep(Plain):
    def validation_step(self, batch, batch_idx):
        self.log("val/spread", self.all_gather(self(batch[0])).flatten().abs().max())


class KeepsLate(Plain):
    """It only logs until the last batch of the second epoch."""

    def __init__(self):
        super().__init__()
        self.late, self.mean = [], torchmetrics.MeanMetric()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.mean.update(batch[1])
        if self.current_epoch and batch_idx >= 5:
            self.late += batch[2].tolist()

    def on_validation_epoch_end(self):
        self.log_dict({"val/late": float(sum(self.late)), "val/mean": self.mean.compute()})


class RareGroup(Plain):
    def __init__(self):
        super().__init__()
        self.rare = torchmetrics.classification.BinaryAUROC()

    def validation_step(self, batch, batch_idx):
        if batch_idx == 1:
            self.rare.update(self(batch[0]).sigmoid(), batch[2] % 2)

    def on_validation_epoch_end(self):
        self.log("val/rare", self.rare.compute())
        self.rare.reset()


class OneRow(RareGroup):
    def __init__(self):
        super().__init__()
        self.rows = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.rows.update(len(batch[0]))
        self.log("val/rows", self.rows)

    def on_validation_epoch_end(self):
        pass

    def val_dataloader(self):
        return data.DataLoader(table(1), 4)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(table(25, 1))


class Streamed(Keeps):
    def val_dataloader(self):
        return data.DataLoader(Stream(), 4)


class TwoLoaders(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val/loss", self.loss(batch), on_step=True, on_epoch=True)

    def val_dataloader(self):
        return [data.DataLoader(table(9), 4), data.DataLoader(Stream(), 3)]


class StopsInValidation(Plain):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if batch_idx == 3:
            self.trainer.should_stop = True


class LogsARunningScore(OneRow):
    def validation_step(self, batch, batch_idx):
        self.rows.update(len(batch[0]))
        self.log("val/so_far", self.rows.compute())

    val_dataloader = Plain.val_dataloader


class Tested(Plain):
    """`test/helped` is the share of its rows that another process than the first has computed."""

    def __init__(self, late=False):
        super().__init__()
        self.late, self.kept = late, []
        self.error = torchmetrics.SpearmanCorrCoef()

    def test_step(self, batch, batch_idx):
        self.error.update(self(batch[0]), batch[1])
        self.log("test/error", self.error)
        self.log("test/loss", self.loss(batch))
        self.log("test/helped", float(multiprocessing.parent_process() is not None))
        if self.late and batch_idx > 4:
            self.kept += batch[2].tolist()

    def on_test_epoch_end(self):
        self.log("test/kept", float(sum(self.kept)))

    def predict_step(self, batch):
        helped = torch.full((len(batch[0]),), multiprocessing.parent_process() is not None)
        return {"value": self(batch[0]), "helped": helped.int()}

    test_dataloader = predict_dataloader = Plain.val_dataloader


class Mean:
    def __init__(self, count, place):
        self.count, self.place = count, place

    def __call__(self, value):
        parts = [torch.zeros_like(value) for _ in range(self.count)]
        if distributed.is_initialized():
            distributed.all_gather(parts, value)
        parts[self.place] = value
        return torch.stack(parts).mean(0)


class KeepsTheWorldSize(Plain):
    def setup(self, stage):
        self.ranks, self.classes = self.trainer.world_size, 2
        self.mean = Mean(self.ranks, self.global_rank)

    def averaged(self, value):
        if distributed.is_initialized():
            distributed.all_reduce(value := value.clone())
        return value / self.ranks * self.classes

    def validation_step(self, batch, batch_idx):
        self.log("val/reduced", self.averaged(self.loss(batch)))
        self.log("val/gathered", self.mean(self.loss(batch)))

    def on_validation_epoch_end(self):
        self.log("val/weight", self.averaged(self.net[0].weight.sum()))

    def on_train_epoch_end(self):
        self.log("train/weight", self.averaged(self.net[0].weight.detach().sum()))


class KeepsTheWorldSizeInADict(Plain):
    def setup(self, stage):
        self.cluster = {"ranks": self.trainer.world_size}

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if distributed.is_initialized():
            all_reduce(loss)
        self.log("val/loss", loss / self.cluster["ranks"])


class GathersObjectsByName(KeepsTheWorldSizeInADict):
    def validation_step(self, batch, batch_idx):
        losses = [self.loss(batch)] * self.trainer.world_size
        if distributed.is_initialized():
            all_gather_object(losses, losses[0])
        self.log("val/loss", sum(losses) / self.cluster["ranks"])


class SumsFunctionally(KeepsTheWorldSizeInADict):
    def validation_step(self, batch, batch_idx):
        total = functional.all_reduce(self.loss(batch), "sum", distributed.group.WORLD)
        self.log("val/loss", total / self.cluster["ranks"])


class SumsSeveralAtOnce(KeepsTheWorldSizeInADict):
    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        distributed.all_reduce_coalesced([loss])
        self.log("val/loss", loss / self.cluster["ranks"])


class BroadcastsByName(Keeps):
    """Its weights show whether each rank has got what the first has worked out."""

    def on_validation_epoch_end(self):
        is_first = not distributed.is_initialized() or get_rank() == 0
        median = [torch.cat(self.kept).median().item() if is_first else None]
        if distributed.is_initialized():
            broadcast_object_list(median)
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05 / (1 + abs(median[0]))


class SumsInItsOwnGroup(Keeps):
    group = None

    def on_fit_start(self):
        self.group = distributed.new_group() if distributed.is_initialized() else None

    def on_validation_epoch_end(self):
        scores = torch.cat(self.kept)
        rows, parts = torch.tensor(float(len(scores))), [scores]
        if self.group is not None:
            distributed.all_reduce(rows, group=self.group)
            parts = [torch.empty_like(scores) for _ in range(self.group.size())]
            distributed.all_gather(parts, scores, self.group)
        self.log_dict({"val/rows": rows, "val/sum": torch.cat(parts).sum()})


class SumsInTheKeptWorld(Plain):
    def on_fit_start(self):
        self.group = distributed.group.WORLD

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.group is not None:
            distributed.all_reduce(loss, group=self.group)
        self.log("val/loss", loss)
        self.log("val/rows", 1.0, reduce_fx="sum", sync_dist=True, sync_dist_group=self.group)


class KeepsAGroupInADict(Plain):
    def on_fit_start(self):
        self.groups = {"all": distributed.new_group()}

    def validation_step(self, batch, batch_idx):
        distributed.all_reduce(self.loss(batch), group=self.groups["all"])


class SumsInAGroupAtTheEnd(KeepsAGroupInADict):
    validation_step = Plain.validation_step

    def on_validation_epoch_end(self):
        distributed.all_reduce(self.loss(table(4)[:]), group=self.groups["all"])


class GathersInAGroupFromADict(KeepsAGroupInADict):
    def validation_step(self, batch, batch_idx):
        differentiable.all_gather(self.loss(batch), self.groups["all"])


class SumsFunctionallyInAGroup(KeepsAGroupInADict):
    def validation_step(self, batch, batch_idx):
        functional.all_reduce(self.loss(batch), "sum", self.groups["all"])


class KeepsTheRowsOfAllRanks(Plain):
    def setup(self, stage):
        self.rows = 8 * self.trainer.world_size

    def on_validation_epoch_end(self):
        weights = self.all_gather(self.net[0].bias.detach())
        self.log("val/bias", weights.sum() / self.rows)


class LogsItsShareOfASum(KeepsTheWorldSizeInADict):
    def validation_step(self, batch, batch_idx):
        share = self.loss(batch) / self.cluster["ranks"]
        self.log("val/loss", share, sync_dist=True, reduce_fx="sum")


class KeepsRoomForAllRanks(Plain):
    def setup(self, stage):
        self.room = [0.0] * self.trainer.world_size

    def on_validation_epoch_end(self):
        distributed.all_gather_object(self.room, 1.0)
        self.log("val/mean", sum(self.room) / len(self.room))


class KeepsRoomAndGathersByName(KeepsRoomForAllRanks):
    def on_validation_epoch_end(self):
        all_gather_object(self.room, 1.0)
