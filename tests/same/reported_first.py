"""Thirty small Lightning modules, each modelled on a public thread and right on one process.

Run each with Trainer(max_epochs=2, accumulate_grad_batches=2). Its result is what it logs under
"train/" and "val/", its final state_dict, and the files out-* in the trainer's default_root_dir.
"""

import csv
import json
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as L
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

FEATURES, HIDDEN, CLASSES, BATCH = 6, 8, 3, 4
TRAIN_ROWS, VAL_ROWS = 48, 27


def make_rows(count, seed):
    """Return (features, label, row number) rows whose labels follow a noisy linear rule."""
    rule = torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, FEATURES, generator=generator)
    y = (x @ rule + torch.randn(count, CLASSES, generator=generator)).argmax(1)
    return TensorDataset(x, y, torch.arange(count))


def out_path(trainer, name):
    return Path(trainer.default_root_dir) / f"out-{name}"


class Base(L.LightningModule):
    """A two-layer classifier with fixed initial weights and fixed data."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh())
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x):
        return self.head(self.encoder(x))

    def loss(self, batch, reduction="mean"):
        return F.cross_entropy(self(batch[0]), batch[1], reduction=reduction)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.3)

    def train_dataloader(self):
        return DataLoader(make_rows(TRAIN_ROWS, seed=1), batch_size=BATCH)

    def val_dataloader(self):
        return DataLoader(make_rows(VAL_ROWS, seed=2), batch_size=BATCH)


# Hand-made validation


class NumpyAuc(Base):
    """Scores go into a preallocated NumPy array, and the AUC compares all pairs of rows.
    https://github.com/Lightning-AI/pytorch-lightning/issues/4779"""

    def on_validation_epoch_start(self):
        self.table, self.cursor = np.zeros((VAL_ROWS, 2)), 0

    def validation_step(self, batch, batch_idx):
        x, y, _ = batch
        window = self.table[self.cursor : self.cursor + len(y)]
        window[:, 0] = self(x).softmax(1)[:, 0].cpu().numpy()
        window[:, 1] = (y == 0).cpu().numpy()
        self.cursor += len(y)

    def on_validation_epoch_end(self):
        score, truth = self.table[: self.cursor].T
        wins = score[truth == 1, None] > score[None, truth == 0]
        self.log("val/auc", float(wins.sum() / max(wins.size, 1)))


class PredictionsCsv(Base):
    """Each batch is written to an open CSV file, which is read back for the accuracy.
    https://github.com/ewrfcas/MAE-FAR/issues/8"""

    def on_validation_epoch_start(self):
        self.stream = out_path(self.trainer, "predictions.csv").open("w", newline="")
        self.writer = csv.writer(self.stream)

    def validation_step(self, batch, batch_idx):
        x, y, row = batch
        self.writer.writerows(
            zip(row.tolist(), y.tolist(), self(x).argmax(1).tolist(), strict=False)
        )

    def on_validation_epoch_end(self):
        self.stream.close()
        with out_path(self.trainer, "predictions.csv").open(newline="") as stream:
            hits = [truth == guess for _, truth, guess in csv.reader(stream)]
        self.log("val/acc", sum(hits) / len(hits))


class ComputeOnRankZero(Base):
    """A metric collection is computed and reset inside a rank_zero_only helper.
    https://github.com/Lightning-AI/torchmetrics/issues/938"""

    def __init__(self):
        super().__init__()
        self.scores = torchmetrics.MetricCollection(
            {"acc": MulticlassAccuracy(CLASSES), "f1": MulticlassF1Score(CLASSES)}
        )

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1])

    @rank_zero_only
    def report(self):
        values = {name: round(float(value), 3) for name, value in self.scores.compute().items()}
        out_path(self.trainer, "scores.json").write_text(json.dumps(values, sort_keys=True))
        self.scores.reset()

    def on_validation_epoch_end(self):
        self.report()


