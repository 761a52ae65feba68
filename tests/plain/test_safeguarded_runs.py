"""What a run does with a safeguard's finding, and the cases that don't fit the table."""

import html
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch.utils.checkpoint import checkpoint as recompute
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler

import fragile
import plain_modules
from harness import finish, start
from situations import Outcome, line_of
from warm import checkpoint, command, linux, summary

pytestmark = linux
TWO = ("trainer.strategy=ddp_fork", "trainer.devices=2")


def words(module, *settings):
    Path("plain.yaml").write_text("trainer: {accelerator: cpu, max_epochs: 2}\n")
    return ["plain.yaml", f"model._target_={module.__module__}.{module.__name__}", *settings]


def train(module, *settings, folder="run", **options):
    return command("train", *words(module, f"run.dir={folder}", *settings), **options).output


def ranks(folder="run"):
    return Outcome.read(0, "", folder).ranks


class EditsLate(plain_modules.EditsOnRankZero):
    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            super().on_train_epoch_end()


def test_drift_stops_the_run_before_a_checkpoint_is_replaced():
    assert "different values of head.weight" in train(EditsLate, *TWO, expect=1)
    assert checkpoint("run")["state_dict"]["head.weight"].abs().max() > 0.01


def test_rate_that_one_rank_changes_is_named():
    output = train(SlowsAlone, *TWO, expect=1)
    assert "different values of the learning rate of optimizer 0, group 0" in output


class SlowsAlone(plain_modules.Ordinary):
    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 1 + self.global_rank


def test_warning_is_repeated_at_the_end_and_kept():
    output = train(plain_modules.EditsOnRankZero, *TWO, "run.checks=warn")
    (warning,) = summary("run")["warnings"]
    assert "head.weight" in warning
    assert output.count(warning) == 2
    assert output.rindex(warning) > output.rindex("\nepoch ")
    assert warning in html.unescape(Path("run/report.html").read_text("utf-8"))


def test_checks_can_be_switched_off_and_the_repairs_stay():
    output = train(plain_modules.EditsOnRankZero, *TWO, "run.checks=off")
    plan = json.loads(Path("run/plan.json").read_text())
    assert (summary("run")["warnings"], plan["safeguards"]) == ([], [])
    assert output.count("metrics are pooled by name") == 1
    assert [len(rank["val"]) for rank in ranks()] == [6, 6]


@pytest.mark.parametrize("strategy", [(), TWO])
@pytest.mark.parametrize(
    ("module", "monitor", "fix"),
    [
        (plain_modules.Ordinary, "val/los", "val/loss"),
        (plain_modules.TwoLoaders, "val/square", "run.monitor=val/square/dataloader_idx_1"),
    ],
)
def test_bad_monitor_is_refused_at_the_sanity_check(module, monitor, fix, strategy):
    output = train(module, f"run.monitor={monitor}", *strategy, expect=1)
    assert fix in output.partition("error: ")[2]
    assert "Traceback" not in output
    assert summary("run")["global_step"] == 0


class LogsTheMeanLater(plain_modules.TwoLoaders):
    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.log("val/square", 1.0)
            self.log("val/squared", 1.0)


@pytest.mark.parametrize("monitor", ["val/square", "val/squared"])
def test_monitor_that_the_sanity_check_doesnt_log_raises_no_alarm(monitor):
    train(LogsTheMeanLater, f"run.monitor={monitor}")
    assert (summary("run")["metrics"][monitor], summary("run")["warnings"]) == (1, [])


class LogsAfterAWarmUp(plain_modules.Ordinary):
    def on_validation_epoch_end(self):
        if self.current_epoch > 0:
            self.log("distance", 1.0)


@pytest.mark.parametrize("epochs", [1, 2])
def test_monitor_may_start_late_and_is_missed_only_at_the_end(epochs):
    train(LogsAfterAWarmUp, "run.monitor=distance", f"trainer.max_epochs={epochs}", *TWO)
    assert Path("run/checkpoints/best.ckpt").exists() == (epochs == 2)
    assert len(summary("run")["warnings"]) == (epochs == 1)


