"""Any number of ranks, and any resume between them, gives the run of one process."""

import csv
from pathlib import Path

import pytest
import torch

from warm import checkpoint, command, linux

pytestmark = linux
CONFIG = """\
trainer: {accelerator: cpu, max_epochs: 2, log_every_n_steps: 2, gradient_clip_val: 1}
run: {threads: 1}
"""


def on(ranks):
    strategy = "ddp_fork" if ranks > 1 else "auto"
    return [f"trainer.strategy={strategy}", f"trainer.devices={ranks}"]


def train(folder, module, ranks, *settings, expect=0):
    Path("same.yaml").write_text(CONFIG)
    words = [f"run.dir={folder}", f"model._target_=same_modules.{module}", *on(ranks), *settings]
    return command("train", "same.yaml", *words, expect=expect).output


def batches(folder):
    return sorted(Path(folder, "batches.txt").read_text().splitlines())


def logged(folder):
    with Path(folder, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = [it for it in rows[0] if it.startswith(("train/", "val/", "rows", "lr-"))]
    return {(row["step"], name): float(row[name]) for row in rows for name in names if row[name]}


def assert_same(folder, oracle="one", metrics=True):
    assert batches(folder) == batches(oracle)
    ours, theirs = checkpoint(folder), checkpoint(oracle)
    assert ours["global_step"] == theirs["global_step"]
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=1e-5)
    if metrics:
        assert logged(folder) == pytest.approx(logged(oracle), abs=1e-4)


@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (3, 2), (4, 0)])
@pytest.mark.thorough_except("3-2")
def test_a_typical_run_is_that_of_one_process(ranks, workers):
    settings = ["run.batches_per_step=4", "trainer.val_check_interval=7"]
    train("one", "Typical", 1, *settings)
    train("many", "Typical", ranks, f"model.workers={workers}", *settings)
    assert len(batches("many")) == 2 * 19
    assert_same("many")


@pytest.mark.parametrize("module", ["Typical", "ByBatchNumber", "Sparse"])
@pytest.mark.thorough_except("Typical")
def test_exact_sums_give_the_same_bits(module):
    settings = ["run.batches_per_step=5", "run.exact_sums=true", "trainer.gradient_clip_val=null"]
    train("one", module, 1, *settings)
    train("many", module, 3, *settings)
    ours, theirs = (checkpoint(it)["state_dict"] for it in ("many", "one"))
    assert [
        name for name in ours if not ours[name].equal(theirs[name]) and "running" not in name
    ] == []
    assert_same("many")


@pytest.mark.parametrize("module", ["Typical", "SizedByHand"])
@pytest.mark.thorough_except("Typical")
def test_by_default_two_ranks_are_one_process_that_accumulates(module):
    train("one", module, 1, "trainer.accumulate_grad_batches=2")
    train("two", module, 2)
    assert_same("two")


@pytest.mark.thorough
def test_a_callback_may_change_the_accumulation():
    train("one", "GrowingSteps", 1, "model.factor=2")
    train("two", "GrowingSteps", 2)
    assert_same("two")


