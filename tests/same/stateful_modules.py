"""Training that keeps something between its batches, as written for one process."""

import time
from collections import Counter, defaultdict, deque

import numpy as np
import torch
import torchmetrics
from lightning.pytorch import Callback
from scoring_modules import Plain, table
from torch import distributed, nn
from torch.nn import functional
from torch.utils import data


class Outputs(Plain):
    def __init__(self):
        super().__init__()
        self.outputs, self.recent = [], deque(maxlen=3)

    def training_step(self, batch, batch_idx):
        self.outputs.append({"loss": (loss := self.loss(batch)), "rows": batch[2]})
        self.recent.append(loss.item())
        return loss

    def on_train_epoch_end(self):
        rows = torch.cat([it["rows"] for it in self.outputs])
        self.log("train/median", torch.stack([it["loss"] for it in self.outputs]).median())
        self.log("train/recent", sum(self.recent))
        self.file(f"rows{self.current_epoch}").write_text(str(rows.tolist()))
        self.outputs.clear()


class Counters(Plain):
    rows = 0

    def on_train_epoch_start(self):
        self.total, self.worst, self.by_kind = 0.0, 0.0, np.zeros(3)
        self.stats, self.kinds, self.seen = {"n": 0}, Counter(), set()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.rows += len(batch[0])
        self.total = self.total + loss.detach()
        self.worst = max(self.worst, loss.item())
        self.by_kind[int(batch[2][0]) % 3] += 1
        self.stats["n"] += 1
        self.stats["last"] = float(batch[2][0])
        self.kinds.update((batch[2] % 4).tolist())
        self.seen.update(batch[2].tolist())
        self.last = loss.detach()
        return loss

    def on_train_epoch_end(self):
        values = {"rows": self.rows, "total": self.total, "worst": self.worst, "latest": self.last}
        values |= {"kind": self.by_kind[1], "ones": self.kinds[1], "seen": len(self.seen)}
        self.log_dict({f"train/{k}": float(it) for k, it in (values | self.stats).items()})


class Meter:
    def __init__(self):
        self.val = self.sum = self.count = self.avg = 0

    def update(self, val, n):
        self.val = val
        self.sum += val * n
        self.count += n
        self.avg = self.sum / self.count


