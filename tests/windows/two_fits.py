"""The script of the step `script`. With STOPS set, it has its command stopped in its second fit."""

import os
import shutil
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils import data


class Regressor(pl.LightningModule):
    def __init__(self, stops=False):
        super().__init__()
        self.stops = stops
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch):
        if self.stops and self.global_step == 8:
            Path("stop").touch()
            time.sleep(3)
        return (self.net(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch[0])[:, 0] - batch[1]).square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


if __name__ == "__main__":
    shutil.rmtree("out", ignore_errors=True)
    rows = torch.randn(57, 4)
    with Path("results.txt").open("a", buffering=1) as results:
        for fold in "ab":
            Path("out", fold).mkdir(parents=True)
            train, val = data.random_split(data.TensorDataset(rows, rows.sum(1)), [48, 9])
            train, val = data.DataLoader(train, 4, shuffle=True), data.DataLoader(val, 2)
            best = pl.callbacks.ModelCheckpoint(f"out/{fold}", "best", monitor="val_loss")
            trainer = pl.Trainer(max_epochs=3, callbacks=[best], logger=False)
            trainer.fit(model := Regressor(fold == "b" and "STOPS" in os.environ), train, val)
            torch.save(model.state_dict(), f"out/{fold}/weights.pt")
            last = trainer.validate(model, val, verbose=False)
            print(fold, last, best.best_model_score.item(), file=results)
