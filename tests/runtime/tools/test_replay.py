"""`replay`, of runs whose module has dropout, BatchNorm and shuffled, augmented rows."""

import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from warm import command, contents, launch, linux, summary, wait

pytestmark = linux

TASK = """\
import os, time, torch, lightning
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

class Rows(Dataset):
    def __len__(self):
        return 48
    def __getitem__(self, index):
        x = torch.arange(4.0).add(index).sin() + torch.rand(4)
        return {"x": x * float("nan") if os.environ["SPOILT"] == f"row {index}" else x, "id": index}

class Net(lightning.LightningModule):
    def __init__(self, workers=0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        self.workers = workers
    def is_due(self, fault):
        return os.environ["SPOILT"] == f"{fault} {self.current_epoch}.{self.number}"
    def training_step(self, batch, batch_idx):
        self.number = batch_idx
        out = self.net(batch["x"])
        out.masked_fill(out > 0, -torch.inf).exp()  # does no harm
        loss = out.square().mean()
        seen = f"seen {self.global_step} {batch['id'].tolist()} {loss:.4f}\\n"
        os.write(1, seen.encode())
        if self.is_due("forward"):
            loss = loss + (-loss).log()  # the forward line
        if self.is_due("backward"):
            loss = loss + (loss * 0).sqrt()  # the backward line
        if self.is_due("optimizer"):
            self.trainer.optimizers[0].param_groups[0]["lr"] = float("inf")
        if self.is_due("raise"):
            culprit = 6 * 7
            out @ torch.ones(culprit)
        if self.is_due("sleep"):
            open("asleep", "w").close()
            time.sleep(60)
        return loss
    def validation_step(self, batch):
        if self.is_due("validation"):
            raise KeyError("in validation")
    def on_train_epoch_end(self):
        torch.save(self.state_dict(), "weights.pt")
    def train_dataloader(self):
        return DataLoader(Subset(Rows(), range(8, 48)), 4, shuffle=True, num_workers=self.workers)
    def val_dataloader(self):
        return DataLoader(Subset(Rows(), [0]))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)
"""

SCRIPT = """
import wandb
from lightning.pytorch.callbacks import ModelCheckpoint

if __name__ == "__main__":
    print("a launch", file=open("launches", "a"), flush=True)
    print("W&B is disabled:", wandb.init(mode=os.environ.get("MODE", "disabled")).disabled)
    model = Net(workers=1)
    model.hparams.rows = Rows()  # its checkpoints can be loaded only within the script
    for epochs in (1, 3):
        trainer = lightning.Trainer(
            max_epochs=epochs, num_sanity_val_steps=0, callbacks=ModelCheckpoint("kept")
        )
        try:
            trainer.fit(model)
        finally:
            print(f"after the fit of {epochs}")
"""

MANUAL = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Rows()[it] for it in range(torch.utils.data.get_worker_info().id, 40, 2))

class Manual(Net):
    def training_step(self, batch, batch_idx):
        for turn, optimizer in enumerate(self.optimizers()):
            self.manual_backward(super().training_step(batch, batch_idx if turn else -1))
            optimizer.step()
            self.zero_grad()
    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[it].parameters()) for it in (0, 3)]

