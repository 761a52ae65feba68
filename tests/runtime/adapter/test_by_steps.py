from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from beside_one import beside_one, results, train
from collective_cases import WithoutStatistics
from torch.utils.data import DataLoader, default_collate

from warm import checkpoint, command, linux, show_lightnings_log

pytestmark = linux


class Validated(WithoutStatistics):
    def val_dataloader(self):
        return DataLoader(self.train_dataloader().dataset, 96)

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch))

    def on_validation_end(self):
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            with Path(self.logger.log_dir, "out-validated").open("a") as file:
                print(self.global_step, file=file)

    def on_save_checkpoint(self, checkpoint):
        print("saved at", self.global_step)


def validated(folder="many"):
    return [*map(int, results(folder)[1]["out-validated"].split())]


def test_steps_are_counted_validated_and_saved_across_epochs_on_any_devices():
    steps = "trainer.max_steps=20", "run.validate_steps=7", "run.checkpoint_steps=5"
    output = beside_one(Validated, *steps, per_step=2)
    assert validated() == [7, 14, 20]
    assert all(f"saved at {it}\n" in output for it in (5, 10, 15, 20))
    assert "step 20/20" in output
    assert "epoch" not in output.partition("\nstep:")[2]
    assert "after 20 of 20 steps" in Path("many/report.html").read_text()


@pytest.mark.thorough
def test_a_resumed_run_validates_at_the_same_steps():
    steps = "trainer.max_steps=40", "run.validate_steps=7", "model.stop_at=14"
    train(Validated, *steps, ranks=1, expect=143)
    command("resume", "many")
    assert validated() == [7, 14, 21, 28, 35, 40]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        (["trainer.max_steps=30"], [24, 30]),
        (["trainer.max_steps=24"], [24]),
        (["trainer.val_check_interval=10", "trainer.max_epochs=1"], [10, 20, 24]),
        (["trainer.check_val_every_n_epoch=2", "trainer.max_epochs=3"], [48, 72]),
    ],
)
@pytest.mark.thorough_except("*steps0*")
def test_the_last_weights_are_validated_once(settings, steps):
    train(Validated, *settings, ranks=1)
    assert validated() == steps


@pytest.mark.thorough
@pytest.mark.parametrize(("interval", "rate"), [("step", 0.5**6), ("epoch", 0.5**2)])
def test_the_top_level_scheduler_steps_as_told(interval, rate):
    nodes = [
        "optimizer={_target_: torch.optim.SGD, lr: 0.01}",
        "lr_scheduler={_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.5}",
    ]
    settings = f"lr_scheduler.interval={interval}", "run.batches_per_step=8"
    train(Validated, *nodes, *settings, ranks=1)
    found = checkpoint("many")["optimizer_states"][0]["param_groups"][0]["lr"]
    assert found == pytest.approx(0.01 * rate)


@dataclass(frozen=True)
class Frozen:
    inputs: torch.Tensor
    targets: torch.Tensor


class Silent(WithoutStatistics):
    def train_dataloader(self):
        rows = super().train_dataloader().dataset
        return DataLoader(rows, 8, collate_fn=lambda it: Frozen(*default_collate(it)))

    def training_step(self, batch):
        loss = self.loss([batch.inputs, batch.targets])
        print(f"loss {loss.item():.4g}")
        return loss


def test_a_run_that_logs_nothing_ends_with_its_loss_and_each_notice_comes_once(monkeypatch):
    show_lightnings_log(monkeypatch)
    notices = "trainer.precision=bf16-mixed", "trainer.limit_train_batches=1.0"
    output = train(Silent, *notices, "run.batches_per_step=2", ranks=1)
    assert f"finished: last_loss={output.rpartition('loss ')[2].split()[0]}" in output
    assert output.count("Automatic Mixed Precision") == output.count("100% of the batches") == 1
