"""Modules with exactly one mistake each, of kinds that people report."""

import sqlite3

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    TensorDataset,
    default_collate,
)

from reported_base import (
    BATCH,
    CLASSES,
    DIM,
    VOCAB,
    Base,
    Classifier,
    mlp,
    sentences,
    table,
)

# On a GPU


class EarlyDeviceFourier(Base):
    """Puts a table on self.device in __init__, where that is still the CPU, and it stays there."""

    def __init__(self):
        super().__init__()
        self.frequencies = torch.linspace(0.5, 2.0, DIM, device=self.device)
        self.net = mlp(2 * DIM)

    def forward(self, x):
        phase = x * self.frequencies
        return self.net(torch.cat([phase.sin(), phase.cos()], dim=-1))


class HostHiddenState(Base):
    """The GRU's first hidden state is made on the host."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.rnn = nn.GRU(DIM, 10, batch_first=True)
        self.out = nn.Linear(10, CLASSES)

    def tensors(self, train):
        return sentences(train)

    def init_hidden(self, rows):
        return torch.zeros(1, rows, 10)

    def forward(self, tokens):
        _, last = self.rnn(self.embed(tokens), self.init_hidden(len(tokens)))
        return self.out(last[0])


class BlocksInAList(Base):
    """Its residual blocks are in a plain list, so they are never moved."""

    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(DIM, DIM) for _ in range(2)]
        self.net = mlp()

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x).relu()
        return self.net(x)


class MetricsInADict(Classifier):
    """Its confusion matrix is in a plain dict, so the metric's state stays on the host."""

    def __init__(self):
        super().__init__()
        self.scores = {"val": torchmetrics.ConfusionMatrix("multiclass", num_classes=CLASSES)}

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.scores["val"].update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        counts = self.scores["val"].compute()
        self.log("val/acc", counts.diag().sum() / counts.sum())
        self.scores["val"].reset()


class NumpyAccuracy(Classifier):
    """Hands device tensors straight to NumPy in validation."""

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("val/loss", F.cross_entropy(logits, y))
        hits = np.equal(np.asarray(logits.argmax(1)), np.asarray(y))
        self.log("val/acc", float(hits.mean()))


class HardCodedCuda(Classifier):
    """Calls .cuda() on its class weights, which fails wherever there is no CUDA."""

    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self(x), y, weight=torch.tensor([1.0, 2.0, 0.5]).cuda())


class EyeOneHot(Classifier):
    """Indexes a host identity matrix with device labels, and only then moves the result."""

    def loss(self, batch):
        x, y = batch
        target = torch.eye(CLASSES)[y].to(x.device)
        return F.binary_cross_entropy_with_logits(self(x), target)


class DeviceLengths(Base):
    """Gives pack_padded_sequence lengths that are on the device; they must be on the host."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM, padding_idx=0)
        self.rnn = nn.LSTM(DIM, 10, batch_first=True)
        self.out = nn.Linear(10, CLASSES)

    def tensors(self, train):
        return sentences(train)

    def forward(self, tokens):
        lengths = tokens.ne(0).sum(1)
        packed = pack_padded_sequence(self.embed(tokens), lengths, True, enforce_sorted=False)
        _, (h, _) = self.rnn(packed)
        return self.out(h[-1])


class HostGeneratorNoise(Classifier):
    """Draws noise on the device from a generator that belongs to the host."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        rng = torch.Generator().manual_seed(self.global_step)
        noise = torch.randn(x.shape, generator=rng, device=x.device)
        return self.loss((x + 0.1 * noise, y))


class Bundle:
    def __init__(self, rows):
        self.features, self.labels = default_collate(rows)


class OpaqueBatch(Classifier):
    """Its batch is an object of a plain class without .to(), which Lightning cannot move."""

    def loader(self, train):
        return DataLoader(TensorDataset(*table(train)), BATCH, shuffle=train, collate_fn=Bundle)

    def loss(self, batch):
        return F.cross_entropy(self(batch.features), batch.labels)


# Where processes are spawned


class LocalCollate(Classifier):
    """Its workers need a collate function that is defined inside a method."""

    def loader(self, train):
        def clip_and_stack(rows):
            x, y = default_collate(rows)
            return x.clamp(-2, 2), y

        data = TensorDataset(*table(train))
        return DataLoader(data, BATCH, shuffle=train, num_workers=1, collate_fn=clip_and_stack)


