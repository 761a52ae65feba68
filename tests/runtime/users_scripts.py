"""Scripts as people write them, and ways to run them."""

import json
import os
from pathlib import Path

from warm import command

PARTS = """
import argparse, json, os, shutil, signal, sys, time
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils import data


class Regressor(pl.LightningModule):
    def __init__(self, lr: float = 0.05, name: str = "only"):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch):
        with open("steps", "a") as file:
            print(self.hparams.name, self.global_rank, self.global_step, file=file)
        if os.environ["FAULT"] == f"{self.hparams.name} {self.global_step}":
            os.kill(os.getpid(), signal.SIGTERM)
        return (self.net(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch[0])[:, 0] - batch[1]).square().mean())
        self.log("val_odd", (batch[2] % 2).float().mean())

    def test_step(self, batch):
        self.log("test_rows", float(len(batch[2])), reduce_fx="sum")

    def predict_step(self, batch):
        return batch[2]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def loaders():
    x = torch.randn(57, 4)
    train, val = data.random_split(data.TensorDataset(x, x.sum(1), torch.arange(57)), [48, 9])
    return data.DataLoader(train, 4, shuffle=True), data.DataLoader(val, 2)


def weights(model):
    return sum(it.abs().sum().item() for it in model.parameters())


def note(**values):
    with open("results", "a") as file:
        print(json.dumps(values), file=file)
"""
GUARD = '\n\nif __name__ == "__main__":\n    main()\n'
USUAL = """
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--token")
    arguments = parser.parse_args()
    out = Path("out", str(time.time_ns()))
    out.mkdir(parents=True)
    (out / "arguments.txt").write_text(str(arguments.lr))
    train, val = loaders()
    best = ModelCheckpoint(out, monitor="val_loss")
    trainer = pl.Trainer(max_epochs=3, callbacks=[best], logger=CSVLogger(out), log_every_n_steps=2)
    trainer.fit(model := Regressor(arguments.lr), train, val)
    note(
        steps=trainer.global_step,
        ranks=trainer.world_size,
        odd=trainer.callback_metrics["val_odd"].item(),
        truly_odd=sum(row % 2 for row in val.dataset.indices) / 9,
        last=weights(model),
        best=weights(Regressor.load_from_checkpoint(best.best_model_path)),
        score=best.best_model_score.item(),
        tested=trainer.test(model, val, verbose=False)[0]["test_rows"],
        predicted=torch.cat(trainer.predict(model, val)).tolist() == val.dataset.indices,
    )
"""
FOLDS = """
def main():
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    log = open("log", "a", buffering=1)
    for fold in "abc":
        train, val = loaders()
        best = ModelCheckpoint(f"out/{fold}", monitor="val_loss")
        patience = EarlyStopping("val_loss", min_delta=100, patience=1)
        trainer = pl.Trainer(max_epochs=9, callbacks=[best, patience], logger=False)
        trainer.fit(model := Regressor(name=fold), train, val)
        tested = trainer.test(Regressor(), val, best.best_model_path, verbose=False)[0]
        metrics = {"steps": trainer.global_step, "score": best.best_model_score.item()}
        note(fold=fold, last=weights(model), drawn=torch.rand(()).item(), **metrics, **tested)
        print(fold, file=log)
"""
DDP = ("trainer.strategy=ddp", "trainer.devices=2")


def write(body, name="train.py", guard=GUARD):
    Path(name).write_text(PARTS + body + guard)
    return name


def train(*settings, script=("train.py",), **options):
    options.setdefault("deadline", 200)
    return command("train", "run.dir=run", *settings, "--", *script, **options).output


def results():
    return [json.loads(line) for line in Path("results").read_text().splitlines()]


def in_new_folder(name, body):
    Path(name).mkdir()
    os.chdir(name)
    write(body)
