"""Callbacks and tasks that show, or cause, what happens on a GPU."""

import json
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from groundrod.runtime import HogwildStrategy

import tiny


class Devices(Callback):
    def on_train_end(self, trainer, module):
        seen = {"weights": next(module.parameters()).device.type}
        seen["driver"] = "/dev/nvidia-uvm" in Path("/proc/self/maps").read_text()
        path = Path(trainer.default_root_dir, f"devices{trainer.global_rank}.json")
        path.write_text(json.dumps(seen))


class Cached(tiny.Line):
    def __init__(self):
        super().__init__()
        self.cache = {"mask": torch.ones(1, device="cuda")}


class Warmed(tiny.Line):
    def __init__(self):
        super().__init__()
        torch.ones(1, device="cuda")


class BoundCollate(tiny.Points):
    def collate(self, samples):
        return samples

    def train_dataloader(self):
        self.params = torch.ones(1, device="cuda")
        return DataLoader(tiny.Numbers(8), num_workers=1, collate_fn=self.collate)


if __name__ == "__main__":
    model, strategy = tiny.Line(), HogwildStrategy(replica_device="cuda")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=3, **quiet)
    trainer.fit(model, tiny.Points())
    print(f"slope {model.layer.weight.item():.1f}")