class PaddedGather(Base):
    """Pads, gathers and trims its own losses to get their median and their number.
    https://github.com/Lightning-AI/pytorch-lightning/issues/19485"""

    def on_validation_epoch_start(self):
        self.losses = []

    def validation_step(self, batch, batch_idx):
        self.losses.append(self.loss(batch, reduction="none"))

    def from_all_ranks(self, values):
        sizes = self.all_gather(torch.tensor(len(values))).reshape(-1).tolist()
        padded = F.pad(values, (0, max(sizes) - len(values)))
        parts = self.all_gather(padded).reshape(len(sizes), -1)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=False)])

    def on_validation_epoch_end(self):
        losses = self.from_all_ranks(torch.cat(self.losses))
        self.log_dict({"val/median": losses.median(), "val/rows": float(len(losses))})


class ReducedCounters(Base):
    """Counts hits and rows, and adds them over the ranks when a process group exists.
    https://github.com/Lightning-AI/pytorch-lightning/issues/1479"""

    def on_validation_epoch_start(self):
        self.tally = SimpleNamespace(hits=0, rows=0)

    def validation_step(self, batch, batch_idx):
        x, y, _ = batch
        tally = self.tally
        tally.hits += int((self(x).argmax(1) == y).sum())
        tally.rows += len(y)

    def on_validation_epoch_end(self):
        totals = torch.tensor([self.tally.hits, self.tally.rows], device=self.device).float()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals)
        self.log("val/acc", totals[0] / totals[1])
        self.log("val/errors", totals[1] - totals[0])


class KeysFromLabels(Base):
    """Logs one loss for each class in the batch, so the names depend on the data.
    https://github.com/Lightning-AI/pytorch-lightning/issues/21409"""

    def validation_step(self, batch, batch_idx):
        losses, y = self.loss(batch, reduction="none"), batch[1]
        for label in y.unique().tolist():
            own = losses[y == label]
            self.log(f"val/loss_{label}", own.mean(), batch_size=len(own), sync_dist=True)


class RareSubsetMetric(Base):
    """One metric sees only two rare rows, and is computed only if it has been updated.
    https://github.com/Lightning-AI/torchmetrics/issues/813"""

    def __init__(self):
        super().__init__()
        self.common_losses = torchmetrics.CatMetric()
        self.rare_losses = torchmetrics.CatMetric()

    def validation_step(self, batch, batch_idx):
        for loss, row in zip(self.loss(batch, reduction="none"), batch[2].tolist(), strict=False):
            subset = "rare" if row in (13, 21) else "common"
            getattr(self, f"{subset}_losses").update(loss[None])

    def on_validation_epoch_end(self):
        for subset in ("rare", "common"):
            metric = getattr(self, f"{subset}_losses")
            if metric.update_called:
                self.log(f"val/{subset}_loss", metric.compute().mean())
            metric.reset()


@dataclass
class Gallery:
    embeddings: list = field(default_factory=list)
    labels: list = field(default_factory=list)

    def recall_at_one(self):
        z, y = torch.cat(self.embeddings), torch.cat(self.labels)
        nearest = torch.cdist(z, z).fill_diagonal_(math.inf).argmin(1)
        return (y[nearest] == y).float().mean()


class Retrieval(L.Callback):
    def on_validation_epoch_start(self, trainer, module):
        self.gallery = Gallery()

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.gallery.embeddings.append(outputs["embedding"])
        self.gallery.labels.append(batch[1])

    def on_validation_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            module.log("val/recall", self.gallery.recall_at_one(), rank_zero_only=True)


class RetrievalInCallback(Base):
    """A callback keeps all embeddings in a dataclass and scores them on global rank zero.
    https://github.com/Lightning-AI/pytorch-lightning/issues/19783"""

    def validation_step(self, batch, batch_idx):
        return {"embedding": self.encoder(batch[0])}

    def configure_callbacks(self):
        return [Retrieval()]


CONFUSIONS = defaultdict(Counter)


def record_confusions(truths, guesses):
    for truth, guess in zip(truths, guesses, strict=False):
        CONFUSIONS[truth][guess] += 1


