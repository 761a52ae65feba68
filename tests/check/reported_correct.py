"""Correct modules that resemble mistakes, or are otherwise hard on a checker."""

import copy
import random
import threading
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler
from torch import distributions as D
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from reported_base import (
    BATCH,
    CLASSES,
    DIM,
    VOCAB,
    Base,
    Classifier,
    mlp,
    pictures,
    sentences,
    table,
)


class CudaIfAvailable(Classifier):
    """Picks CUDA when there is one, and a bare "cuda" means this rank's current device."""

    def loss(self, batch):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        x, y = (t.to(device) for t in batch)
        smooth = torch.full((len(y), CLASSES), 0.05, device=device)
        smooth.scatter_(1, y[:, None], 0.9)
        return F.cross_entropy(self(x), smooth)


class BorrowedPlacement(Base):
    """Every new tensor takes its device from another, by type_as, new_zeros, to or copy_."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(DIM, 6)
        self.out = nn.Linear(6, CLASSES)
        self.decay = torch.linspace(1.0, 0.5, DIM)
        self.offsets = np.linspace(-0.1, 0.1, DIM)

    def forward(self, x):
        offsets = torch.empty_like(x[0]).copy_(torch.from_numpy(self.offsets))
        h = x.new_zeros(len(x), 6) + torch.full((6,), 0.1).to(x)
        for _ in range(3):
            x = x * self.decay.type_as(x) + offsets
            h = self.cell(x, h)
        return self.out(h)


class HostScalars(Classifier):
    """Its host tensors have no dimensions, and CUDA arithmetic accepts those."""

    def __init__(self):
        super().__init__()
        self.temperature = torch.tensor(2.0)

    def loss(self, batch):
        x, y = batch
        logits = self(x) / torch.sqrt(self.temperature)
        total = torch.tensor(0.0)
        total = total + F.cross_entropy(logits, y)
        return total + torch.tensor(0.01) * (logits > torch.tensor(0.0)).mul(logits).mean()


class HostIndexMixup(Classifier):
    """Indexes device tensors with a host permutation, mask and NumPy array, all allowed."""

    def __init__(self):
        super().__init__()
        self.keep = torch.arange(DIM) < 6
        self.order = np.array([2, 0, 1])
        self.net = mlp(6)

    def forward(self, x):
        return self.net(x[:, self.keep])[:, self.order]

    def training_step(self, batch, batch_idx):
        x, y = batch
        perm = torch.randperm(len(x))
        lam = D.Beta(2.0, 2.0).sample().item()
        out = self(lam * x + (1 - lam) * x[perm])
        return lam * F.cross_entropy(out, y) + (1 - lam) * F.cross_entropy(out, y[perm])


class PackedBiLstm(Base):
    """Lengths go to the host for packing and come back to the device for pooling."""

    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(VOCAB, DIM, padding_idx=0)
        self.lstm = nn.LSTM(DIM, 5, batch_first=True, bidirectional=True)
        self.fc = nn.Linear(10, CLASSES)

    def tensors(self, train):
        return sentences(train)

    def forward(self, ids):
        self.lstm.flatten_parameters()
        packed = pack_padded_sequence(self.emb(ids), (ids > 0).sum(1).cpu(), True, False)
        states, lens = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.fc(states.sum(1) / lens.to(states.device).unsqueeze(1))


class Seq2Seq(Base):
    """An nn.Transformer with masks made on the device and a constant unsaved buffer."""

    def __init__(self):
        super().__init__()
        self.tok = nn.Embedding(VOCAB, DIM)
        waves = torch.sin(torch.arange(6.0)[:, None] / torch.arange(1.0, DIM + 1))
        self.register_buffer("pos", waves, persistent=False)
        self.body = nn.Transformer(DIM, 2, 1, 1, 16, dropout=0.1, batch_first=True)
        self.lm_head = nn.Linear(DIM, VOCAB, bias=False)
        self.lm_head.weight = self.tok.weight

    def tensors(self, train):
        return sentences(train)

    def loss(self, batch):
        src = batch[0]
        causal = nn.Transformer.generate_square_subsequent_mask(5, device=self.device)
        h = self.tok(src) + self.pos
        pad = src == 0
        h = self.body(
            h, h[:, :-1], tgt_mask=causal, src_key_padding_mask=pad, memory_key_padding_mask=pad
        )
        return F.cross_entropy(self.lm_head(h).transpose(1, 2), src[:, 1:])


class CollectedMetrics(Classifier):
    """Its metrics are registered submodules that sync themselves, AUROC included."""

    def __init__(self):
        super().__init__()
        kind = {"task": "multiclass", "num_classes": CLASSES}
        self.train_acc = torchmetrics.Accuracy(**kind)
        self.val_metrics = torchmetrics.MetricCollection(
            {
                "acc": torchmetrics.Accuracy(**kind),
                "f1": torchmetrics.F1Score(average="macro", **kind),
                "auroc": torchmetrics.AUROC(**kind),
            },
            prefix="val/",
        )

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.train_acc(logits, batch[1])
        self.log("train/acc", self.train_acc, on_step=True, on_epoch=False)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.val_metrics.update(self(batch[0]).softmax(-1), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.val_metrics.compute())
        self.val_metrics.reset()


class GatheredMedian(Classifier):
    """All ranks gather before NumPy sees a host copy, and rank 0 alone only keeps a note."""

    def __init__(self):
        super().__init__()
        self.errors = []
        self.history = []

    def validation_step(self, batch, batch_idx):
        errors = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        self.errors.append(errors)
        self.log("val/loss", errors.mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        median = float(np.median(self.all_gather(torch.cat(self.errors)).cpu().numpy()))
        self.errors.clear()
        self.log("val/median", median)
        if self.trainer.is_global_zero:
            self.history.append(median)


class SmallResNet(Base):
    """A stock torchvision network with batch norm, fed by a device-side transform."""

    def __init__(self):
        super().__init__()
        from torchvision import models, transforms

        self.normalize = transforms.Normalize([0.5] * 3, [0.25] * 3)
        self.net = models.resnet18(weights=None, num_classes=CLASSES)

    def tensors(self, train):
        return pictures(train)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.normalize(batch[0]), batch[1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


class TinyBert(Base):
    """A Hugging Face model built from a config, fed dict batches."""

    def __init__(self, lr: float = 1e-3):
        super().__init__()
        from transformers import BertConfig, BertForSequenceClassification

        self.save_hyperparameters()
        config = BertConfig(
            vocab_size=VOCAB,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            max_position_embeddings=8,
            num_labels=CLASSES,
        )
        self.model = BertForSequenceClassification(config)

    def loader(self, train):
        rows = [
            {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": label}
            for ids, label in zip(*sentences(train), strict=True)
        ]
        return DataLoader(rows, batch_size=BATCH, shuffle=train)

    def loss(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 0.01},
            {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.hparams.lr)


class ManualGan(Base):
    """Two toggled optimizers cover all parameters, and both step through manual_backward."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.G, self.D = mlp(4, DIM), mlp(DIM, 1)

    def training_step(self, batch, batch_idx):
        real = batch[0]
        opt_g, opt_d = self.optimizers()
        z = torch.randn(len(real), 4).type_as(real)

        self.toggle_optimizer(opt_g)
        opt_g.zero_grad()
        self.manual_backward(F.softplus(-self.D(self.G(z))).mean())
        opt_g.step()
        self.untoggle_optimizer(opt_g)

        self.toggle_optimizer(opt_d)
        opt_d.zero_grad()
        d_loss = F.softplus(-self.D(real)) + F.softplus(self.D(self.G(z).detach()))
        self.manual_backward(d_loss.mean())
        opt_d.step()
        self.untoggle_optimizer(opt_d)

    def loss(self, batch):
        return F.softplus(-self.D(batch[0])).mean()

    def configure_optimizers(self):
        return [torch.optim.Adam(m.parameters(), 2e-3, (0.5, 0.999)) for m in (self.G, self.D)]


