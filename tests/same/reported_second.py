"""A second set of thirty Lightning modules, modelled on public threads and right on one process.

Run each with Trainer(max_epochs=2, accumulate_grad_batches=2). Its result is what it logs under
"train/" and "val/", its final state_dict, and the files out-* in the trainer's default_root_dir.
"""

import heapq
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping
from torch import nn
from torch.ao.quantization import MovingAverageMinMaxObserver
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAUROC, MulticlassRecall

FEATURES, HIDDEN, CLASSES, BATCH = 5, 8, 3, 4
TRAIN_ROWS, VAL_ROWS = 40, 25


def make_rows(count, seed):
    """Return (features, label, row number) rows scattered around one centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(7))
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (count,), generator=generator)
    x = centres[y] + 1.5 * torch.randn(count, FEATURES, generator=generator)
    return TensorDataset(x, y, torch.arange(count))


def write_out(trainer, name, lines):
    path = Path(trainer.default_root_dir) / f"out-{name}"
    path.write_text("".join(f"{line}\n" for line in lines))


class Base(L.LightningModule):
    """A two-layer classifier with fixed initial weights and fixed data."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh())
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch, **options):
        return F.cross_entropy(self(batch[0]), batch[1], **options)

    def logged(self, loss):
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.logged(self.loss(batch))

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.2)

    def train_dataloader(self):
        return DataLoader(make_rows(TRAIN_ROWS, seed=11), batch_size=BATCH)

    def val_dataloader(self):
        return DataLoader(make_rows(VAL_ROWS, seed=12), batch_size=BATCH)


# Hand-made validation


class VideoScores(Base):
    """Rows are clips, five to a video, and a video is scored by its worst clip.
    https://github.com/Lightning-AI/pytorch-lightning/issues/243"""

    def __init__(self):
        super().__init__()
        self.results = {"val": {"videos": defaultdict(list)}}

    def validation_step(self, batch, batch_idx):
        videos = self.results["val"]["videos"]
        for row, loss in zip(
            batch[2].tolist(), self.loss(batch, reduction="none").tolist(), strict=False
        ):
            videos[f"video{row // 5}"].append(loss)

    def on_validation_epoch_end(self):
        videos = self.results["val"]["videos"]
        self.log("val/worst_clip", statistics.fmean(map(max, videos.values())), sync_dist=True)
        videos.clear()


class ShardWriter(L.Callback):
    def on_validation_start(self, trainer, module):
        self.folder = Path(trainer.default_root_dir) / "shards"
        self.folder.mkdir(exist_ok=True)
        self.records = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.records += zip(batch[2].tolist(), outputs["confidence"].tolist(), strict=False)

    def on_validation_end(self, trainer, module):
        (self.folder / f"{trainer.global_rank}.json").write_text(json.dumps(self.records))
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            shards = [self.folder / f"{rank}.json" for rank in range(trainer.world_size)]
            merged = sorted(chain.from_iterable(json.loads(s.read_text()) for s in shards))
            write_out(trainer, "merged.txt", (f"{row} {value:.3f}" for row, value in merged))
        trainer.strategy.barrier()


class MergedShards(Base):
    """Every rank writes a file of predictions, and rank zero merges them after a barrier.
    https://github.com/mmcdermott/MEDS_EIC_AR/issues/146"""

    def validation_step(self, batch, batch_idx):
        return {"confidence": self(batch[0]).softmax(1).amax(1)}

    def configure_callbacks(self):
        return [ShardWriter()]


@dataclass(frozen=True)
class Prediction:
    truth: int
    guess: int


class GatheredRecords(Base):
    """Gathers a list of dataclass records when there are several ranks, and counts the errors.
    https://github.com/weecology/DeepForest/pull/1290"""

    def on_validation_epoch_start(self):
        self.predictions = []

    def validation_step(self, batch, batch_idx):
        x, y, _ = batch
        self.predictions.extend(map(Prediction, y.tolist(), self(x).argmax(1).tolist()))

    def on_validation_epoch_end(self):
        records = self.predictions
        if self.trainer.world_size > 1:
            parts = [None] * self.trainer.world_size
            dist.all_gather_object(parts, records)
            records = list(chain(*parts))
        errors = sum(record.truth != record.guess for record in records)
        self.log_dict({"val/errors": float(errors), "val/error_rate": errors / len(records)})


