"""Train a module on one process and on several ranks, and compare all that they leave."""

import csv
import inspect
from pathlib import Path

import pytest
import torch

from warm import baseline, checkpoint, command

CONFIG = "trainer: {accelerator: cpu, max_epochs: 2, log_every_n_steps: 2}\nrun: {threads: 1}\n"


def words(module, ranks, *settings):
    Path("beside.yaml").write_text(CONFIG)
    strategy = "ddp_fork" if ranks > 1 else "auto"
    devices = [f"trainer.strategy={strategy}", f"trainer.devices={ranks}"]
    return [
        "beside.yaml",
        f"model._target_={module.__module__}.{module.__name__}",
        *devices,
        *settings,
    ]


def train(module, *settings, ranks=2, expect=0):
    return command("train", *words(module, ranks, *settings), "run.dir=many", expect=expect).output


def results(folder):
    with Path(folder, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = [it for it in rows[0] if it.startswith(("train/", "val/"))]
    logged = {(row["step"], name): float(row[name]) for row in rows for name in names if row[name]}
    return logged, {it.name: it.read_text() for it in Path(folder).glob("out-*")}


def assert_as_one_process():
    (logged, files), (expected, their_files) = results("many"), results("one")
    assert logged == pytest.approx(expected, abs=1e-4), (logged, expected)
    assert files == their_files, (files, their_files)
    ours, theirs = checkpoint("many"), checkpoint("one")
    assert ours["global_step"] == theirs["global_step"]
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=1e-5)


def beside_one(module, *settings, ranks=2, per_step=2):
    """Return what the ranks print."""
    settings = (*settings, f"run.batches_per_step={per_step}")
    baseline("one", *words(module, 1, *settings))
    output = train(module, *settings, ranks=ranks)
    assert_as_one_process()
    assert "warning" not in output, output
    return output


def line_of(module, text):
    lines, first = inspect.getsourcelines(module)
    number = first + next(it for it, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getfile(module)).name}:{number}"
