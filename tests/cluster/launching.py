"""What the tests of the real launchers share."""

import json
import subprocess
import sys
from pathlib import Path

import torch

import faults
import fragile
from warm import checkpoint, summary

SETTINGS = ["fragile.yaml", "trainer.max_epochs=6", "run.threads=1"]
SLOWLY = [*SETTINGS, "model.pause=0.15"]
PROGRAM = [sys.executable, "-m", "groundrod"]


def run(*words, expect=0):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(words, text=True, timeout=240, check=False, **pipes)
    assert done.returncode == expect, done.stdout
    return done.stdout


def only_run():
    (folder,) = Path("runs").iterdir()
    return folder


def has_saved():
    return any(Path().glob("runs/*/checkpoints/last.ckpt"))


def plan_of(folder):
    return json.loads((folder / "plan.json").read_bytes())


def assert_same_run(folder, unbroken, tolerance=1e-4):
    """The devices may have differed."""
    assert summary(folder)["status"] == "finished"
    ours, theirs = (checkpoint(it)["state_dict"] for it in (folder, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    # A step's value with sync_dist is the mean over however many ranks there are.
    rows = ([it | {"train/loss_step": 0} for it in fragile.rows(at)] for at in (folder, unbroken))
    torch.testing.assert_close(*rows, rtol=0, atol=1e-3)


def assert_equals(folder, unbroken, launches):
    """Require one finished run and one W&B run, with the unbroken run's weights and rows."""
    log = (folder / "train.log").read_text()
    assert summary(folder)["status"] == "finished", log
    assert log.count("resumed from last.ckpt") == launches - 1, log
    assert faults.same_weights(folder, unbroken), log
    steps = [[row["step"] for row in fragile.rows(each)] for each in (folder, unbroken)]
    assert steps[0] == steps[1]
    ids = [path.name.rpartition("-")[2] for path in folder.glob("wandb/offline-run-*")]
    assert ids == [summary(folder)["wandb_id"]] * launches
    assert not faults.survivors(faults.working_in(Path.cwd()))