class GatherEveryStep(Base):
    """Gathers in each step, interleaves the ranks, and cuts the result to the dataset's length.
    https://github.com/huggingface/accelerate/issues/125"""

    def on_validation_epoch_start(self):
        self.seen = torch.empty(0, device=self.device)

    def validation_step(self, batch, batch_idx):
        losses = self.loss(batch, reduction="none")
        everyone = self.all_gather(losses).reshape(-1, len(losses))
        self.seen = torch.cat([self.seen, everyone.T.flatten()])

    def on_validation_epoch_end(self):
        losses = self.seen[: len(self.trainer.val_dataloaders.dataset)]
        self.log_dict({"val/loss": losses.mean(), "val/q90": losses.quantile(0.9)})


class Spread(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("values", default=[], dist_reduce_fx="cat")

    def update(self, values):
        self.values.append(values)

    def compute(self):
        return torch.cat(self.values).std()


class ListStateMetric(Base):
    """A custom metric expects its state to be a list still when compute runs.
    https://github.com/chemprop/chemprop/pull/1131"""

    def __init__(self):
        super().__init__()
        self.spread = Spread()

    def validation_step(self, batch, batch_idx):
        self.spread.update(self.loss(batch, reduction="none"))
        self.log("val/spread", self.spread)


class SyncSwitchedOff(Base):
    """An AUROC has sync_on_compute=False, left over from working around a hang.
    https://github.com/Lightning-AI/torchmetrics/issues/3199"""

    def setup(self, stage):
        self.val_auroc = MulticlassAUROC(CLASSES, sync_on_compute=False)

    def validation_step(self, batch, batch_idx):
        self.val_auroc.update(self(batch[0]).softmax(1), batch[1])

    def on_validation_epoch_end(self):
        self.log("val/auroc", self.val_auroc.compute().item())
        self.val_auroc.reset()


class OverlapInBuffers(Base):
    """Intersections and unions add up in registered buffers, which are looked up by name.
    https://github.com/Lightning-AI/pytorch-lightning/issues/3728"""

    PARTS = {"intersection": torch.logical_and, "union": torch.logical_or}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        for name in self.PARTS:
            self.register_buffer(name, torch.zeros(CLASSES), persistent=False)

    def validation_step(self, batch, batch_idx):
        guess = F.one_hot(self(batch[0]).argmax(1), CLASSES)
        truth = F.one_hot(batch[1], CLASSES)
        for name, combine in self.PARTS.items():
            getattr(self, name).add_(combine(guess, truth).sum(0))

    def on_validation_epoch_end(self):
        self.log("val/miou", (self.intersection / self.union.clamp(min=1)).mean())
        for name in self.PARTS:
            getattr(self, name).zero_()


class SubmissionInOrder(Base):
    """A string grows by one line for each row, whose number is worked out from batch_idx.
    https://github.com/huggingface/transformers/issues/3944"""

    def on_validation_start(self):
        self.submission = "id,label"

    def validation_step(self, batch, batch_idx):
        labels = self(batch[0]).argmax(1).tolist()
        for number, label in enumerate(labels, start=batch_idx * BATCH):
            self.submission += f"\n{number},{label}"

    def on_validation_end(self):
        if self.global_rank == 0 and not self.trainer.sanity_checking:
            write_out(self.trainer, f"submission-{self.current_epoch}.csv", [self.submission])


class TunedThreshold(Base):
    """The threshold with the best F1 over all validation rows is kept in a buffer.
    https://github.com/Lightning-AI/pytorch-lightning/issues/7697"""

    def __init__(self):
        super().__init__()
        self.register_buffer("threshold", torch.tensor(0.5))
        self.chunks = []

    def validation_step(self, batch, batch_idx):
        pairs = self(batch[0]).softmax(1)[:, 0], (batch[1] == 0).float()
        self.chunks.append(torch.stack(pairs, 1).cpu().numpy())

    def on_validation_epoch_end(self):
        chunks, self.chunks = self.chunks, []
        if self.trainer.sanity_checking:
            return
        score, truth = np.concatenate(chunks).T
        order = np.argsort(-score)
        f1 = 2 * truth[order].cumsum() / (np.arange(1, len(order) + 1) + truth.sum())
        self.threshold.fill_(float(score[order][f1.argmax()]))
        self.log("val/best_f1", float(f1.max()))


def top_keeper(size):
    """Return two functions: one offers an item, the other hands out the largest and forgets."""
    heap = []

    def offer(item):
        (heapq.heappush if len(heap) < size else heapq.heappushpop)(heap, item)

    def drain():
        return [heapq.heappop(heap) for _ in range(len(heap))]

    return offer, drain


class HardestRows(Base):
    """A heap inside a closure keeps the five rows with the highest loss, for a report.
    https://github.com/Lightning-AI/pytorch-lightning/issues/2424"""

    def on_fit_start(self):
        self.offer, self.drain = top_keeper(5)

    def validation_step(self, batch, batch_idx):
        losses = self.loss(batch, reduction="none")
        for item in zip(losses.tolist(), batch[2].tolist(), strict=False):
            self.offer(item)
        self.log("val/loss", losses.mean())

    def on_validation_epoch_end(self):
        lines = [f"{row} {loss:.3f}" for loss, row in self.drain()]
        if self.trainer.is_global_zero:
            write_out(self.trainer, "hardest.txt", lines)


# State that training batches change


class InstanceBank(Base):
    """Each training row has a slot in a memory bank, and must recognize its own slot.
    https://github.com/zhirongw/lemniscate.pytorch/issues/19"""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", F.normalize(torch.randn(TRAIN_ROWS, HIDDEN)))

    def training_step(self, batch, batch_idx):
        x, _, row = batch
        z = F.normalize(self.backbone(x))
        loss = self.loss(batch) + 0.2 * F.cross_entropy(z @ self.bank.T, row)
        return {"loss": self.logged(loss), "z": z.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        row = batch[2]
        self.bank[row] = F.normalize(self.bank[row] + outputs["z"])


class ObservedRange(Base):
    """A quantization observer tracks the range of the logits while the model trains.
    https://github.com/pytorch/pytorch/issues/85627"""

    def __init__(self):
        super().__init__()
        self.observer = MovingAverageMinMaxObserver(averaging_constant=0.2)

    def forward(self, x):
        logits = super().forward(x)
        return self.observer(logits) if self.training else logits

    def on_train_epoch_end(self):
        self.log("train/range", self.observer.max_val - self.observer.min_val)


class BalancedExperts(Base):
    """Counts the rows sent to each expert, and nudges a routing bias at each optimizer step.
    https://github.com/pytorch/torchtitan/pull/1114"""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(FEATURES, 3)
        self.experts = nn.Parameter(0.3 * torch.randn(3, HIDDEN))
        self.register_buffer("expert_bias", torch.zeros(3))
        self.load = torch.zeros(3)

    def forward(self, x):
        gates = self.router(x).softmax(1)
        chosen = F.one_hot((gates + self.expert_bias).argmax(1), 3)
        if self.training:
            self.load += chosen.sum(0).cpu()
        return self.head(self.backbone(x) + (gates * chosen) @ self.experts)

    def on_before_optimizer_step(self, optimizer):
        self.expert_bias += 0.02 * (self.load.mean() - self.load).sign().to(self.device)
        self.load.zero_()


DOMAIN_LOSSES = {}


class DomainWeights(Base):
    """A module global sums the loss of each domain, and rank zero reweights them every epoch.
    https://github.com/sangmichaelxie/doremi/issues/8"""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.ones(CLASSES))

    def on_train_epoch_start(self):
        DOMAIN_LOSSES.update(dict.fromkeys(range(CLASSES), 0.0))

    def training_step(self, batch, batch_idx):
        losses = self.loss(batch, reduction="none")
        for domain, loss in zip(batch[1].tolist(), losses.tolist(), strict=False):
            DOMAIN_LOSSES[domain] += loss
        return self.logged((losses * self.weights[batch[1]]).mean())

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            totals = torch.tensor(list(DOMAIN_LOSSES.values()))
            self.weights.copy_(totals / totals.mean())


class ActivationPruner(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        self.activity = 0
        self.handle = module.backbone.register_forward_hook(self.record)

    def record(self, layer, inputs, output):
        if layer.training:
            self.activity = self.activity + output.detach().abs().sum(0)

    def on_train_epoch_end(self, trainer, module):
        self.handle.remove()
        weakest, unit = self.activity.masked_fill(module.mask == 0, torch.inf).min(0)
        module.mask[unit] = 0
        module.log("train/pruned_activity", weakest)


class PrunedByActivity(Base):
    """A forward hook adds up activations, and the quietest unit is masked after each epoch.
    https://github.com/microsoft/nni/pull/5242"""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(HIDDEN))

    def forward(self, x):
        return self.head(self.backbone(x) * self.mask)

    def configure_callbacks(self):
        return [ActivationPruner()]


@dataclass
class SpikeDetector:
    factor: float = 1.2
    history: list = field(default_factory=list)

    def __call__(self, value):
        recent = self.history[-4:]
        self.history.append(value)
        return len(recent) == 4 and value > self.factor * statistics.median(recent)


class MutedSpikes(Base):
    """A batch whose loss is well above the recent median contributes no gradient.
    https://github.com/ecmwf/WeatherGenerator/issues/2724"""

    def __init__(self):
        super().__init__()
        self.is_spike = SpikeDetector()

    def training_step(self, batch, batch_idx):
        loss = self.logged(self.loss(batch))
        spike = self.is_spike(loss.item())
        self.log("train/spikes", float(spike), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss * 0 if spike else loss


class SpectralHead(Base):
    """Spectral normalization advances its buffers by one power iteration in each forward pass.
    https://github.com/pytorch/pytorch/issues/8160"""

    def __init__(self):
        super().__init__()
        self.head = nn.utils.spectral_norm(self.head)


# Stopping and schedules


class TokenBudget(Base):
    """Counts the tokens that are not padding, and stops once a budget is spent.
    https://github.com/InternLM/xtuner/pull/1326"""

    consumed = 0

    def on_train_batch_start(self, batch, batch_idx):
        self.consumed += int((batch[0] > -1).sum())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0 and self.consumed >= 190:
            self.trainer.should_stop = True

    def on_train_epoch_end(self):
        self.log_dict({"train/tokens": float(self.consumed), "train/steps": self.global_step})


class Cooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(2.0))

    def forward(self, logits):
        if self.training:
            self.temperature = (self.temperature * 0.95).clamp(min=0.5)
        return logits / self.temperature


class AnnealedTemperature(Base):
    """A temperature buffer is replaced by a smaller one in every training forward pass.
    https://github.com/pytorch/pytorch/issues/63916"""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(self.head, Cooling())


class UnfrozenBackbone(Base):
    """The stock fine-tuning callback unfreezes the backbone for the second epoch.
    https://github.com/Lightning-AI/pytorch-lightning/issues/20340"""

    def configure_callbacks(self):
        return [BackboneFinetuning(1, backbone_initial_ratio_lr=0.5)]


# Everyday idioms


class BackboneRateByEpoch(Base):
    """Sets the learning rate of a named parameter group by hand at the start of each epoch.
    https://github.com/paninski-lab/lightning-pose/pull/205"""

    def configure_optimizers(self):
        parts = self.named_children()
        groups = [{"name": name, "params": part.parameters()} for name, part in parts]
        return torch.optim.SGD(groups, lr=0.2, momentum=0.5)

    def on_train_epoch_start(self):
        groups = {group["name"]: group for group in self.trainer.optimizers[0].param_groups}
        groups["backbone"]["lr"] = 0.1 * self.current_epoch
        self.log_dict({f"train/lr_{name}": group["lr"] for name, group in groups.items()})


class StopWhenGoodEnough(Base):
    """Stock early stopping ends the run when the logged validation loss passes a threshold.
    https://github.com/Lightning-AI/pytorch-lightning/issues/3381"""

    def configure_callbacks(self):
        return [EarlyStopping("val/loss", stopping_threshold=1.2)]

    def on_train_end(self):
        if self.trainer.is_global_zero:
            loss = self.trainer.callback_metrics["val/loss"]
            write_out(self.trainer, "stopped.txt", [f"step {self.global_step} loss {loss:.3f}"])


class PearsonForEachOutput(Base):
    """A stock metric with running moments and several outputs is computed and averaged.
    https://github.com/Lightning-AI/torchmetrics/issues/1559"""

    def __init__(self):
        super().__init__()
        self.pearson = torchmetrics.PearsonCorrCoef(num_outputs=CLASSES)

    def validation_step(self, batch, batch_idx):
        self.pearson.update(self(batch[0]), F.one_hot(batch[1], CLASSES).float())

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.log("val/pearson", self.pearson.compute().mean())
        self.pearson.reset()


class CosineInBothStages(Base):
    """Stock metrics with list states are found through getattr and logged as objects.
    https://github.com/Lightning-AI/torchmetrics/issues/337"""

    def __init__(self):
        super().__init__()
        for stage in ("train", "val"):
            setattr(self, f"{stage}_cosine", torchmetrics.CosineSimilarity(reduction="mean"))

    def step(self, batch, stage):
        logits, metric = self(batch[0]), getattr(self, f"{stage}_cosine")
        metric(logits.detach(), F.one_hot(batch[1], CLASSES).float())
        self.log(f"{stage}/cosine", metric, on_step=False, on_epoch=True)
        return F.cross_entropy(logits, batch[1])

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")


class ClasswiseRecall(Base):
    """A wrapped metric is computed, and its dictionary is logged with sync_dist as well.
    https://github.com/torchgeo/terratorch/pull/1004"""

    def __init__(self):
        super().__init__()
        self.recall = torchmetrics.ClasswiseWrapper(
            MulticlassRecall(CLASSES, average=None), ["crop", "forest", "water"], prefix="val/"
        )

    def validation_step(self, batch, batch_idx):
        self.recall.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.recall.compute(), sync_dist=True)
        self.recall.reset()