class MeanTeacher(Classifier):
    """The teacher is a frozen, saved submodule that follows the already synchronised student."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x = batch[0]
        return self.loss(batch) + F.mse_loss(self(x + 0.1 * torch.randn_like(x)), self.teacher(x))

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        keep = min(0.99, 1 - 1 / (self.global_step + 2))
        for old, new in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            old.data.mul_(keep).add_(new.data, alpha=1 - keep)


class OfflineQ(Classifier):
    """Its target network is saved, and refreshed on a schedule that global_step sets."""

    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step % 3 == 0:
            self.target.load_state_dict(self.net.state_dict())

    def loss(self, batch):
        state, action = batch
        with torch.no_grad():
            goal = state[:, 0] + 0.9 * self.target(state.roll(1, dims=1)).max(1).values
        return F.smooth_l1_loss(self(state)[torch.arange(len(action)), action], goal)


class Recomputed(Classifier):
    """Checkpoints registered blocks without re-entry, and its plain list only aliases them."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(mlp(DIM, DIM), nn.Dropout(0.1))
        self.second = mlp(DIM, DIM)
        self.stages = [self.first, self.second]

    def forward(self, x):
        for stage in self.stages:
            x = x + checkpoint(stage, x, use_reentrant=False)
        return self.net(x)