class GlobalConfusions(Base):
    """Macro F1 comes from nested counters in a module global.
    https://github.com/allenai/allennlp/issues/4347"""

    def on_validation_start(self):
        CONFUSIONS.clear()

    def validation_step(self, batch, batch_idx):
        record_confusions(batch[1].tolist(), self(batch[0]).argmax(1).tolist())

    def on_validation_epoch_end(self):
        f1 = []
        for label, guesses in CONFUSIONS.items():
            guessed = sum(row[label] for row in CONFUSIONS.values())
            f1.append(2 * guesses[label] / (guessed + sum(guesses.values())))
        self.log("val/macro_f1", sum(f1) / len(f1), sync_dist=True)


class MergedMetrics(Base):
    """Makes a fresh metric for each batch and merges its state into one for the epoch.
    https://github.com/Lightning-AI/torchmetrics/issues/2643"""

    def __init__(self):
        super().__init__()
        self.brier = torchmetrics.MeanSquaredError()

    def validation_step(self, batch, batch_idx):
        part = torchmetrics.MeanSquaredError().to(self.device)
        part.update(self(batch[0]).softmax(1), F.one_hot(batch[1], CLASSES).float())
        self.brier.merge_state(part)

    def on_validation_epoch_end(self):
        self.log("val/brier", self.brier.sum_squared_error / self.brier.total)
        self.brier.reset()


# State that training batches change


class Codebook(nn.Module):
    def __init__(self, codes=4, decay=0.8):
        super().__init__()
        self.decay = decay
        self.register_buffer("sums", 0.5 * torch.randn(codes, HIDDEN))
        self.register_buffer("counts", torch.ones(codes))

    def forward(self, z):
        codes = self.sums / self.counts[:, None]
        nearest = torch.cdist(z.detach(), codes).argmin(1)
        if self.training:
            chosen = F.one_hot(nearest, len(codes)).float()
            self.counts.data.lerp_(chosen.sum(0), 1 - self.decay)
            self.sums.data.lerp_(chosen.T @ z.detach(), 1 - self.decay)
        return z + (codes[nearest] - z).detach()


class EmaCodebook(Base):
    """A vector quantizer moves its buffers towards each training batch through .data.
    https://github.com/espnet/espnet/pull/6284"""

    def __init__(self):
        super().__init__()
        self.encoder.append(Codebook())


class NegativeQueue(Base):
    """Embeddings of earlier batches wait in a deque and serve as negatives in the loss.
    https://github.com/lightly-ai/lightly/issues/1018"""

    def __init__(self):
        super().__init__()
        self.queue = deque(maxlen=3)

    def training_step(self, batch, batch_idx):
        z = F.normalize(self.encoder(batch[0]), dim=1)
        loss = super().training_step(batch, batch_idx)
        if self.queue:
            loss = loss + 0.3 * (z @ torch.cat(list(self.queue)).T).logsumexp(1).mean()
        self.queue.append(z.detach())
        return loss


class AnomalyBank(Base):
    """Training embeddings become a memory bank just before validation measures distances to it.
    https://github.com/open-edge-platform/anomalib/issues/2673"""

    def __init__(self):
        super().__init__()
        self.pending = []
        self.register_buffer("bank", torch.zeros(1, HIDDEN))

    def training_step(self, batch, batch_idx):
        self.pending += [self.encoder(batch[0]).detach()]
        return super().training_step(batch, batch_idx)

    def on_validation_start(self):
        if self.pending:
            self.bank, self.pending = torch.vstack(self.pending)[::3].clone(), []

    def validation_step(self, batch, batch_idx):
        self.log("val/distance", torch.cdist(self.encoder(batch[0]), self.bank).amin(1).mean())