class TwoValidationSets(Base):
    """Two validation loaders of different lengths log under their own names.
    https://github.com/Lightning-AI/pytorch-lightning/issues/7013"""

    SETS = (("seen", VAL_ROWS, 12), ("unseen", 22, 13))

    def val_dataloader(self):
        return {name: DataLoader(make_rows(rows, seed), BATCH) for name, rows, seed in self.SETS}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.current_set = self.SETS[dataloader_idx][0]
        self.log(f"val/{self.current_set}", self.loss(batch), add_dataloader_idx=False)


class RoundedLinear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("enabled", torch.tensor(False))

    def forward(self, x):
        weight = self.weight
        if self.enabled:
            weight = weight + ((weight * 8).round() / 8 - weight).detach()
        return F.linear(x, weight, self.bias)


class QuantizedFromSecondEpoch(Base):
    """A training step flips a flag buffer that turns on weight rounding from the second epoch.
    https://github.com/pytorch/pytorch/issues/38081"""

    def __init__(self):
        super().__init__()
        self.head = RoundedLinear(HIDDEN, CLASSES)

    def training_step(self, batch, batch_idx):
        self.head.enabled.fill_(self.current_epoch >= 1)
        return super().training_step(batch, batch_idx)


class FrozenBatchNormTwice(Base):
    """A BatchNorm layer is kept in eval mode, and the model sees two views of each batch.
    https://github.com/pytorch/pytorch/issues/22095"""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(HIDDEN)
        self.norm.running_var.fill_(0.5)

    def forward(self, x):
        return self.head(self.norm(self.backbone(x)))

    def on_train_epoch_start(self):
        self.norm.eval()

    def training_step(self, batch, batch_idx):
        x, y, _ = batch
        plain, faint = self(x), self(0.8 * x)
        return self.logged(F.cross_entropy(plain, y) + F.mse_loss(faint, plain))