class SqlRows(Dataset):
    def __init__(self, train):
        self.x, y = table(train)
        self.connection = sqlite3.connect(":memory:", check_same_thread=False)
        self.connection.execute("create table labels (id integer, label integer)")
        self.connection.executemany("insert into labels values (?, ?)", enumerate(y.tolist()))
        self.connection.commit()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        found = self.connection.execute("select label from labels where id = ?", (int(i),))
        return self.x[i], found.fetchone()[0]


class OpenDatabase(Classifier):
    """Its dataset holds an open database connection, which cannot be sent to a worker."""

    def loader(self, train):
        return DataLoader(SqlRows(train), BATCH, shuffle=train, num_workers=1)


class ClosureHook(Classifier):
    """A layer holds a forward hook that is a closure, so the module cannot be sent to a rank."""

    def __init__(self):
        super().__init__()

        def cap_activations(layer, inputs, output):
            return output.clamp(-3, 3)

        self.net[0].register_forward_hook(cap_activations)


class PreloadedOnDevice(Classifier):
    """Moves the whole dataset to the device and then reads it from a worker."""

    def loader(self, train):
        x, y = table(train)
        data = TensorDataset(x.to(self.device), y.to(self.device))
        return DataLoader(data, BATCH, shuffle=train, num_workers=1)


# On two ranks


class FirstBatchInit(Classifier):
    """Each rank sets a parameter from its own first batch, so the weights differ for good."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(DIM))

    def forward(self, x):
        return self.net(x - self.shift)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 0:
            with torch.no_grad():
                self.shift.copy_(batch[0].mean(0))


# Stop and resume


class PenaltyRamp(Classifier):
    """Ramps a penalty with a plain counter, which starts again at zero after a resume."""

    def __init__(self):
        super().__init__()
        self.batches_seen = 0

    def training_step(self, batch, batch_idx):
        self.batches_seen += 1
        x, y = batch
        logits = self(x)
        return F.cross_entropy(logits, y) + min(1, self.batches_seen / 20) * logits.pow(2).mean()


class Lookahead(L.Callback):
    def __init__(self):
        self.slow_weights = None

    @torch.no_grad()
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if self.slow_weights is None:
            self.slow_weights = [p.clone() for p in pl_module.parameters()]
        for slow, fast in zip(self.slow_weights, pl_module.parameters(), strict=True):
            slow.lerp_(fast, 0.2)
            fast.lerp_(slow, 0.5)


class StatelessCallback(Classifier):
    """Its callback pulls the weights towards slow copies that it never saves."""

    def configure_callbacks(self):
        return [Lookahead()]


class PrivateScheduler(Classifier):
    """Steps a scheduler that Lightning is never told about, so its position is not saved."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        self.warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 30))
        return optimizer

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.warmup.step()


class UnsavedPrior(Classifier):
    """The running class prior that adjusts its logits is a buffer with persistent=False."""

    def __init__(self):
        super().__init__()
        self.register_buffer("class_prior", torch.ones(CLASSES) / CLASSES, persistent=False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        labels = self.all_gather(y).flatten()
        self.class_prior.lerp_(F.one_hot(labels, CLASSES).float().mean(0), 0.3)
        return F.cross_entropy(self(x) + self.class_prior.log(), y)


# Learning


class RootOfZeroDistance(Classifier):
    """Takes the root of distances that include zeros: NaN gradients, then a NaN loss."""

    def loss(self, batch):
        x, y = batch
        z = self(x)
        distance = (z[:, None] - z[None]).pow(2).sum(-1).sqrt()
        return torch.where(y[:, None] == y[None], distance, (1 - distance).relu()).mean()


class ForgottenTemperature(Classifier):
    """Its learnable temperature is in no optimizer."""

    def __init__(self):
        super().__init__()
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.net(x) * self.log_temperature.exp()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.parameters(), lr=1e-2)


class RewrappedLoss(Classifier):
    """Rebuilds the reconstruction losses as a new tensor, so the decoder gets no gradient."""

    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(CLASSES, DIM)

    def loss(self, batch):
        x, y = batch
        logits = self(x)
        rebuilt = self.decoder(logits)
        extras = torch.tensor([F.mse_loss(rebuilt, x), F.l1_loss(rebuilt, x)], device=x.device)
        return F.cross_entropy(logits, y) + extras.sum()


class MisspeltMonitor(Classifier):
    """Early stopping watches val_loss, but what is logged is val/loss."""

    def configure_callbacks(self):
        return [EarlyStopping(monitor="val_loss", patience=5)]
