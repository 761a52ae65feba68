import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from groundrod.runtime.common.storage.run_folder import RunFolder
from groundrod.runtime.entries import planner

import fragile
from warm import baseline, checkpoint, command, contents, linux, offline_records, summary

pytestmark = linux
TWO = ["trainer.strategy=ddp_fork", "trainer.devices=2"]
HOGWILD = ["trainer.strategy=hogwild", "trainer.devices=2"]


def train(folder, *settings, **options):
    return command("train", fragile.config(), f"run.dir={folder}", *settings, **options)


def assert_same_run(first, second):
    weights = (checkpoint(folder)["state_dict"] for folder in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    for ours, theirs in zip(fragile.rows(first), fragile.rows(second), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    assert checkpoint(first, "best")["global_step"] == checkpoint(second, "best")["global_step"]


@pytest.mark.parametrize(
    ("settings", "faults"),
    [
        ([], ["stop step 0 3", "stop step 0 26"]),
        (["data.num_workers=2", "model.schedule=cycle"], ["stop step 0 26"]),
        (["trainer.accumulate_grad_batches=5", "trainer.val_check_interval=10"], ["stop step 0 6"]),
        (["model.manual=true", "model.schedule=none"], ["stop step 0 9"]),
        ([], ["raise validation 0 24"]),
        (["run.checkpoint_every=1e-6"], ["SIGKILL step 0 31"]),
        ([*TWO, "data.num_workers=1"], ["stop step 1 13"]),
        (["trainer.strategy=ddp_fork", "trainer.devices=3"], ["stop step 0 8", "raise step 2 19"]),
    ],
)
@pytest.mark.thorough_except("*faults[0256]")
def test_resumed_run_is_bit_identical(settings, faults):
    baseline("whole", fragile.config(), *settings)
    for number, fault in enumerate(faults):
        options = {"fault": fault, "expect": 143 if fault.startswith("stop") else 1}
        if number:
            run = command("resume", "broken", **options)
        else:
            run = train("broken", *settings, **options)
            assert 0 < checkpoint("broken")["global_step"] < summary("whole")["global_step"]
        assert "resume broken" in run.output
    shutil.move("broken", "moved")
    assert "warn" not in command("resume", "moved").output.lower()
    assert_same_run("whole", "moved")


@pytest.mark.thorough
def test_workers_from_a_fork_server_load_and_resume_like_forked_ones(monkeypatch):
    """As beside a GPU on Linux."""
    train("whole", "data.num_workers=1")
    facts = replace(planner.gather_facts(), accelerator_touched=True)
    monkeypatch.setattr(planner, "gather_facts", lambda: facts)
    run = train("broken", "data.num_workers=1", fault="stop step 0 26", expect=143)
    assert "worker_start_method=forkserver" in run.output
    assert "Traceback" not in run.output + command("resume", "broken").output
    assert_same_run("whole", "broken")


def test_larger_limits_extend_a_finished_run():
    baseline("whole", fragile.config())
    train("runs/short", "trainer.max_steps=30")
    assert "has finished" in command("resume").output
    command("resume", "trainer.max_steps=-1", "trainer.max_epochs=2")
    command("resume", "trainer.max_epochs=3")
    torch.testing.assert_close(*(checkpoint(f)["state_dict"] for f in ("whole", "runs/short")))
    assert sum("test/loss" in row for row in fragile.rows("runs/short")) == 1
    assert "max_epochs: 3" in Path("runs/short/config.yaml").read_text()


def test_overrides_beat_the_optimizers_and_schedulers_stored_values():
    train("flat", "model.schedule=none", "trainer.max_epochs=1")
    command("resume", "flat", "model.lr=0.5", "trainer.max_epochs=2")
    assert checkpoint("flat")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.5
    train("cycle", "model.schedule=cycle", "trainer.max_epochs=1")
    command("resume", "cycle", "trainer.max_epochs=3")
    assert checkpoint("cycle")["lr_schedulers"][0]["total_steps"] == 72


def test_overrides_that_cannot_apply_are_refused_and_change_nothing():
    train("run", "trainer.max_epochs=2")
    before = contents("run")
    for setting in ("run.seed=1", "model.width=3", "trainer.max_epochs=1", "run.dir=elsewhere"):
        assert "error: " in command("resume", "run", setting, expect=2).output
    assert "already holds a run" in train("run", expect=2).output
    assert "OneCycleLR" in command("resume", "run", "model.schedule=cycle", expect=2).output
    assert before == contents("run")
    command("resume", "run", "trainer.max_epochs=3")


def test_hogwild_keeps_optimizer_state_and_progress():
    train("run", *HOGWILD, "model.pause=0.03", fault="stop step 1 13", expect=143)
    stopped = checkpoint("run")
    steps = stopped["optimizer_states"][0]["state"][0]["step"]
    assert steps > stopped["global_step"] >= 12
    command("resume", "run")
    finished = checkpoint("run")
    assert finished["global_step"] == 36
    gained = finished["optimizer_states"][0]["state"][0]["step"] - steps
    assert gained == pytest.approx(2 * (36 - stopped["global_step"]), abs=3)
    assert [row["epoch"] for row in fragile.rows("run") if "val/loss" in row] == [0, 1, 2]


@pytest.mark.parametrize(
    ("first", "then"), [([], HOGWILD), (HOGWILD, TWO), (TWO, ["trainer.devices=1"])]
)
def test_run_goes_on_with_another_strategy(first, then):
    train("run", "model.schedule=cycle", *first, fault="stop step 0 14", expect=143)
    command("resume", "run", *then)
    assert [row["epoch"] for row in fragile.rows("run") if "val/loss" in row] == [0, 1, 2]
    schedule = checkpoint("run")["lr_schedulers"][0]
    assert schedule["last_epoch"] == schedule["total_steps"]


class Numbered(IterableDataset):
    def __iter__(self):
        return (torch.tensor([row / 100, random.random(), 0]) for row in range(98))


class Unsplit(fragile.Data):
    def train_dataloader(self):
        return DataLoader(Numbered(), 4)


class UnsplitWithAState(fragile.Data):
    def train_dataloader(self):
        return StatefulDataLoader(Numbered(), 4)


class NotesRows(fragile.Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        with Path(f"rows-{self.current_epoch}-{self.global_rank}").open("a") as file:
            print(*(100 * batch[:, 0]).round().int().tolist(), file=file)


@pytest.mark.parametrize("data", ["Unsplit", "UnsplitWithAState"])
def test_hogwild_deals_out_an_augmented_stream_across_a_resume(data):
    task = f"data._target_={__name__}.{data}", f"model._target_={__name__}.NotesRows"
    train("run", *HOGWILD, *task, "model.pause=0.03", fault="stop step 1 17", expect=143)
    command("resume", "run")
    # Within the broken epoch, the other worker goes on from rank 0's position.
    for epoch, rank in [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1)]:
        rows = Path(f"rows-{epoch}-{rank}").read_text().split()
        assert [*map(int, rows)] == [it for it in range(98) if it // 4 % 2 == rank]


@pytest.mark.parametrize("damage", ["truncated", "one bit"])
def test_damaged_checkpoint_is_named_and_the_previous_one_offered(damage):
    baseline("whole", fragile.config())
    train("run", fault="stop step 0 26", expect=143)
    last = Path("run/checkpoints/last.ckpt")
    content = bytearray(last.read_bytes())
    weight = checkpoint("run")["state_dict"]["net.0.weight"].numpy().tobytes()
    content[content.index(weight)] ^= 1
    last.write_bytes(content[:500] if damage == "truncated" else content)
    output = command("resume", "run", expect=2).output
    assert "last.ckpt is damaged" in output
    command(*output.partition("-m groundrod ")[2].split())
    assert_same_run("whole", "run")


def test_auto_continues_even_a_run_that_never_saved_or_has_finished():
    baseline("whole", fragile.config())
    train("run", "run.resume=auto", fault="SIGKILL step 0 5", expect=1)
    assert "resumed from the start" in train("run", "run.resume=auto").output
    train("run", "run.resume=auto")
    assert_same_run("whole", "run")


def test_early_stopping_still_holds():
    stopper = "{_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/loss, mode: max}"
    settings = [f"callbacks.stop={stopper}", "callbacks.stop.patience=1", "trainer.max_epochs=9"]
    train("run", *settings)
    stopped = summary("run")["global_step"]
    train("run", *settings, "run.resume=auto")
    assert summary("run")["global_step"] == stopped < 9 * 24


def test_two_launches_cannot_write_one_folder():
    train("run", "trainer.max_epochs=1")
    (held := RunFolder.find("run")).lock()
    assert "still running" in train(held.path, "run.resume=auto", expect=2).output


def test_init_from_starts_a_new_run_from_the_weights():
    train("first")
    train("second", "run.init_from=first", "model.lr=0", "trainer.max_epochs=1", *HOGWILD)
    assert summary("second")["global_step"] == 12
    weights = checkpoint("first", "best")["state_dict"], checkpoint("second")["state_dict"]
    assert torch.equal(*(each["net.0.weight"] for each in weights))
    assert "does not fit" in train("third", "run.init_from=first", "model.width=2", expect=2).output
    assert not Path("third").exists()


def test_offline_wandb_run_keeps_its_id_and_its_steps_go_on():
    os.environ["WANDB_MODE"] = "offline"
    train("run", fault="stop step 0 26", expect=143)
    to_sync = command("resume", "run").output.partition("wandb sync ")[2].splitlines()[0].split()
    assert to_sync == sorted(map(str, Path("run").glob("wandb/offline-run-*")))
    first, second = (offline_records(Path(each)) for each in to_sync)
    assert first["run"][0]["run_id"] == second["run"][0]["run_id"]
    assert first["exit"][0]["exit_code"] == 143
    history = [record["item"] for record in first["history"] + second["history"]]
    steps = [row["_step"] for row in history]
    assert steps == sorted(set(steps))
    logged = [row["trainer/global_step"] for row in history if "trainer/global_step" in row]
    assert logged == [row["step"] for row in fragile.rows("run")]