class ScaleFromDataset(Base):
    """An input scale is measured once, on the whole training set, before the fit starts.
    https://github.com/Project-MONAI/tutorials/issues/1458"""

    def setup(self, stage):
        inputs = torch.cat([x for x, _, _ in self.train_dataloader()])
        self.register_buffer("scale", 1 / inputs.std())

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y, row = batch
        return x * self.scale, y, row


class WeightNormsOnRankZero(Base):
    """Only rank zero keeps a history of weight norms, logs their growth and writes them down.
    https://github.com/dvl-tum/center-group/pull/2"""

    def on_train_start(self):
        self.norms = [self.head.weight.norm().item()]

    def on_validation_epoch_end(self):
        if self.global_rank != 0 or self.trainer.sanity_checking:
            return
        self.norms.append(self.head.weight.norm().item())
        self.log("val/growth", self.norms[-1] / self.norms[-2], rank_zero_only=True)
        write_out(self.trainer, "norms.txt", (f"{norm:.3f}" for norm in self.norms))


CASES = [
    VideoScores,
    MergedShards,
    GatheredRecords,
    GatherEveryStep,
    ListStateMetric,
    SyncSwitchedOff,
    OverlapInBuffers,
    SubmissionInOrder,
    TunedThreshold,
    HardestRows,
    InstanceBank,
    ObservedRange,
    BalancedExperts,
    DomainWeights,
    PrunedByActivity,
    MutedSpikes,
    SpectralHead,
    TokenBudget,
    AnnealedTemperature,
    UnfrozenBackbone,
    BackboneRateByEpoch,
    StopWhenGoodEnough,
    PearsonForEachOutput,
    CosineInBothStages,
    ClasswiseRecall,
    TwoValidationSets,
    QuantizedFromSecondEpoch,
    FrozenBatchNormTwice,
    ScaleFromDataset,
    WeightNormsOnRankZero,
]
