"""`check` names the first thing in which two ranks depart from one process."""

from pathlib import Path

import numpy as np
import pytest
import torch
from same_modules import ClipsEachBatch as ClipsEachBatch
from same_modules import Noisy, Typical, Unscheduled
from torch.utils.data import DataLoader

import corpus
from warm import linux

pytestmark = linux


class CarriesState(Unscheduled):
    def on_train_epoch_start(self):
        self.hidden, self.losses = torch.zeros(8), []

    def training_step(self, batch, batch_idx):
        self.losses.append(batch[1].mean())
        x = batch[0] * (1 + self.hidden)
        self.hidden = x.mean(0)
        return self.loss((x, batch[1]))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hidden"] = self.hidden


class CountsUses(Unscheduled):
    def __init__(self):
        super().__init__()
        self.register_buffer("uses", torch.zeros(8))

    def training_step(self, batch, batch_idx):
        self.uses += (batch[0] > 0).sum(0)
        return self.loss(batch)


class DecaysEachBatch(Unscheduled):
    def on_train_batch_start(self, batch, batch_idx):
        self.spare.data.mul_(1 - 1 / len(batch[0]))

    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Parameter(torch.ones(3), requires_grad=False)


class ScalesItsRate(Unscheduled):
    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= self.trainer.world_size


class DataByRank(Unscheduled):
    def train_dataloader(self):
        return DataLoader(Noisy(64, seed=self.global_rank), 8)


class KeepsAGenerator(Typical):
    def __init__(self):
        super().__init__()
        self.noise = np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + self.noise.random())


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def on_two_ranks(name, *words):
    result = corpus.check(f"test_check_steps.{name}", *words)[1]
    (rehearsal,) = (it for it in result["rehearsals"] if it["name"] == "on two ranks")
    assert not [it for it in rehearsal["unchecked"] if "steps" in it]
    return [it for it in result["findings"] if it["rehearsal"] == "on two ranks"]


@pytest.mark.parametrize(
    ("name", "severity", "line", "words"),
    [
        ("CarriesState", "error", "self.hidden = x.mean", "different values of model.hidden"),
        ("ClipsEachBatch", "error", "nn.utils.clip_grad", "gradient of model.body.0.weight"),
        ("DecaysEachBatch", "warning", "self.spare.data.mul_", "the weight model.spare"),
        ("ScalesItsRate", "warning", "def configure_optimizers", "lr of group 0 is 0.02, but 0.01"),
        ("DataByRank", "error", "def train_dataloader", "the ranks have different data"),
    ],
    ids=lambda it: it if it[0].isupper() else "",
)
@pytest.mark.thorough_except("CarriesState*", "ClipsEach*")
def test_the_first_difference_is_named_with_its_line(name, severity, line, words):
    (finding,) = on_two_ranks(name)
    assert finding["severity"] == severity
    assert finding["code"].startswith(line)
    assert words in finding["message"]


@pytest.mark.thorough
def test_a_buffer_that_is_combined_makes_no_difference():
    assert on_two_ranks("CountsUses") == []


@pytest.mark.parametrize("words", [[], ["run.batches_per_step=5"]], ids=["default", "set"])
@pytest.mark.thorough_except("default")
def test_shuffling_noise_and_batch_norm_make_no_difference(words):
    assert on_two_ranks("KeepsAGenerator", *words) == []