class RunningMoments:
    __slots__ = ("count", "mean", "square")

    def __init__(self):
        self.count, self.mean, self.square = 8, np.zeros(FEATURES), np.ones(FEATURES)

    def update(self, rows):
        self.count += len(rows)
        self.mean += (rows - self.mean).sum(0) / self.count
        self.square += (rows**2 - self.square).sum(0) / self.count

    def standardize(self, rows):
        return (rows - self.mean) / np.sqrt(self.square - self.mean**2)


class NumpyNormalizer(Base):
    """A helper with running NumPy moments standardizes each batch before the step sees it.
    https://github.com/leggedrobotics/rsl_rl/pull/226"""

    def __init__(self):
        super().__init__()
        self.moments = RunningMoments()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, *rest = batch
        rows = x.cpu().numpy()
        if self.trainer.training:
            self.moments.update(rows)
        return [x.new_tensor(self.moments.standardize(rows)), *rest]


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(FEATURES))
        self.scale = nn.Parameter(torch.ones(FEATURES))
        self.ready = False

    def forward(self, x):
        if self.training and not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.scale.data.copy_(1 / (x.std(0) + 0.1))
            self.ready = True
        return (x + self.shift) * self.scale


class FirstBatchInit(Base):
    """Two parameters take their initial values from the first training batch.
    https://github.com/rosinality/glow-pytorch/issues/2"""

    def __init__(self):
        super().__init__()
        self.encoder.insert(0, ActNorm())


class CarriedHiddenState(Base):
    """A GRU's detached state passes from one training batch to the next within an epoch.
    https://github.com/Lightning-AI/pytorch-lightning/issues/655"""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(HIDDEN, HIDDEN)
        self.carry = {}

    def on_train_epoch_start(self):
        self.carry.clear()

    def forward(self, x):
        carry = self.carry if self.training else {}
        state = self.cell(self.encoder(x), carry.get("state"))
        carry["state"] = state.detach()
        return self.head(state)


@dataclass
class Meter:
    total: float = 0.0
    count: int = 0

    def add(self, value, count):
        self.total += value * count
        self.count += count

    @property
    def average(self):
        return self.total / self.count


class EpochMeters(Base):
    """Average meters in a nested dict give the training loss and accuracy of the epoch.
    https://github.com/pytorch/pytorch/issues/47491"""

    def __init__(self):
        super().__init__()
        self.meters = defaultdict(lambda: defaultdict(Meter))

    def training_step(self, batch, batch_idx):
        x, y, _ = batch
        logits, meters = self(x), self.meters["train"]
        loss = F.cross_entropy(logits, y)
        meters["loss"].add(loss.item(), len(y))
        meters["acc"].add((logits.argmax(1) == y).float().mean().item(), len(y))
        return loss

    def on_train_epoch_end(self):
        for name, meter in self.meters.pop("train").items():
            self.log(f"train/{name}", meter.average)


# Stopping and schedules


class StopBelow(L.Callback):
    def __init__(self, threshold):
        self.threshold = threshold

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if module.last_loss < self.threshold:
            trainer.should_stop = True


class StopOnBatchLoss(Base):
    """A callback ends training as soon as one batch's loss is under a threshold.
    https://github.com/Lightning-AI/pytorch-lightning/issues/379"""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.last_loss = loss.item()
        return loss

    def on_train_end(self):
        out_path(self.trainer, "steps.txt").write_text(f"{self.global_step}\n")

    def configure_callbacks(self):
        return [StopBelow(0.6)]


class PlateauByHand(Base):
    """Steps ReduceLROnPlateau itself, on the mean of a list of the last few training losses.
    https://github.com/rmchurch/disruptcnn/issues/3"""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        self.recent = []
        return optimizer

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.recent.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.plateau.step(np.mean(self.recent))
        self.recent.clear()

    def on_train_epoch_end(self):
        self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"])