class PreparesAMean(plain_modules.Ordinary):
    mean, downloaded = 0.0, False

    def prepare_data(self):
        self.mean, self.downloaded, self.never_used = 5.0, True, [1]


def test_default_that_prepare_data_replaces_on_one_rank_stops_the_run():
    assert "sets self.mean" in train(PreparesAMean, *TWO, expect=1)
    shutil.rmtree("run")
    train(PreparesAMean, *TWO, "run.checks=warn")
    assert ["sets self.mean" in text for text in summary("run")["warnings"]] == [True]


class Curriculum(plain_modules.Ordinary):
    def train_dataloader(self):
        return DataLoader(plain_modules.table(48), 4, sampler=SubsetRandomSampler(range(16)))

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.sampler.indices = range(32, 48)


def test_sampler_is_run_after_the_hooks_that_may_change_it():
    train(Curriculum, *TWO)
    batches = Outcome.read(0, "", "run").batches(0)
    assert sorted(row for batch in batches for row in batch) == list(range(32, 48))


class Paired(plain_modules.Ordinary):
    def train_dataloader(self):
        return [DataLoader(plain_modules.table(size), 4) for size in (40, 12)]

    def on_train_batch_start(self, batch, batch_idx):
        self.seen["train"].append([len(each[0]) for each in batch])

    def training_step(self, batch, batch_idx):
        return self.loss(batch[0]) + self.loss(batch[1])


def test_batches_of_several_loaders_keep_their_size():
    train(Paired, *TWO)
    assert [rank["train"] for rank in ranks()] == [[[4, 4]] * 10] * 2


class Generated(IterableDataset):
    def __iter__(self):
        return ((features, torch.zeros(()), 0) for features in torch.randn(40, 4))


class Generates(plain_modules.Ordinary):
    def train_dataloader(self):
        return DataLoader(Generated(), 8)


class ShuffledShare(IterableDataset):
    def __iter__(self):
        order = torch.randperm(200)[torch.distributed.get_rank() :: 2]
        return iter(Subset(plain_modules.table(200), order.tolist()))


class SplitsAfterShuffling(plain_modules.Ordinary):
    def train_dataloader(self):
        return DataLoader(ShuffledShare(), 10)


class Noisy(IterableDataset):
    def __iter__(self):
        return ((row + torch.randn(4), *rest) for row, *rest in plain_modules.table(50))


class Augments(plain_modules.Ordinary):
    def train_dataloader(self):
        return DataLoader(Noisy(), 8)


@pytest.mark.parametrize(
    ("module", "rows"), [(Generates, 40), (SplitsAfterShuffling, 200), (Augments, 50)]
)
@pytest.mark.parametrize("strategy", ["ddp_fork", "hogwild"])
def test_stream_that_draws_random_numbers_repeats_no_row(module, rows, strategy):
    train(module, f"trainer.strategy={strategy}", "trainer.devices=2")
    assert not summary("run")["warnings"]
    read = [row for rank in ranks() for epoch, batch in rank["train"] if not epoch for row in batch]
    assert len(read) == rows
    assert module is Generates or len(set(read)) == rows


class RecomputesTwice(plain_modules.Ordinary):
    def forward(self, features):
        hidden = self.backbone(features)
        return sum(recompute(self.head, hidden, use_reentrant=True)[:, 0] for _ in range(2))


@pytest.mark.parametrize(
    ("module", "setting", "fix"),
    [
        (RecomputesTwice, "run.seed=0", "try: checkpoint(..., use_reentrant=False)"),
        (plain_modules.Ordinary, "trainer.val_check_interval=9", "each has 1/2 of them"),
        (plain_modules.Ordinary, "trainer.limit_val_batches=0.2", "each has 1/2 of them"),
    ],
)
def test_error_that_only_several_ranks_have_gets_its_cause(module, setting, fix):
    assert fix in train(module, setting, *TWO, expect=1)