class GradientPenalty(Classifier):
    """Differentiates twice, with respect to inputs only, and makes grad_outputs on the device."""

    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        logits = self(x)
        ones = torch.ones(logits.shape, device=self.device)
        (slope,) = torch.autograd.grad(logits, x, ones, create_graph=True)
        return F.cross_entropy(logits, batch[1]) + 0.1 * (slope.norm(dim=1) - 1).square().mean()


class NumpySoftsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        values = x.detach().cpu().numpy()
        ctx.scale = 1 + np.abs(values)
        return torch.from_numpy(values / ctx.scale).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad * grad.new_tensor(ctx.scale**-2)


class ThroughNumpy(Classifier):
    """A custom autograd.Function visits NumPy and returns to the device in both directions."""

    def forward(self, x):
        return 3 * NumpySoftsign.apply(self.net(x))


class AnnealedVae(Base):
    """The prior is built from buffers on each call, and the KL weight from global_step."""

    def __init__(self):
        super().__init__()
        self.enc, self.dec = mlp(DIM, 4), mlp(2, DIM)
        self.register_buffer("prior_loc", torch.zeros(2))
        self.register_buffer("prior_scale", torch.ones(2))

    def loss(self, batch):
        x = batch[0]
        loc, raw = self.enc(x).chunk(2, -1)
        q = D.Independent(D.Normal(loc, F.softplus(raw) + 1e-3), 1)
        p = D.Independent(D.Normal(self.prior_loc, self.prior_scale), 1)
        z = q.rsample() if self.training else q.mean
        beta = min(1.0, (self.global_step + 1) / 20) if self.training else 1.0
        return (beta * D.kl_divergence(q, p) - D.Normal(self.dec(z), 1.0).log_prob(x).sum(1)).mean()


class SparseRing(Classifier):
    """Builds a sparse matrix from dense buffers, so it follows the device and DDP can sync it."""

    def __init__(self):
        super().__init__()
        nodes = torch.arange(DIM)
        self.register_buffer("edges", torch.stack([nodes, nodes.roll(1)]))
        self.register_buffer("strength", torch.full((DIM,), 0.5))
        self.lift = nn.Linear(DIM, DIM)

    def forward(self, x):
        ring = torch.sparse_coo_tensor(self.edges, self.strength, (DIM, DIM), device=x.device)
        h = self.lift(x)
        return self.net(h + torch.sparse.mm(ring, h.t()).t())


class CtcReader(Base):
    """CTC accepts its lengths on the host while log-probabilities and targets are on the device."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(VOCAB, DIM), nn.Linear(DIM, VOCAB))
        self.ctc = nn.CTCLoss(blank=0, zero_infinity=True)

    def tensors(self, train):
        return sentences(train)

    def loss(self, batch):
        frames = batch[0]
        log_probs = self(frames).log_softmax(-1).transpose(0, 1)
        frame_counts = torch.full((len(frames),), 6, dtype=torch.long)
        label_counts = torch.full((len(frames),), 2, dtype=torch.long)
        return self.ctc(log_probs, frames[:, :2], frame_counts, label_counts)


@dataclass
class Example:
    inputs: dict
    labels: torch.Tensor
    names: list


def to_example(rows):
    x, y = default_collate(rows)
    return Example({"left": x[:, :4], "right": x[:, 4:]}, y, [f"class {int(c)}" for c in y])


class DataclassBatch(Base):
    """Lightning moves a dataclass's nested tensors, and the towers are in a ModuleDict."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleDict({side: mlp(4) for side in ("left", "right")})

    def loader(self, train):
        return DataLoader(TensorDataset(*table(train)), BATCH, train, collate_fn=to_example)

    def loss(self, batch: Example) -> torch.Tensor:
        logits = sum(self.towers[side](x) for side, x in batch.inputs.items())
        return F.cross_entropy(logits, batch.labels)