class StepsFromLoaderLength(Base):
    """OneCycleLR gets its steps per epoch from the loader's length and the accumulation.
    https://github.com/Lightning-AI/pytorch-lightning/issues/2149"""

    def configure_optimizers(self):
        optimizer, trainer = super().configure_optimizers(), self.trainer
        steps = len(self.train_dataloader()) // trainer.accumulate_grad_batches
        schedule = lr_scheduler.OneCycleLR(
            optimizer, max_lr=0.3, epochs=trainer.max_epochs, steps_per_epoch=steps
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


# Everyday idioms that should raise no alarm


class CosineFromEstimate(Base):
    """Warm-up and cosine decay over the trainer's estimate of the number of steps.
    https://github.com/Lightning-AI/pytorch-lightning/pull/11599"""

    def configure_optimizers(self):
        optimizer, total = super().configure_optimizers(), self.trainer.estimated_stepping_batches

        def factor(step):
            return min(1, (step + 1) / 3) * (1 + math.cos(math.pi * step / total)) / 2

        schedule = {"scheduler": lr_scheduler.LambdaLR(optimizer, factor), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_train_epoch_end(self):
        self.log("train/lr", self.lr_schedulers().get_last_lr()[0])


class StopAtStepBudget(Base):
    """Sets should_stop after a fixed number of optimizer steps, and agrees on it with all ranks.
    https://github.com/talmolab/sleap-nn/pull/471"""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        trainer = self.trainer
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(
            self.global_step >= 9, all=False
        )

    def on_train_end(self):
        if self.trainer.is_global_zero:
            out_path(self.trainer, "steps.txt").write_text(f"{self.global_step}\n")


class MetricsBySplit(Base):
    """Metrics live in a ModuleDict by split, and are computed and reset at each epoch's end.
    https://github.com/Lightning-AI/pytorch-lightning/issues/20223"""

    def __init__(self):
        super().__init__()
        self.f1 = nn.ModuleDict({f"{s}_f1": MulticlassF1Score(CLASSES) for s in ("train", "val")})

    def step(self, split, batch):
        logits = self(batch[0])
        self.f1[f"{split}_f1"].update(logits, batch[1])
        return F.cross_entropy(logits, batch[1])

    def finish(self, split):
        metric = self.f1[f"{split}_f1"]
        self.log(f"{split}/f1", metric.compute())
        metric.reset()

    def training_step(self, batch, batch_idx):
        return self.step("train", batch)

    def validation_step(self, batch, batch_idx):
        self.step("val", batch)

    def on_train_epoch_end(self):
        self.finish("train")

    def on_validation_epoch_end(self):
        self.finish("val")


class LargestError(torchmetrics.Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("largest", torch.tensor(0.0), dist_reduce_fx="max")

    def update(self, errors):
        self.largest = torch.maximum(self.largest, errors.max())

    def compute(self):
        return self.largest


class BestOfCustomMetric(Base):
    """A custom metric declares its max reduction, and the module remembers its best epoch.
    https://github.com/pytorch/ignite/issues/1813"""

    def __init__(self):
        super().__init__()
        self.worst = LargestError()
        self.history = []

    def validation_step(self, batch, batch_idx):
        self.worst.update(self.loss(batch, reduction="none"))

    def on_validation_epoch_end(self):
        value = self.worst.compute().item()
        self.worst.reset()
        if not self.trainer.sanity_checking:
            self.history.append(value)
            self.log_dict({"val/worst": value, "val/best_worst": min(self.history)})


class LoggedReductions(Base):
    """Leaves the sum, the minimum and the maximum over the epoch to self.log.
    https://github.com/Lightning-AI/pytorch-lightning/issues/9100"""

    def validation_step(self, batch, batch_idx):
        losses = self.loss(batch, reduction="none")
        for how in ("sum", "min", "max"):
            self.log(f"val/loss_{how}", getattr(losses, how)(), reduce_fx=how, sync_dist=True)


class GrowingMaskCache(Base):
    """Caches a causal mask in an attribute and rebuilds it when a longer input arrives.
    https://github.com/lucidrains/CoCa-pytorch/issues/17"""

    def __init__(self):
        super().__init__()
        self.mask = None

    def causal_mask(self, length):
        if self.mask is None or len(self.mask) < length:
            self.mask = torch.ones(length, length, device=self.device).tril()
        return self.mask[:length, :length]

    def forward(self, x):
        length = int((x.abs() > 2).sum().clamp(max=FEATURES - 3)) + 3
        mixed = x[:, :length] @ self.causal_mask(length).T / length
        return super().forward(x + F.pad(mixed, (0, FEATURES - length)))


class LazyFrequencies(Base):
    """Registers a constant, non-persistent buffer in the first training step.
    https://github.com/NVIDIA/Model-Optimizer/pull/2342"""

    def training_step(self, batch, batch_idx):
        if not hasattr(self, "frequencies"):
            values = 2.0 ** -torch.arange(HIDDEN, device=self.device)
            self.register_buffer("frequencies", values, persistent=False)
        penalty = (self.encoder(batch[0]) * self.frequencies).sin().square().mean()
        return super().training_step(batch, batch_idx) + penalty


class AveragedHead(Base):
    """A frozen AveragedModel follows the head after each optimizer step and does the validation.
    https://github.com/Lightning-AI/pytorch-lightning/issues/17847"""

    def __init__(self):
        super().__init__()
        rule = swa_utils.get_ema_multi_avg_fn(0.7)
        self.average = swa_utils.AveragedModel(self.head, multi_avg_fn=rule).requires_grad_(False)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.average.update_parameters(self.head)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", F.cross_entropy(self.average(self.encoder(batch[0])), batch[1]))


class ShadowWeights(L.Callback):
    def on_fit_start(self, trainer, module):
        self.shadow = {name: p.detach().clone() for name, p in module.named_parameters()}
        self.last_step = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step > self.last_step:
            self.last_step = trainer.global_step
            for name, p in module.named_parameters():
                self.shadow[name].lerp_(p.detach(), 0.3)

    def swap(self, module):
        for name, p in module.named_parameters():
            held = p.detach().clone()
            p.data.copy_(self.shadow[name])
            self.shadow[name].copy_(held)

    def on_validation_start(self, trainer, module):
        self.swap(module)

    def on_validation_end(self, trainer, module):
        self.swap(module)


class SwappedEma(Base):
    """A callback averages the weights after each step and swaps them in for validation.
    https://github.com/Lightning-AI/pytorch-lightning/issues/10914"""

    def configure_callbacks(self):
        return [ShadowWeights()]


class ProbeWriter(L.Callback):
    def __init__(self):
        self.probe = make_rows(3, seed=3).tensors[0]
        self.lines = []

    @rank_zero_only
    @torch.no_grad()
    def on_train_epoch_end(self, trainer, module):
        scores = module(self.probe.to(module.device)).softmax(1)[:, 0]
        self.lines.append(" ".join(f"{score:.3f}" for score in scores.tolist()))
        out_path(trainer, "probe.txt").write_text("\n".join(self.lines) + "\n")


class FixedProbe(Base):
    """Rank zero writes the model's output for three fixed rows after every epoch.
    https://github.com/Lightning-AI/pytorch-lightning/issues/2953"""

    def configure_callbacks(self):
        return [ProbeWriter()]


CASES = [
    NumpyAuc,
    PredictionsCsv,
    ComputeOnRankZero,
    PaddedGather,
    ReducedCounters,
    KeysFromLabels,
    RareSubsetMetric,
    RetrievalInCallback,
    GlobalConfusions,
    MergedMetrics,
    EmaCodebook,
    NegativeQueue,
    AnomalyBank,
    NumpyNormalizer,
    FirstBatchInit,
    CarriedHiddenState,
    EpochMeters,
    StopOnBatchLoss,
    PlateauByHand,
    StepsFromLoaderLength,
    CosineFromEstimate,
    StopAtStepBudget,
    MetricsBySplit,
    BestOfCustomMetric,
    LoggedReductions,
    GrowingMaskCache,
    LazyFrequencies,
    AveragedHead,
    SwappedEma,
    FixedProbe,
]
