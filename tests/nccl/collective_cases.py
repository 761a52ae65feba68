"""Plain modules whose ranks fail, lag or disagree about a collective, on whatever backend."""

import os
import signal
import time
from pathlib import Path

import torch
from beside_one import line_of
from lightning.pytorch import LightningModule
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset


class Plain(LightningModule):
    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at = stop_at
        layers = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)
        self.net = nn.Sequential(*layers)

    def is_the_moment(self):
        """It notes the time for `seconds_since_the_fault`."""
        if self.global_step == 5:
            Path("moment").touch()
        return self.global_step == 5

    def loss(self, batch):
        return (self.net(batch[0])[:, 0] - batch[1]).square().mean()

    def training_step(self, batch):
        self.log("train/loss", loss := self.loss(batch))
        return loss

    def on_train_batch_end(self, *_):
        if self.global_step == self.stop_at:
            for pid in (int(os.environ["SUPERVISOR"]), os.getpid()):  # as a scheduler does
                os.kill(pid, signal.SIGTERM)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, 0.9)

    def train_dataloader(self):
        rows = torch.randn(192, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(rows, rows.sum(1)), 8, shuffle=True)


class WithoutStatistics(Plain):
    def __init__(self, stop_at=None):
        super().__init__(stop_at)
        self.net[1] = nn.LayerNorm(16)


class SlowTest(Plain):
    def test_dataloader(self):
        return DataLoader(range(1))

    def test_step(self, batch):
        Path("testing").touch()
        while not Path("go on").exists():
            time.sleep(0.05)


class StacksInValidation(Plain):
    """NCCL takes these shapes, and gloo would not."""

    def val_dataloader(self):
        return DataLoader(self.train_dataloader().dataset, 64)

    def validation_step(self, batch):
        losses = batch[1].new_empty(self.trainer.world_size)
        if distributed.is_initialized():
            distributed.all_gather_into_tensor(losses, self.loss(batch))
        else:
            losses[0] = self.loss(batch)
        self.log("val/loss", losses.mean())


class Lone(Plain):
    def training_step(self, batch):
        if self.is_the_moment() and self.global_rank == 1:
            distributed.all_reduce(batch[1].sum())
        return super().training_step(batch)


class OtherShapes(Plain):
    def training_step(self, batch):
        size = 1 + (self.global_rank if self.is_the_moment() else 0)
        distributed.all_reduce(batch[1][:size].clone())
        return super().training_step(batch)


class OtherKinds(Plain):
    def training_step(self, batch):
        if self.is_the_moment() and self.global_rank == 1:
            distributed.broadcast(batch[1].clone(), 1)
        else:
            distributed.all_reduce(batch[1].clone())
        return super().training_step(batch)


class LoneBarrier(Plain):
    def on_train_epoch_end(self):
        Path("moment").touch()
        if self.trainer.is_global_zero:
            self.trainer.strategy.barrier()


class SkipsWithSyncBatchNorm(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.SyncBatchNorm.convert_sync_batchnorm(self.net)

    def training_step(self, batch):
        loss = super().training_step(batch)
        return None if self.is_the_moment() and self.global_rank == 1 else loss


class AllSkip(Plain):
    def training_step(self, batch):
        return None if self.global_step % 4 == 1 else super().training_step(batch)


class SomeSkip(Plain):
    """Of two batches in a step, it skips the first, the second, both or none."""

    def training_step(self, batch, batch_idx):
        return None if batch_idx % 8 in (0, 3, 4, 5) else super().training_step(batch)


class Slow(Plain):
    seconds = 14

    def training_step(self, batch):
        if self.is_the_moment() and self.global_rank == 1:
            time.sleep(self.seconds)
        return super().training_step(batch)


class Fails(Plain):
    def training_step(self, batch):
        if self.is_the_moment() and self.global_rank == 1:
            raise torch.OutOfMemoryError("the real cause, in a file that is named \udcff")
        return super().training_step(batch)


class IsKilled(Plain):
    def training_step(self, batch):
        is_first_launch = self.trainer.ckpt_path is None
        if self.is_the_moment() and self.global_rank == 1 and is_first_launch:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(batch)


MISTAKES = {  # what the error must say, and a text of each line that it must name
    "Lone": ("Rank 1 has called a collective there", ["all_reduce"]),
    "OtherShapes": ("with different shapes", ["all_reduce"]),
    "OtherKinds": ("They call different collectives", ["all_reduce", "broadcast"]),
    "LoneBarrier": ("Rank 0 has called a collective there", ["barrier()"]),
    "SkipsWithSyncBatchNorm": ("returned None from a step with SyncBatchNorm", []),
}


def seconds_since_the_fault():
    return time.time() - Path("moment").stat().st_mtime


def assert_named(case, output):
    (cause, lines), error = MISTAKES[case], output.partition("error: ")[2]
    assert cause in error, output
    assert all(line_of(globals()[case], it) in error for it in lines), output
    assert seconds_since_the_fault() < 30
