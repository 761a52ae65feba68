import random
from collections import Counter, defaultdict, deque, namedtuple
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from beside_one import words
from collective_cases import WithoutStatistics
from lightning.pytorch import Callback
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from warm import checkpoint, command, linux

pytestmark = linux


@dataclass
class Tally:
    total: float = 0
    kinds: Counter = field(default_factory=Counter)


class Average(Callback):
    def on_fit_start(self, trainer, module):
        self.copy, self.updates = deepcopy(module.net), 0

    @torch.no_grad()
    def on_before_zero_grad(self, trainer, module, optimizer):
        self.updates += 1
        for mean, weight in zip(self.copy.parameters(), module.parameters(), strict=True):
            mean.lerp_(weight, 1 / self.updates)

    def on_train_end(self, trainer, module):
        module.net.load_state_dict(self.copy.state_dict())
        torch.save(module.state_dict(), Path(trainer.log_dir, "average.pt"))


class LateAverage(Callback):
    """It holds views of the weights, their ids, and a library's copy that is made at a batch."""

    pairs = None

    @torch.no_grad()
    def on_before_zero_grad(self, trainer, module, optimizer):
        if self.pairs is None:
            self.pairs = [(it.data, it.data.clone()) for it in module.parameters()]
            self.sums = {id(it): torch.zeros_like(it) for it in module.parameters()}
            self.model = AveragedModel(module.net)
        self.model.update_parameters(module.net)
        for weight, (view, mean) in zip(module.parameters(), self.pairs, strict=True):
            self.sums[id(weight)] += mean.lerp_(view, 0.1)

    def on_train_end(self, trainer, module):
        kept = [*self.sums.values(), *self.model.parameters(), self.model(torch.ones(1, 8))]
        torch.save(kept, Path(trainer.log_dir, "late.pt"))


class Stops(WithoutStatistics):
    def on_train_batch_end(self, *_):
        if not self.trainer.ckpt_path:
            super().on_train_batch_end()


class Remembers(Stops):
    def __init__(self, stop_at=None):
        super().__init__(stop_at)
        self.count, self.scale, self.recent = 0, torch.ones(()), deque(maxlen=3)
        self.tally, self.by_epoch = Tally(), defaultdict(list)
        self.draws = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)

    def on_train_epoch_start(self):
        self.count += 100

    def on_before_optimizer_step(self, optimizer):
        drawn = self.draws[0].random() + self.draws[1].random()
        drawn += torch.rand((), generator=self.draws[2]).item()
        self.count, self.late = self.count + 1, getattr(self, "late", np.zeros(2)) + drawn
        self.scale *= 0.99
        self.recent.append(drawn), self.by_epoch[self.current_epoch].append(drawn)
        self.tally.total += drawn
        self.tally.kinds[round(drawn)] += 1
        parts = self.count, self.late[0], sum(self.recent), self.tally.total, self.tally.kinds[1]
        factor = self.scale * np.sin(sum(parts) + sum(self.by_epoch[0])) ** 2
        for weight in self.parameters():
            weight.grad *= factor


def train(module, folder, *settings, ranks=1, expect=0):
    settings = *settings, "run.batches_per_step=2", f"run.dir={folder}"
    return command("train", *words(module, ranks, *settings), expect=expect).output


@pytest.mark.parametrize(
    ("stop_at", "first", "then"), [(15, 1, 2), (5, 1, 1), (12, 1, 1), (15, 2, 1), (15, 2, 2)]
)
@pytest.mark.thorough_except("*15-1-2*")
def test_attributes_of_the_module_and_a_callback_come_back(stop_at, first, then):
    average = f"callbacks.average._target_={__name__}.Average"
    late = f"callbacks.late._target_={__name__}.LateAverage"
    train(Remembers, "whole", average, late)
    output = train(
        Remembers, "run", average, late, f"model.stop_at={stop_at}", ranks=first, expect=143
    )
    devices = f"trainer.strategy={'ddp_fork' if then > 1 else 'auto'}", f"trainer.devices={then}"
    output += command("resume", "run", *devices).output
    assert "checkpoint can" not in output
    found, wanted = (checkpoint(it)["state_dict"] for it in ("run", "whole"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * (first + then > 2))
    averages = [
        [torch.load(f"{it}/{name}.pt") for name in ("average", "late")] for it in ("run", "whole")
    ]
    torch.testing.assert_close(*averages, rtol=0, atol=1e-5)


class MadeInTheSanityCheck(Stops):
    def val_dataloader(self):
        return DataLoader(range(1))

    def validation_step(self, batch):
        if not hasattr(self, "tally"):
            self.tally, self.kind = Tally(), namedtuple("Kind", "a")
        self.tally.total += 1
        self.kept = self.trainer

    def on_train_end(self):
        print(f"validated {self.tally.total} times")


@pytest.mark.thorough
def test_what_the_sanity_check_has_made_comes_back_without_a_note():
    output = train(MadeInTheSanityCheck, "run", "model.stop_at=15", expect=143)
    output += command("resume", "run").output
    assert "validated 3 times" in output
    assert "note:" not in output


class Decides(Stops):
    def __init__(self, stop_at=None):
        super().__init__(stop_at)
        self.reset, self.kept, self.numbers = 0, 0, iter(range(1000))

    def on_before_optimizer_step(self, optimizer):
        self.reset, self.kept = self.reset + 1, self.kept + 1
        self.latest = lambda number=next(self.numbers): number  # noqa: B008

    def on_load_checkpoint(self, checkpoint):
        self.reset = 0

    def on_train_end(self):
        print(f"reset {self.reset}, kept {self.kept}, at {self.global_step}")


def test_what_is_lost_is_named_once_and_the_users_hook_wins():
    output = train(Decides, "run", "model.stop_at=15", expect=143)
    (note,) = [it for it in output.splitlines() if "no checkpoint can hold" in it]
    assert "model.numbers (an iterator)" in note
    assert "model.latest (a function)" in note
    left = 24 - checkpoint("run")["global_step"]
    assert f"reset {left}, kept 24, at 24" in command("resume", "run").output
