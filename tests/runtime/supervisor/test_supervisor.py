import re
from pathlib import Path

import pytest
import yaml

from harness import finish, start, tiny_config, train

OUTSIDE = """
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

class Mine(LightningModule):
    def __init__(self, fail_on=-1):
        super().__init__()
        self.fail_on = fail_on
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        if self.global_rank == self.fail_on:
            raise KeyError("the real cause")
        return (self.weight - 2).square().sum()

    def on_train_epoch_end(self):
        self.print("said by the module")
        self.log("ended", 1.0 + self.current_epoch, prog_bar=True, sync_dist=True)

    def test_step(self, batch):
        self.log("weight", self.weight, batch_size=1)
        self.log("count", float(len(batch)), reduce_fx="sum")

    def train_dataloader(self):
        return DataLoader(range(40), batch_size=2)

    def test_dataloader(self):
        return DataLoader(range(7), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)
"""


@pytest.fixture
def outside():
    Path("elsewhere").mkdir()
    Path("elsewhere/mine.py").write_text(OUTSIDE)
    Path("elsewhere/mine.yaml").write_text("model:\n  _target_: mine.Mine\n")
    return ["elsewhere/mine.yaml", "trainer.devices=2", "trainer.accelerator=cpu"]


@pytest.mark.thorough
def test_outside_module_trains_from_its_class_name_alone(outside):
    run = train(*outside, "wandb.mode=disabled")
    assert run.metrics["weight"] == pytest.approx(2, abs=1e-3)
    assert run.metrics["count"] == 7  # a plain DataLoader, and no sample counted twice
    assert run.output.count("said by the module") == 3
    assert re.search(r"^epoch 1/3: 10/10 batches .* ended=1$", run.output, re.MULTILINE)
    assert run.rows[-1]["step"] == run.rows[-2]["step"] != "0"
    assert (run.folder / "train.log").read_text(encoding="utf-8") == run.output
    assert run.output.splitlines()[-2:] == ["finished: weight=2  count=7", f"run: {run.folder}"]
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["trainer"]["devices"] == 2
    assert "count=7" in finish(start("eval", run.folder)).output  # finds the module again


@pytest.mark.warm
@pytest.mark.preloaded
def test_error_in_one_rank_is_shown_once_and_fails_the_run(outside):
    run = train(*outside, "model.fail_on=1", expect=1)
    assert run.output.count("KeyError: 'the real cause'") == 1
    assert "rank 1" in run.output
    assert run.read("summary.json")["status"] == "failed"


@pytest.mark.parametrize("setting", ["run.sede=1", "trainer.strategy=dp"])
@pytest.mark.warm
def test_refusal_has_no_traceback_and_no_folder(setting):
    run = train(tiny_config(), setting, expect=2)
    assert run.output.startswith("error: ")
    assert "Traceback" not in run.output
    assert not Path("runs").exists()
