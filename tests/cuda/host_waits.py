"""Count where the host waits for the GPU in an epoch. As a script this is stock Lightning."""

import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCHES = 400


class Count(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.current_epoch == 1 and trainer.is_global_zero and not hasattr(self, "places"):
            self.places = Counter()
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            warnings.showwarning = self.note
            torch.cuda.set_sync_debug_mode("warn")

    def note(self, message, category, filename, lineno, *_):
        if "synchronizing" in str(message):
            self.places[f"{'/'.join(Path(filename).parts[-2:])}:{lineno}"] += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        late = batch_idx >= 0.9 * trainer.num_training_batches
        if hasattr(self, "places") and late and torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode("default")
            Path(trainer.default_root_dir, "waits.json").write_text(json.dumps(self.places))


class Model(LightningModule):
    def __init__(self, norm=False):
        super().__init__()
        middle = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(8, 16), middle, nn.Dropout(0.1), nn.Linear(16, 1))

    def training_step(self, batch):
        self.log("loss", loss := (self.net(batch[0])[:, 0] - batch[1]).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        rows = torch.randn(4 * BATCHES, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(rows, rows.sum(1)), 4, shuffle=True, pin_memory=True)


if __name__ == "__main__":
    import two_gpus  # noqa: F401

    norm, trainer = json.loads(sys.argv[1])
    Trainer(**trainer, callbacks=[Count()], enable_progress_bar=False).fit(Model(norm))