model = Manual()
model.automatic_optimization = False
trainer = lightning.Trainer(max_epochs=2, limit_val_batches=0)
trainer.fit(model, DataLoader(Stream(), 4, num_workers=2))
"""


@pytest.fixture(autouse=True)
def task(monkeypatch, tmp_path_factory):
    Path("spoilt.py").write_text(TASK)
    Path("spoilt.yaml").write_text(
        "model: {_target_: spoilt.Net}\ntrainer: {max_epochs: 4, num_sanity_val_steps: 0}\n"
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("t")))


def train(fault="", *settings):
    os.environ["SPOILT"] = fault
    config = () if "--" in settings else ("spoilt.yaml",)
    return command("train", *config, "run.dir=run", *settings, expect=int(bool(fault))).output


def replay(*words, expect=0, typed=""):
    """Also require that no file has changed."""
    before, stdin = contents("."), sys.stdin
    with tempfile.TemporaryFile("w+") as sys.stdin:
        sys.stdin.write(typed)
        sys.stdin.seek(0)
        try:
            output = command("replay", "run", *words, expect=expect).output
        finally:
            sys.stdin = stdin
    assert contents(".") == before
    return output


def seen(output, step):
    """Return the rows and the loss of each batch of a step."""
    found = re.findall(rf"seen {step} (\[.*?\]) (\S+)", output)
    return sorted((json.loads(rows), float(loss)) for rows, loss in found)


def line_of(text):
    return f"spoilt.py:{TASK[: TASK.index(text)].count(chr(10)) + 1}"


def test_any_step_is_taken_again_from_the_nearest_checkpoint():
    trained = train("", "model.workers=1")
    for step, start, first in ((39, "previous.ckpt", 30), (13, "the start", 0)):
        output = replay("--step", step)
        assert f"replaying step {step} of run, from {start}\n" in output
        assert output.partition("\nseen ")[2].startswith(f"{first} ")
        assert seen(output, step) == seen(trained, step) != []
        assert output.endswith(f"step {step} raised nothing.\n")
        assert not seen(output, step + 1)
    assert not list(Path(tempfile.gettempdir()).glob("replay-*"))
    assert "run has not failed.\n  try: --step N" in replay(expect=2)
    assert "has no step 40. Its last was step 39" in replay("--step", 40, expect=2)
    assert "at least 0" in replay("--step=-1", expect=2)


@pytest.mark.parametrize(
    ("fault", "failed", "operation"),
    [
        ("forward", 13, f"log, which gave nan in the forward pass, from {line_of('forward line')}"),
        (
            "backward",
            14,
            "div of SqrtBackward0, which gave inf in the backward pass, from "
            + line_of("backward line"),
        ),
        ("optimizer", 14, f"in the optimizer's step, from {line_of('def configure_opt')}"),
    ],
)
def test_a_nan_is_traced_to_its_batch_and_operation(fault, failed, operation):
    trained = train(f"{fault} 1.3")
    assert f"at step {failed}.\n  try: `replay RUN --step {failed}`" in trained
    assert re.search("to debug: .* replay run\n", trained)
    assert summary("run")["failed_step"] == failed

    output = replay(expect=1)
    ((rows, _),) = seen(trained, 13)
    assert "from last.ckpt" in output
    assert re.search(f"at step 13.\n  The first operation .*{operation}", output)
    assert f"batch 3 of epoch 1.\n  Its rows are {[it - 8 for it in rows]} of the Subset" in output
    assert f"Those are {rows} of the Rows" in output
    assert "The batch itself" not in output
    assert torch.load(re.search("saved in (.*)", output)[1])["id"].tolist() == rows


def test_a_bad_row_is_named_among_the_batches_of_a_step():
    train("row 20", "trainer.accumulate_grad_batches=5")
    output = replay("--pdb", expect=1, typed="p batch['id'].tolist().count(20) * 'here'\n")
    assert "not finite: batch['x'] holds NaN or infinity, in rows [12]." in output
    assert output.count("That was batch") == 1
    assert "(Pdb) 'here'" in output


def test_weights_that_fail_before_a_save_are_blamed_on_the_last_step():
    assert "by step 20.\n  try: `replay RUN --step 19`" in train("backward 1.9")
    assert "NaN or infinite at step 19" in replay(expect=1)


def test_a_nan_before_the_traced_steps_names_its_step():
    train("", "run.checks=off")
    os.environ["SPOILT"] = "backward 0.2"
    assert re.search("batch 2 of epoch 0.*try: --step 2,", replay("--step=9", expect=1), re.S)


def test_the_debugger_opens_on_an_error_and_at_a_named_step():
    train("raise 2.4")
    output = replay("--pdb", expect=1, typed="p culprit\n")
    assert f"error: rank 0 failed at {line_of('out @')}" in output
    assert "(Pdb) 42" in output
    assert "(Pdb) (22, 2)" in replay("--step=22", "--pdb", typed="self.global_step, batch_idx\nc\n")
    assert "error" not in replay("--step=22", "--pdb", typed="q\n", expect=1)
    assert "failed at step 24, so it has no step 25" in replay("--step=25", expect=2)
    os.environ["SPOILT"] = ""
    assert "step 24 raised nothing" in replay()
    command("resume", "run")
    assert summary("run")["failed_step"] is None


def test_an_error_in_the_last_validation_is_replayed():
    train("validation 3.9")
    assert "KeyError: 'in validation'" in replay(expect=1)
    os.environ["SPOILT"] = ""
    assert "training has ended, and nothing was raised" in replay()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_and_leaves_nothing(number):
    train("raise 0.4")
    os.environ["SPOILT"], before = "sleep 0.2", contents(".")
    pid, end = launch(["replay", "run"], 1), time.monotonic() + 60
    while not Path("asleep").exists() and time.monotonic() < end:
        time.sleep(0.01)
    os.kill(pid, number)
    assert wait(pid) == 128 + number
    assert contents(".") == before


def test_a_script_passes_its_first_fit_and_ends_at_the_step():
    Path("train.py").write_text(TASK + SCRIPT)
    trained = train("forward 2.1", "--", "train.py")
    os.environ["MODE"] = "offline"
    output = replay(expect=1)
    assert "W&B is disabled: True" in output
    assert "replaying step 21 of run, from last.ckpt\n" in output
    assert seen(output, 21) == seen(trained, 21) != []
    assert re.search("log, which gave nan in the forward pass, from train.py:", output)
    assert "after the fit of 1" in output
    assert "after the fit of 3" not in output
    assert seen(replay("--step=3"), 3)[0] in seen(trained, 3)


def test_manual_steps_on_a_stream_that_its_workers_split():
    Path("train.py").write_text(TASK + MANUAL)
    trained = train("forward 1.2", "--", "train.py")
    output = replay(expect=1)
    assert "the loss became nan at step 25" in trained
    assert "the loss became nan at step 25" in output
    assert seen(output, 25) == seen(trained, 25) != []
    assert "That was batch 2 of epoch 1.\n  The batch is saved in" in output


@pytest.mark.parametrize(
    ("ranks", "settings", "steps"),
    [
        (2, ["trainer.accumulate_grad_batches=2"], (4, 11)),
        pytest.param(3, ["run.batches_per_step=2"], (6, 19), marks=pytest.mark.thorough),
    ],
)
def test_a_step_of_several_ranks_is_taken_on_one_process(ranks, settings, steps):
    trained = train("", "trainer.strategy=ddp_fork", f"trainer.devices={ranks}", *settings)
    for step, start in zip(steps, ("the start", "previous.ckpt"), strict=True):
        output = replay("--step", step)
        assert f"from {start}" in output
        again, first = seen(output, step), seen(trained, step)
        assert [rows for rows, _ in again] == [rows for rows, _ in first] != []
        assert [it for _, it in again] == pytest.approx([it for _, it in first], abs=2e-4)


def test_a_nan_on_one_of_three_ranks_is_found_without_a_checkpoint():
    trained = train("row 20", "trainer.strategy=ddp_fork", "trainer.devices=3")
    assert not Path("run/checkpoints/last.ckpt").exists()
    step, output = summary("run")["failed_step"], replay(expect=1)
    assert f"the loss became nan at step {step}." in trained
    assert f"the loss became nan at step {step}." in output
    number = int(re.search(r"That was batch (\d+) of epoch 0", output)[1])
    assert f"on rank {number % 3}" in trained
    assert (number // 3, "in rows [12]" in output) == (step, True)


def test_steps_that_depend_on_the_ranks_are_refused():
    Path("train.py").write_text(TASK + MANUAL)
    train("forward 0.1", "trainer.strategy=ddp_fork", "trainer.devices=2", "--", "train.py")
    assert "of run's 2 ranks, because manual optimization" in replay(expect=2)


def test_hogwild_is_refused():
    settings = "trainer.strategy=hogwild", "trainer.devices=2"
    assert "replay" not in train("forward 0.1", *settings).replace(str(Path.cwd()), "")
    assert "Hogwild, whose steps depend on its workers' timing" in replay("--step=0", expect=2)
