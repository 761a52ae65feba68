"""Stock callbacks, schedulers and loaders survive a stop and a kill, each at a seeded batch.

INTERRUPTIONS=N picks other batches.
"""

import inspect
import os
import random
from itertools import cycle

import pytest
import torch
from lightning.pytorch import Trainer, callbacks, seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch.optim import lr_scheduler

from groundrod.runtime.adapter.checkpointing import periodic

import ordinary
from forking import fork
from warm import baseline, checkpoint, command, linux, run_command, summary

pytestmark = linux
TWO = ["trainer.strategy=ddp_fork", "trainer.devices=2"]
PAIRS = list(
    (dict(zip(ordinary.CALLBACKS, cycle(ordinary.SCHEDULERS))) | ordinary.FOR_FINETUNING).items()
)


@pytest.fixture(autouse=True)
def saving_at_the_very_next_batch(monkeypatch):
    monkeypatch.setattr(periodic, "_MOST_BATCHES_BETWEEN_LOOKS", 1)


def train(folder, *settings, **options):
    return command("train", ordinary.config(), f"run.dir={folder}", *settings, **options)


def interrupt_and_compare(*settings, batches=16):
    train("whole", *settings)
    numbers = random.Random(f"{settings} {os.environ.get('INTERRUPTIONS', 0)}")
    first, second = sorted(numbers.sample(range(batches), 2))
    faults = numbers.sample(["stop", "SIGKILL"], 2)
    timer = f"run.checkpoint_every={numbers.choice([1e-6, 300])}"
    print(faults, first, second, timer)

    arguments = ("train", ordinary.config(), "run.dir=broken", *settings, timer)
    for action, batch in zip(faults, (first, second), strict=True):
        code, output = run_command(*arguments, fault=f"{action} batch 0 {batch}")
        print(output)
        # A stop waits for accumulated gradients, and so may pass the next fault by.
        assert code == {"stop": 143, "SIGKILL": 1}[action] or (code, batch) == (0, second)
        arguments = ("resume", "broken")
    output = command(*arguments).output
    assert "no saved position" not in output
    assert summary("broken")["status"] == "finished"

    ordinary.assert_same_run("whole", "broken")


def in_stock_lightning(callback, scheduler):
    def fit():
        seed_everything(0)
        model = ordinary.Model(scheduler=scheduler, callback=callback)
        trainer = Trainer(max_epochs=ordinary.EPOCHS, logger=CSVLogger("stock"), accelerator="cpu")
        trainer.fit(model)
        torch.save(model.eval().loss(ordinary.Rows(12).points).item(), "stock.pt")
        return 0

    assert os.waitpid(fork(fit, 1, 2), 0)[1] == 0
    return torch.load("stock.pt")


def test_the_table_has_every_callback_and_scheduler():
    abstract = {"Callback", "Checkpoint", "ProgressBar"}
    assert {name.partition("_")[0] for name in ordinary.CALLBACKS} | abstract >= {
        *callbacks.__all__
    }
    shipped = {name for name in lr_scheduler.__all__ if inspect.isclass(vars(lr_scheduler)[name])}
    assert {scheduler for _, scheduler in PAIRS} >= shipped - {"LRScheduler"}


@pytest.mark.parametrize(("callback", "scheduler"), PAIRS)
@pytest.mark.thorough_except("ModelCheckpoint-*", "EMA*", "Backbone*", "LearningRateFinder-*")
def test_callback_and_scheduler(callback, scheduler):
    expected = in_stock_lightning(callback, scheduler)
    interrupt_and_compare(f"model.callback={callback}", f"model.scheduler={scheduler}")
    assert summary("whole")["metrics"]["test/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loader", [name for name in ordinary.LOADERS if name != "fixed"])
@pytest.mark.thorough_except("shuffled", "buckets_with_workers", "stateful", "stream")
def test_loader(loader):
    reloaded = [f"trainer.reload_dataloaders_every_n_epochs={2 * (loader == 'resplit')}"]
    interrupt_and_compare(f"model.loader={loader}", *reloaded, "trainer.val_check_interval=4")


@pytest.mark.parametrize(
    ("loader", "callback"),
    [
        ("persistent", "BackboneFinetuning"),
        ("buckets", "ModelCheckpoint_monitored"),
        ("distributed", "ModelPruning"),
        ("stream", "EMAWeightAveraging"),
        ("stateful", "StochasticWeightAveraging"),
        ("unsized", "LearningRateFinder"),
    ],
)
@pytest.mark.thorough_except("buckets-*", "stream-*", "unsized-*")
def test_on_two_ranks(loader, callback):
    interrupt_and_compare(f"model.loader={loader}", f"model.callback={callback}", *TWO, batches=10)


def test_a_lasting_worker_that_counts_its_passes_resumes_right_after_a_resume():
    """A resume from the stream's own state leaves no earlier digest, and at first no new state."""
    settings = ["model.loader=stream_with_workers"]
    train("whole", *settings)
    train("broken", *settings, fault="stop batch 0 9", expect=143)
    saved = checkpoint("broken")
    stream = saved["run_position"]["ranks"][0]["loaders"][0]["stream"]
    assert len(stream["passes"]) > 1
    stream["marks"].clear()
    del stream["passes"][-1]["digests"][1]
    torch.save(saved, "broken/checkpoints/last.ckpt")
    command("resume", "broken")
    ordinary.assert_same_run("whole", "broken")


def test_data_that_is_split_anew_after_a_finder():
    interrupt_and_compare("model.loader=split", "model.callback=LearningRateFinder")


@pytest.mark.parametrize("first_release", [False, True])
def test_plateau_scheduler_after_a_stop_past_the_epochs_last_validation(first_release):
    settings = ["model.scheduler=ReduceLROnPlateau", "trainer.val_check_interval=4"]
    baseline("whole", ordinary.config(), *settings)
    train("broken", *settings, "run.checkpoint_every=1e-6", fault="SIGKILL batch 0 11", expect=1)
    assert checkpoint("broken")["global_step"] == 11
    if first_release:  # which saved no callback_metrics
        del (saved := checkpoint("broken"))["run_position"]["ranks"][0]["latest"]
        torch.save(saved, "broken/checkpoints/last.ckpt")
    command("resume", "broken")
    assert checkpoint("broken")["lr_schedulers"] == checkpoint("whole")["lr_schedulers"]
    assert checkpoint("whole")["lr_schedulers"][0]["_last_lr"][0] < 0.01
