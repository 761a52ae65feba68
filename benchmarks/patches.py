"""What each speed patch in compat/ saves of a training step: a part of `make bench`."""

import atexit
import json
import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from statistics import median, quantiles

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from groundrod.runtime.adapter.compat.step_overhead import SPEED_PATCHES

ROUNDS, STEPS = 400, 20
Patches = Sequence[Callable[[], None]]


class Perceptron(LightningModule):
    """784-128-10 with one logged value. It trains in short turns, and sends their step times."""

    def __init__(self, turns: Connection) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
        self.turns = turns
        self.starts: list[float] = []

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        self.starts.append(time.perf_counter())
        if len(self.starts) > STEPS:
            self.turns.send(median(end - start for start, end in pairwise(self.starts)))
            self.turns.recv()
            self.starts.clear()
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


def train(patches: Patches, turns: Connection) -> None:
    for apply in patches:
        apply()
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(20_000, 784), torch.randint(10, (20_000,)))
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=-1, enable_model_summary=False, **off)
    trainer.fit(Perceptron(turns), DataLoader(rows, 64, shuffle=True))


def start(patches: Patches) -> Connection:
    """A patch can't be taken back, so each variant has a process of its own."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=train, args=(patches, theirs))
    process.start()
    atexit.register(process.kill)
    ours.recv()  # the warm-up
    return ours


def take_turn(turns: Connection) -> float:
    turns.send(None)
    return turns.recv()


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    variants = {"with all": SPEED_PATCHES, "with all, again": SPEED_PATCHES, "with none": ()}
    for patch in SPEED_PATCHES:
        variants[f"without {patch.__name__}"] = [each for each in SPEED_PATCHES if each != patch]
    started = {name: start(patches) for name, patches in variants.items()}
    rounds = [{name: take_turn(turns) for name, turns in started.items()} for _ in range(ROUNDS)]
    figures = {"step": median(row["with all"] for row in rounds)}
    for name in list(variants)[1:]:
        quartiles = quantiles(row[name] / row["with all"] - 1 for row in rounds)
        figures |= {f"{name} {number}": it for number, it in enumerate(quartiles, 1)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