CASES = {
    "WithHelper": ["trainer.use_distributed_sampler=false", "trainer.limit_val_batches=0"],
    "ShardedByHelper": [],
    "OddBatches": [],
    "OwnShuffle": ["trainer.limit_train_batches=5", "trainer.limit_val_batches=3"],
    "EndlessSampler": ["trainer.max_steps=5", "trainer.val_check_interval=4"],
    "Streamed": [],
    "Listed": ["trainer.limit_train_batches=0.7", "trainer.limit_val_batches=1"],
    "SeveralLoaders": [],
    "SeveralLoaders max_size": ["model.mode=max_size"],
    "SeveralLoaders min_size": ["model.mode=min_size"],
    "ByBatchNumber": ["model.momentum=null"],
    "NoisyGradients": ["trainer.check_val_every_n_epoch=null", "trainer.val_check_interval=11"],
    "WarmsUpByHand": [],
    "WithCallbacks": [],
    "KeepsTime": [],
    "LogsLate": [],
    "SizedByBatches": [],
    "Sparse": ["trainer.gradient_clip_val=null"],
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough_except(
    "OddBatches",
    "Streamed",
    "SeveralLoaders",
    "WithCallbacks",
    "Sparse",
    "LogsLate",
    "KeepsTime",
    "SizedBy*",
)
def test_two_ranks_share_a_step_of_three_batches(case):
    module, settings = case.split()[0], ["run.batches_per_step=3", *CASES[case]]
    train("one", module, 1, *settings)
    output = train("two", module, 2, *settings)
    assert "warning" not in output
    assert "depends on" not in output
    assert_same("two")


@pytest.mark.thorough
def test_more_ranks_than_a_step_has_batches():
    train("one", "WithCallbacks", 1)
    assert "would keep all busy" in train("two", "WithCallbacks", 2, "run.batches_per_step=1")
    assert_same("two")


def test_a_streams_workers_change_nothing():
    train("one", "Streamed", 1, "run.batches_per_step=2")
    train("two", "Streamed", 2, "model.workers=2")
    assert len(batches("two")) == 2 * 10
    assert_same("two")


@pytest.mark.parametrize(("ranks", "workers"), [(1, 3), (2, 0)])
def test_forks_have_their_own_position_in_an_open_file(ranks, workers):
    train("run", "ReadsOpenFile", ranks, f"model.workers={workers}", "trainer.max_epochs=1")
    assert len(batches("run")) == 10


@pytest.mark.parametrize(
    ("module", "first", "settings"),
    [
        ("Typical", 2, ["trainer.val_check_interval=3"]),
        ("ByBatchNumber", 2, ["trainer.accumulate_grad_batches=2"]),
        ("Streamed", 2, []),
        ("KeepsTime", 2, []),
        ("SizedByBatches", 2, []),
        ("SizedByHand", 3, ["trainer.max_epochs=3"]),
        ("SeveralLoaders", 1, []),
        ("OwnShuffle", 3, ["trainer.max_epochs=4"]),
    ],
)
@pytest.mark.thorough_except("Typical*")
def test_a_resume_on_other_devices_goes_on_with_the_same_run(module, first, settings):
    train("whole", module, first, *settings)
    train("parts", module, first, *settings, "model.stop_at=2", expect=143)
    then, last = (it for it in (1, 2, 3) if it != first)
    step = checkpoint("parts")["global_step"]
    command("resume", "parts", *on(then), f"model.stop_at={step + 1}", expect=143)
    assert checkpoint("parts")["global_step"] < checkpoint("whole")["global_step"]
    command("resume", "parts", *on(last), "model.stop_at=null")
    assert_same("parts", "whole")


def test_a_coin_is_the_same_on_all_ranks_and_noise_is_not():
    output = train("run", "CoinPicksOptimizer", 2, "trainer.gradient_clip_val=null")
    assert "depends on the number of devices, because manual optimization" in output
    noise = Path("run/noise.txt").read_text().splitlines()
    assert len(set(noise)) == len(noise) == 2 * 20


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("CoinPicksOptimizer", "manual optimization"),
        ("Gathers", "its training_step exchanges"),
        ("SplitsItself", "each rank's loader"),
        ("SpectralNorm", "with each batch it changes model.body.0.parametrizations.weight.0._u"),
        ("ClipsEachBatch", "with each batch it changes the gradient of body.0.weight in on_after"),
        ("AveragesAndReads", "with each batch it changes model.average in on_train_batch_end"),
    ],
)
@pytest.mark.thorough_except("CoinPicks*", "Spectral*")
def test_a_run_that_depends_on_its_devices_says_so_and_keeps_them(module, reason):
    settings = ["trainer.gradient_clip_val=null", "trainer.max_epochs=1"]
    assert f"because {reason}" in train("run", module, 2, *settings)
    before, further = checkpoint("run")["global_step"], [*on(1), "trainer.max_epochs=2"]
    refusal = command("resume", "run", *further, expect=2).output
    assert reason in refusal
    assert "run.batches_per_step=1" in refusal
    assert checkpoint("run")["global_step"] == before
    command("resume", "run", *further, "run.batches_per_step=1")
    assert checkpoint("run")["global_step"] > 2 * before