class Parcel:
    def __init__(self, rows):
        self.x, self.y = default_collate(rows)


class MovesItsOwnBatch(Classifier):
    """Its batch is an opaque object, which transfer_batch_to_device moves."""

    def loader(self, train):
        return DataLoader(TensorDataset(*table(train)), BATCH, train, collate_fn=Parcel)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        batch.x, batch.y = batch.x.to(device, non_blocking=True), batch.y.to(device)
        return batch

    def loss(self, batch):
        return F.cross_entropy(self(batch.x), batch.y)


class WholeStream(IterableDataset):
    def __iter__(self):
        yield from zip(*table(True), strict=True)


class UnshardedStream(Classifier):
    """Its training stream does not split itself, so the run deals it out."""

    def train_dataloader(self):
        return DataLoader(WholeStream(), batch_size=BATCH)


class Shards(IterableDataset):
    def __init__(self, train, rank, ranks):
        self.train, self.rank, self.ranks = train, rank, ranks

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        x, y = table(self.train)
        for i in range(self.rank * workers + worker, len(x), self.ranks * workers):
            yield x[i], y[i]


class ShardedStream(Classifier):
    """Its stream splits itself evenly between ranks and workers."""

    def loader(self, train):
        return DataLoader(Shards(train, self.global_rank, self.trainer.world_size), BATCH)


def seed_worker(worker_id):
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed)


def clipped(rows, limit):
    x, y = default_collate(rows)
    return x.clamp(-limit, limit), y


class SeededWorkers(Classifier):
    """Its worker_init_fn and partial collate function are importable, so they pickle."""

    def loader(self, train):
        return DataLoader(
            TensorDataset(*table(train)),
            batch_size=BATCH,
            shuffle=train,
            num_workers=1,
            persistent_workers=True,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=seed_worker,
            collate_fn=partial(clipped, limit=2.0),
        )


class LockedRows(Dataset):
    def __init__(self, train):
        self.x, self.y = table(train)
        self.lock = threading.Lock()

    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        with self.lock:
            return self.x[i].numpy(), int(self.y[i])


class LockLeftBehind(Classifier):
    """Its dataset drops a lock when pickled, and calls .numpy() only on host tensors."""

    def train_dataloader(self):
        return DataLoader(LockedRows(True), BATCH, shuffle=True, num_workers=1)

    def val_dataloader(self):
        data = TensorDataset(*table(False))
        return DataLoader(data, BATCH, collate_fn=lambda rows: default_collate(rows))


class LambdaWarmup(Classifier):
    """The scheduler's lambda is made on each rank, and Lightning saves the schedule's position."""

    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters(), lr=0.02)
        warm = lr_scheduler.LambdaLR(opt, lambda step: (step + 1) / 4)
        cosine = lr_scheduler.CosineAnnealingLR(opt, T_max=50)
        both = lr_scheduler.SequentialLR(opt, [warm, cosine], milestones=[3])
        return [opt], [{"scheduler": both, "interval": "step"}]


