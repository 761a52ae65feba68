"""More correct modules, for the parts of `check` that the others don't reach."""

import copy
import time

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

from reported_base import BATCH, CLASSES, DIM, VOCAB, Base, Classifier, mlp, sentences, table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class GuardedCuda(Classifier):
    """Names CUDA only where there is one, in each of the usual ways."""

    def forward(self, x):
        ones = torch.ones(DIM).cuda() if x.is_cuda else torch.ones(DIM)
        zeros = torch.zeros(DIM, device=x.device.type) + torch.zeros(DIM).to(DEVICE)
        if x.device.type == "cuda":
            torch.cuda.synchronize()
        with torch.autocast(x.device.type, enabled=False):
            return self.net(x * ones + zeros)


class CatchesTheError(Classifier):
    """Tries numpy() first, and copies to the host when that fails."""

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        try:
            labels = batch[1].numpy()
        except TypeError:
            labels = batch[1].cpu().numpy()
        self.log("val/label", float(np.mean(labels)))


class EpochMeans(Classifier):
    """Gathers each epoch's losses and clears them, and logs the time and a count of its own."""

    def __init__(self):
        super().__init__()
        self.losses, self.checks, self.started = [], [], time.time()

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := self.loss(batch)).detach())
        return loss

    def on_train_epoch_end(self):
        self.log("train/mean", torch.stack(self.losses).mean())
        self.log("train/seconds", time.time() - self.started)
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        self.checks.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("val/loss", torch.stack(self.checks).mean(), sync_dist=True)
        self.checks.clear()


class UnfrozenTarget(Classifier):
    """Its target network still requires gradients, but runs only under no_grad."""

    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.net)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            goal = self.target(batch[0])
        return self.loss(batch) + F.mse_loss(self(batch[0]), goal)


class BertEncoder(Base):
    """Uses a Hugging Face encoder's hidden states, so the encoder's pooler gets no gradient."""

    def __init__(self):
        super().__init__()
        from transformers import BertConfig, BertModel

        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        self.encoder = BertModel(BertConfig(vocab_size=VOCAB, hidden_size=DIM, **sizes))
        self.head = nn.Linear(DIM, CLASSES)

    def tensors(self, train):
        return sentences(train)

    def forward(self, ids):
        return self.head(self.encoder(ids, attention_mask=ids > 0).last_hidden_state[:, 0])


class TinyGpt(Base):
    """A Hugging Face decoder with gradient checkpointing, which generates text in validation."""

    def __init__(self):
        super().__init__()
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_embd": DIM, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
        self.gpt = GPT2LMHeadModel(GPT2Config(vocab_size=VOCAB, **sizes))

    def setup(self, stage):
        self.gpt.gradient_checkpointing_enable()

    def tensors(self, train):
        return sentences(train)

    def loss(self, batch):
        return self.gpt(batch[0], labels=batch[0]).loss

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.gpt.generate(batch[0][:, :2], max_new_tokens=2, pad_token_id=0)


class Scripted(Classifier):
    """Calls a TorchScript function that makes a tensor on its input's device."""

    def forward(self, x):
        source = "def f(x):\n    return x + torch.arange(x.size(1), device=x.device) / 10\n"
        return self.net(torch.jit.CompilationUnit(source).f(x))


class OwnSamplers(Classifier):
    """Draws its training rows by weight, and shards its validation rows itself."""

    def train_dataloader(self):
        sampler = WeightedRandomSampler(torch.linspace(0.1, 1, 96), 96)
        return DataLoader(TensorDataset(*table(True)), BATCH, sampler=sampler, drop_last=True)

    def val_dataloader(self):
        rows = TensorDataset(*table(False))
        own = DistributedSampler(rows, self.trainer.world_size, self.global_rank, shuffle=False)
        return DataLoader(rows, BATCH, sampler=own)


class Experts(Base):
    """Routes each row to one expert, and these rows never reach the last."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        choice, out = (x[:, 0] > 0).long() + (x[:, 0] > 9), x.new_zeros(len(x), CLASSES)
        for number in choice.unique():
            out[choice == number] = self.experts[number](x[choice == number])
        return out


class OneCycle(Classifier):
    """Sizes its schedule by the Trainer's own estimate, and steps a fused optimizer."""

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps, pct_start=0.25)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Rows(torchmetrics.Metric):
    def __init__(self):
        super().__init__(sync_on_compute=False)
        self.add_state("rows", torch.tensor(0.0), "sum")

    def update(self, labels):
        self.rows += len(labels)

    def compute(self):
        return self.rows


class UnsyncedMetric(Classifier):
    """Its own metric has syncing switched off."""

    def __init__(self):
        super().__init__()
        self.rows = Rows()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.rows.update(batch[1])
        self.log("val/rows", self.rows)
