"""Plain modules whose run must not depend on the number of devices."""

import copy
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, callbacks
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils import data
from torchmetrics import MeanMetric, SumMetric


def rows(count, seed=0):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return data.TensorDataset(x, x[:, :3].sum(1), torch.arange(count))


def augmented(row, own=0.0):
    x, y, number = row
    return x + 0.1 * (torch.randn(8) + np.random.rand() + random.random() + own), y, number


class Noisy(data.Dataset):
    def __init__(self, count, seed=0):
        self.rows, self.generator = rows(count, seed), np.random.default_rng(seed)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return augmented(self.rows[index], self.generator.random())


class Typical(LightningModule):
    """Shuffling, augmentation, dropout, BatchNorm, Adam, a schedule by steps, and 19 batches."""

    def __init__(self, workers=0, momentum=0.1, stop_at=None):
        super().__init__()
        self.workers, self.stop_at = workers, stop_at
        norm = nn.BatchNorm1d(16, momentum=momentum)
        self.body = nn.Sequential(nn.Linear(8, 16, bias=False), norm, nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(16, 1)
        self.rows_seen = SumMetric()

    def loss(self, batch):
        return (self.head(self.body(batch[0]))[:, 0] - batch[1]).square().mean()

    def note(self, batch):
        with Path(self.trainer.default_root_dir, "batches.txt").open("a") as file:
            file.write(f"{self.global_step} {batch[2].tolist()}\n")

    def training_step(self, batch, batch_idx):
        self.note(batch)
        self.rows_seen(torch.ones(len(batch[0])))
        self.log("train/loss", loss := self.loss(batch), on_epoch=True, batch_size=len(batch[0]))
        self.log("train/rows", self.rows_seen, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step == self.stop_at:
            for pid in (int(os.environ["SUPERVISOR"]), os.getpid()):  # as a scheduler does
                os.kill(pid, signal.SIGTERM)

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch) + torch.rand(()), batch_size=len(batch[0]))

    def configure_optimizers(self):
        optimizer, steps = torch.optim.Adam(self.parameters()), self.steps()
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def steps(self):
        return self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return data.DataLoader(Noisy(150), 8, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return data.DataLoader(Noisy(37, 1), 8)


class Unscheduled(Typical):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class WithHelper(Typical):
    def train_dataloader(self):
        from groundrod.runtime import loader

        return loader(Noisy(150), 8, shuffle=True, num_workers=self.workers)


class ShardedByHelper(Unscheduled):
    def train_dataloader(self):
        from groundrod.runtime import loader

        return loader(Stream(), 8, shard=True, num_workers=self.workers)


class OddBatches(Typical):
    def train_dataloader(self):
        batches = [list(range(start, start + 2 + start % 5)) for start in range(0, 49, 7)]
        return data.DataLoader(Noisy(56), batch_sampler=batches)


class OwnShuffle(Typical):
    def train_dataloader(self):
        generator = torch.Generator().manual_seed(5)
        return data.DataLoader(Noisy(60), 8, shuffle=True, drop_last=True, generator=generator)


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(40)


class EndlessSampler(Unscheduled):
    def train_dataloader(self):
        return data.DataLoader(Noisy(40), 4, sampler=Endless())


class Stream(data.IterableDataset):
    def __init__(self, count=76):
        self.rows, self.generator = rows(count), random.Random(3)

    def __iter__(self):
        for index in np.random.permutation(len(self.rows)):
            yield augmented(self.rows[index], self.generator.random())


class Streamed(Unscheduled):
    def train_dataloader(self):
        return data.DataLoader(Stream(), 8, num_workers=self.workers)


class Listed(Typical):
    def train_dataloader(self):
        return Batches(data.DataLoader(rows(44), 4))


class Batches:
    """It is no DataLoader."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(random.sample(self.batches, len(self.batches)))


class SeveralLoaders(Typical):
    def __init__(self, mode="max_size_cycle", **options):
        super().__init__(**options)
        self.mode = mode

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch["long"], batch_idx)
        return loss + (self.loss(batch["short"]) if batch["short"] else 0)

    def train_dataloader(self):
        sizes = {"long": 86, "short": 21}
        loaders = {name: data.DataLoader(Noisy(it), 8, shuffle=True) for name, it in sizes.items()}
        return CombinedLoader(loaders, self.mode)


class ByBatchNumber(Typical):
    """Its loss, and whether BatchNorm runs, depend on where in the epoch the batch is."""

    def training_step(self, batch, batch_idx):
        if batch_idx % 3 == 1:
            return self.head(batch[0].repeat(1, 2)).square().mean()
        if batch_idx == 5:
            return None
        share = batch_idx / self.trainer.num_training_batches
        return super().training_step(batch, batch_idx) * (1 + share)


class NoisyGradients(Typical):
    def on_before_optimizer_step(self, optimizer):
        for weight in self.parameters():
            weight.grad += 0.1 * torch.randn_like(weight)


class WarmsUpByHand(Unscheduled):
    """A rank without a batch must still take these steps."""

    def training_step(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = 0.001 * (1 + self.global_step)
        self.head.weight.data.clamp_(-0.2, 0.2)
        self.head.bias.requires_grad = self.global_step % 4 != 0
        return super().training_step(batch, batch_idx)


class ReadsOutputs(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.kept, self.calls = [], 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.kept.append(outputs)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.calls += 1
        module.log("rows", float(len(batch[0])), reduce_fx="sum", on_step=False, on_epoch=True)

    def on_train_epoch_end(self, trainer, module):
        assert len([it["loss"] for it in self.kept]) == self.calls


class WithCallbacks(Typical):
    def configure_callbacks(self):
        saver = callbacks.ModelCheckpoint(every_n_train_steps=1, save_top_k=1, filename="step")
        timer, rates = callbacks.Timer("00:01:00:00"), callbacks.LearningRateMonitor()
        return [ReadsOutputs(), saver, timer, rates, callbacks.EMAWeightAveraging(decay=0.9)]


class LogsLate(Typical):
    """It logs from its outputs, and a metric for each step. A copy follows BatchNorm too."""

    def __init__(self, **options):
        super().__init__(**options)
        self.mean, self.slow = MeanMetric(), copy.deepcopy(self.body).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.mean(batch[1])
        self.log("train/mean", self.mean, on_step=True, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_before_zero_grad(self, optimizer):
        self.slow[1].running_mean.lerp_(self.body[1].running_mean, 0.5)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("train/output", outputs["loss"])


class Sparse(Typical):
    """Both tables get the very same gradient."""

    def __init__(self, **options):
        super().__init__(**options)
        self.tables = nn.ModuleList(nn.Embedding(150, 8, sparse=True) for _ in range(2))

    def training_step(self, batch, batch_idx):
        x, y, number = batch
        inputs = x + self.tables[0](number) + self.tables[1](number)
        return super().training_step((inputs, y, number), batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class SizedByHand(Typical):
    def steps(self):
        trainer = self.trainer
        per_step = trainer.accumulate_grad_batches * trainer.world_size
        return trainer.max_epochs * -(-len(self.train_dataloader()) // per_step)


class SizedByBatches(Unscheduled):
    """As chemprop, it takes no heed of accumulation. Its rate is scaled by the ranks."""

    def configure_optimizers(self):
        trainer = self.trainer
        trainer.fit_loop.setup_data()
        batches = trainer.num_training_batches + 2 * len(trainer.train_dataloader)
        optimizer = torch.optim.Adam(self.parameters(), 0.005 * trainer.world_size)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda it: 1 + it / batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Averages(Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        module.average.lerp_(module.head.weight.detach(), 0.3)


class KeepsTime(Typical):
    """Its hooks change buffers with each batch, whatever the batch holds."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("average", torch.zeros(1, 16))
        self.register_buffer("clock", torch.zeros(()))

    def on_train_batch_start(self, batch, batch_idx):
        self.clock.mul_(0.9).add_(batch_idx / self.trainer.num_training_batches + self.global_step)

    def configure_callbacks(self):
        return Averages()


class GrowingSteps(Unscheduled):
    def __init__(self, factor=1, **options):
        super().__init__(**options)
        self.factor = factor

    def configure_callbacks(self):
        return callbacks.GradientAccumulationScheduler({0: self.factor, 1: 3 * self.factor})


class Lines(data.Dataset):
    """Seeks in a file that was opened once. Each line holds its own number."""

    def __init__(self):
        Path("lines.txt").write_text("".join(f"{number:4095}\n" for number in range(400)))
        self.file = Path("lines.txt").open("rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.file.seek(4096 * index)
        os.sched_yield()
        assert int(self.file.read(4096)) == index
        return torch.randn(8), torch.ones(()), index


class ReadsOpenFile(Unscheduled):
    def __init__(self, **options):
        super().__init__(**options)
        self.lines = Lines()

    def train_dataloader(self):
        return data.DataLoader(self.lines, 40, num_workers=self.workers)


# These depend on the number of devices by their nature.


class CoinPicksOptimizer(Unscheduled):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        coins = random.random() + np.random.rand() + torch.rand(1).item()
        with Path(self.trainer.default_root_dir, "noise.txt").open("a") as file:
            file.write(f"{torch.rand(2).tolist()}\n")
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers()[coins < 1.5].step()

    def configure_optimizers(self):
        return [torch.optim.SGD(it.parameters(), 0.05) for it in (self.body, self.head)]


class Gathers(Unscheduled):
    def training_step(self, batch, batch_idx):
        self.log("all", self.all_gather(batch[1].mean()).mean())
        return super().training_step(batch, batch_idx)


class SpectralNorm(Unscheduled):
    def __init__(self, **options):
        super().__init__(**options)
        nn.utils.parametrizations.spectral_norm(self.body[0], n_power_iterations=1)


class ClipsEachBatch(Unscheduled):
    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


class AveragesAndReads(KeepsTime):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.add_(len(batch[0]))


class SplitStream(Stream):
    def __init__(self, rank, ranks):
        super().__init__(64)
        self.share = slice(rank, None, ranks)

    def __iter__(self):
        return (self.rows[index] for index in range(64)[self.share])


class SplitsItself(Unscheduled):
    def train_dataloader(self):
        return data.DataLoader(SplitStream(self.global_rank, self.trainer.world_size), 8)