class StockCallbacks(Classifier):
    """Early stopping and the plateau scheduler watch keys that are logged, one at epoch end."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train/loss", loss, on_step=True, on_epoch=True)
        return loss

    def on_validation_epoch_end(self):
        self.log("val/weight_norm", self.net[0].weight.norm())

    def configure_callbacks(self):
        return [
            EarlyStopping("val/loss", patience=50),
            EarlyStopping("val/weight_norm", patience=50, mode="max"),
            GradientAccumulationScheduler({0: 1, 5: 2}),
        ]

    def configure_optimizers(self):
        opt = torch.optim.RMSprop(self.parameters(), lr=3e-3)
        plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(opt), "monitor": "val/loss"}
        return {"optimizer": opt, "lr_scheduler": plateau}


class SavedByHooks(Classifier):
    """The counter that shapes training is saved by hooks; the unsaved one is only a tally."""

    def __init__(self):
        super().__init__()
        self.ramp = 1
        self.rows_this_session = 0

    def on_before_optimizer_step(self, optimizer):
        self.ramp += 1

    def training_step(self, batch, batch_idx):
        self.rows_this_session += len(batch[1])
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.5 / self.ramp)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ramp"] = self.ramp

    def on_load_checkpoint(self, checkpoint):
        self.ramp = checkpoint["ramp"]


class GrowingNoise(L.Callback):
    def __init__(self):
        self.sigma = 0.05

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.sigma = min(0.5, self.sigma * 1.2)
        pl_module.sigma = self.sigma

    def state_dict(self):
        return {"sigma": self.sigma}

    def load_state_dict(self, state_dict):
        self.sigma = state_dict["sigma"]


class CachedAndScheduled(Classifier):
    """One unsaved attribute is a rebuilt cache; a saved callback sets the other for each step."""

    def __init__(self):
        super().__init__()
        self.sigma = 0.0
        self._window = None

    def configure_callbacks(self):
        return GrowingNoise()

    def forward(self, x):
        if self._window is None or self._window.device != x.device:
            self._window = 1 + torch.hann_window(DIM, device=x.device)
        if self.training:
            x = x + self.sigma * torch.randn_like(x)
        return self.net(x * self._window)


class SharedQueue(Base):
    """Its queue and pointer are saved buffers, filled with keys gathered from every rank."""

    def __init__(self):
        super().__init__()
        self.net = mlp(DIM, 4)
        self.register_buffer("queue", F.normalize(torch.randn(32, 4), dim=1))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def loss(self, batch):
        x = batch[0]
        q = F.normalize(self(x), dim=1)
        k = F.normalize(self(x.roll(1, dims=1)), dim=1).detach()
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().T], dim=1)
        if self.training:
            keys = self.all_gather(k).reshape(-1, 4)
            slots = (int(self.pointer) + torch.arange(len(keys))) % len(self.queue)
            self.queue[slots] = keys
            self.pointer += len(keys)
        return F.cross_entropy(logits / 0.2, x.new_zeros(len(x), dtype=torch.long))


class LowRankAdapter(Classifier):
    """The base is frozen on purpose, and one factor's gradient is zero at the first step only."""

    def __init__(self):
        super().__init__()
        self.net.requires_grad_(False)
        self.down = nn.Parameter(0.3 * torch.randn(DIM, 2))
        self.up = nn.Parameter(torch.zeros(2, CLASSES))

    def forward(self, x):
        return self.net(x) + x @ self.down @ self.up

    def configure_optimizers(self):
        return torch.optim.Adam([self.down, self.up], lr=1e-2)


class CountedRamp(Classifier):
    """Ramps its loss by a count of batches, which is saved."""

    def __init__(self):
        super().__init__()
        self.ramp = 0

    def training_step(self, batch, batch_idx):
        self.ramp += 1
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.5 / self.ramp)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ramp"] = self.ramp

    def on_load_checkpoint(self, checkpoint):
        self.ramp = checkpoint["ramp"]


class ComputeOnRankZero(Classifier):
    """Only rank 0 calls the metric's compute()."""

    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.accuracy.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("val/acc", self.accuracy.compute(), rank_zero_only=True)
        self.accuracy.reset()


class UngatheredCorrelation(Classifier):
    """Computes a correlation from a list of its outputs."""

    def on_validation_epoch_start(self):
        self.pairs = []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        x, y = batch
        self.pairs.append(torch.stack([self(x)[:, 0], y.eq(0).float()]))

    def on_validation_epoch_end(self):
        self.log("val/pearson", torch.corrcoef(torch.cat(self.pairs, dim=1))[0, 1])
        self.pairs = []