class Unpacks(plain_modules.Ordinary):
    def __init__(self):
        super().__init__()
        self.height, self.width = 3, 32, 32


def test_error_in_a_constructor_has_its_line():
    line = Unpacks.__init__.__code__.co_firstlineno + 2
    assert f"{Path(__file__).name}:{line}" in train(Unpacks, expect=2)


@pytest.mark.preloaded
def test_plan_gives_no_cpu_to_workers_that_plain_loaders_dont_have():
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    settings = words(plain_modules.Ordinary, "trainer.accelerator=auto")
    plan = json.loads(finish(start("plan", *settings, "--gpus=1", "--cpus=8", "--json")).output)
    assert (plan["num_workers"], plan["threads"], plan["sets_workers"]) == (0, 8, False)


class Gathers(plain_modules.OddRows):
    def on_validation_epoch_end(self):
        if self.current_epoch == 0 and not self.trainer.sanity_checking:
            self.seen["gathered"] = self.all_gather(torch.tensor(self.seen["val"])).tolist()


def test_all_gather_of_uneven_shares_has_each_row_once():
    train(Gathers, *TWO)
    assert [rank["gathered"] for rank in ranks()] == [list(range(7))] * 2
    assert summary("run")["warnings"] == []


class ClipsInBackward(plain_modules.Experts):
    def backward(self, loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01)


def test_overridden_backward_sees_the_averaged_gradients():
    train(ClipsInBackward, *TWO)
    assert ranks()[0]["weights"] == ranks()[1]["weights"]


class ResNet(plain_modules.Ordinary):
    def __init__(self):
        super().__init__()
        from torchvision.models.resnet import BasicBlock

        blocks = [torch.nn.Unflatten(1, (4, 1, 1)), BasicBlock(4, 4), torch.nn.Flatten()]
        self.backbone, self.head = torch.nn.Sequential(*blocks), torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        fragile.strike("step", self.global_rank, self.global_step)
        self.seen["frozen"] = not self.backbone[1].conv1.weight.requires_grad
        return self.loss(batch)

    def train_dataloader(self):
        return DataLoader(plain_modules.table(48), 4, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.02, momentum=0.9)

    def configure_callbacks(self):
        return BackboneFinetuning(unfreeze_backbone_at_epoch=1)


@pytest.mark.parametrize("strategy", ["ddp_fork", "hogwild"])
@pytest.mark.parametrize("stop", [8, 11, 14])  # in the epoch of the thaw, at its end, and later
@pytest.mark.thorough_except("11-ddp_fork", "8-hogwild")
def test_backbone_stays_unfrozen_after_a_resume(strategy, stop):
    settings = [f"trainer.strategy={strategy}", "trainer.devices=2", "trainer.max_epochs=4"]
    train(ResNet, *settings, fault=f"stop step 0 {stop}", expect=143)
    name = "backbone.1.conv1.weight"
    before = checkpoint("run")["state_dict"][name]
    command("resume", "run")
    first, second = ranks()
    assert (first["frozen"], second["frozen"], summary("run")["warnings"]) == (False, False, [])
    assert first["weights"] == second["weights"]
    assert not torch.equal(checkpoint("run")["state_dict"][name], before)
    assert len(checkpoint("run")["optimizer_states"][0]["param_groups"]) == 2


@pytest.mark.thorough
def test_ranks_of_a_launcher_that_wait_in_different_places_are_stopped():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(PYTHONPATH=str(Path(__file__).parent), WANDB_MODE="disabled")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    run = finish(start("train", *words(plain_modules.GathersOnRankZero), launcher=torchrun), 1)
    assert line_of("GathersOnRankZero", "all_gather") in run.output