class Meters(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.meter, self.named, self.lists = Meter(), defaultdict(Meter), defaultdict(list)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.meter.update(outputs["loss"].item(), len(batch[0]))
        self.named["y"].update(batch[1].mean().item(), len(batch[0]))
        self.named[int(batch[2][0]) % 5].update(batch[1].max().item(), 1)
        self.lists[int(batch[2][0]) % 2].append(int(batch[2][0]))

    def on_train_epoch_end(self, trainer, module):
        module.log_dict({"train/meter": self.meter.avg, "train/named": self.named["y"].avg})
        module.log("train/by_kind", sum(it.sum for it in self.named.values()))
        module.file(f"lists{trainer.current_epoch}").write_text(str(sorted(self.lists.items())))


class MetersInACallback(Plain):
    def configure_callbacks(self):
        return Meters()


class GathersItsCount(Plain):
    def on_train_epoch_start(self):
        self.count = torch.zeros(())

    def training_step(self, batch, batch_idx):
        self.count += len(batch[0])
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("train/count", self.all_gather(self.count).sum())


class Buffers(Plain):
    def __init__(self):
        super().__init__()
        for name, size in {"uses": 3, "per_row": 42, "highest": 4, "bank": (0, 4)}.items():
            self.register_buffer(name, torch.zeros(size))

    def training_step(self, batch, batch_idx):
        self.uses.data.add_(torch.bincount(batch[2] % 3, minlength=3))
        self.per_row[batch[2]] = self(batch[0]).detach()
        self.highest = torch.maximum(self.highest, batch[0].amax(0))
        self.bank = torch.cat([self.bank, batch[0]])
        return self.loss(batch)


class BeginsLate(Plain):
    def __init__(self):
        super().__init__()
        self.late, self.spikes = [], 0

    def training_step(self, batch, batch_idx):
        if self.current_epoch and int(batch[2][0]) >= 0 and batch_idx >= 8:
            self.late.append(int(batch[2][0]))
            self.spikes += 1
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("train/spikes", float(self.spikes))
        self.file("late").write_text(str(self.late))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached = 0
        self.register_buffer("waves", torch.zeros(0), persistent=False)

    def rebuild(self, length):
        self.cached, self.waves = length, torch.arange(length).cos()

    def forward(self, length):
        if length > self.cached:
            self.rebuild(length)
        return self.waves[:length].mean()


class Harmless(Plain):
    """It has a cache, values that last for one batch, and a stopwatch."""

    def __init__(self):
        super().__init__()
        self.rotary, self.features, self.pace, self.then = Rotary(), {}, 0.0, time.time()
        self.net[1].register_forward_hook(self.keep)

    def keep(self, layer, inputs, outputs):
        if self.training:
            self.features["hidden"] = outputs

    def training_step(self, batch, batch_idx):
        self.pace, self.then = 0.9 * self.pace + time.time() - self.then, time.time()
        self.extra = 0
        loss = self.loss(batch) * (1 + 0.1 * self.rotary(1 + int(batch[2][0])))
        self.extra += self.features["hidden"].square().mean()
        return loss + self.extra


class RareTrainingMetric(Plain):
    def __init__(self):
        super().__init__()
        self.rare = torchmetrics.CatMetric()

    def training_step(self, batch, batch_idx):
        if 7 in batch[2]:
            self.rare.update(batch[1])
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("train/rare", self.rare.compute().sum())
        self.rare.reset()


class StopsInAStep(Plain):
    def __init__(self, at=4):
        super().__init__()
        self.at = at

    def training_step(self, batch, batch_idx):
        if batch_idx == self.at:
            self.trainer.should_stop = True
        return self.loss(batch)


class WarmsUp(Plain):
    warmed = 0

    def training_step(self, batch, batch_idx):
        self.warmed += 1
        return self.loss(batch) * min(1, self.warmed / 12)


class Codebook(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(3, 4))
        self.register_buffer("uses", torch.zeros(3))

    def training_step(self, batch, batch_idx):
        chosen = functional.one_hot(torch.cdist(batch[0], self.codes).argmin(1), 3).float()
        self.uses += chosen.sum(0)
        self.codes += 0.05 * (chosen.T @ batch[0] - chosen.sum(0)[:, None] * self.codes)
        return self.loss([batch[0] + chosen @ self.codes, batch[1]])


class KeepsItsCentreAlike(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        rows = torch.tensor(float(len(batch[0])))
        distributed.all_reduce(rows)
        self.total += rows
        return self.loss(batch)


class Queue(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(16, 4))
        self.place = 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) + (self(self.queue.clone()) ** 2).mean()
        self.queue[self.place : self.place + len(batch[0])] = batch[0]
        self.place = (self.place + 4) % 16
        return loss


class Recurrent(Plain):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRU(4, 4), None

    def advance(self, x):
        return self.cell(x, self.hidden)

    def training_step(self, batch, batch_idx):
        x, hidden = self.advance(batch[0])
        self.hidden = hidden.detach()
        return self.loss([x, batch[1]])


class CompiledRecurrent(Recurrent):
    def on_fit_start(self):
        self.advance = torch.compile(self.advance, backend="eager")
        self.net.compile(backend="eager")


class CentresOnce(Plain):
    def shifted(self, x):
        return x - self.centre

    def training_step(self, batch, batch_idx):
        if not hasattr(self, "centre"):
            self.centre = batch[0].mean(0)
        return self.loss([self.shifted(batch[0]), batch[1]])


class InitsFromABatch(Plain):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if self.training and not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return super().forward(x + self.shift)


class EditsOnRankZero(Plain):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            for weight in self.net[0].parameters():
                weight.data.clamp_(-0.1, 0.1)


class OwnBackward(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.loss(batch).backward()
        self.optimizers().step()


class Contrasts(Plain):
    def __init__(self, size=4):
        super().__init__()
        self.net, self.size = nn.Linear(4, 4), size
        self.warmth = nn.Parameter(torch.ones(()))

    def gathered(self, view):
        return self.all_gather(view).reshape(-1, 4)

    def loss(self, batch):
        left, right = (self.gathered(self.net(it)) for it in (batch[0], batch[0].flip(1)))
        return functional.cross_entropy(left @ right.T * self.warmth, torch.arange(len(left)))

    def train_dataloader(self):
        return data.DataLoader(table(46), self.size)


class ContrastsWithoutGradients(Contrasts):
    def gathered(self, view):
        parts = [torch.zeros_like(view) for _ in range(self.trainer.world_size)]
        distributed.all_gather(parts, view)
        return torch.cat(parts)


class SizedForOneDevice(Plain):
    def __init__(self, kind="cycle"):
        super().__init__()
        self.kind = kind

    def configure_optimizers(self):
        optimizer, made = super().configure_optimizers(), torch.optim.lr_scheduler
        steps = self.trainer.max_epochs * len(self.train_dataloader())
        if self.kind == "cycle":
            schedule = made.OneCycleLR(optimizer, 0.1, total_steps=steps)
        elif self.kind == "lambda":
            schedule = made.LambdaLR(optimizer, lambda step: 1 - step / steps)
        else:
            parts = [
                made.LinearLR(optimizer, total_iters=4),
                made.CosineAnnealingLR(optimizer, steps - 4),
            ]
            schedule = made.SequentialLR(optimizer, parts, [4])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class OtherData(Plain):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        rank = self.global_rank
        rows = table(42 + rank * (self.kind == "length"), rank * (self.kind == "file"))
        return data.DataLoader(rows, 4, num_workers=int(self.kind == "file"))

    def val_dataloader(self):
        stream = torch.Generator().manual_seed(self.global_rank * (self.kind == "split"))
        return data.DataLoader(data.random_split(table(40), [25, 15], stream)[0], 4)


class Unseeded(data.TensorDataset):
    def __getitem__(self, index):
        x, *rest = super().__getitem__(index)
        return x + np.random.Generator(np.random.PCG64()).random(), *rest


class AugmentsWithoutASeed(Plain):
    def train_dataloader(self):
        return data.DataLoader(Unseeded(*table(42).tensors), 4)
