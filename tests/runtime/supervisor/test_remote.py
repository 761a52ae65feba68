"""`run.remote`, with a folder as the store. tests/cluster has the same against a real S3 server."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from groundrod import load
from groundrod.runtime.common.config import trust
from groundrod.runtime.common.storage.remote import turns
from groundrod.runtime.common.storage.remote.store import Store, local_name
from groundrod.runtime.supervisor import mirror

import fragile
import users_scripts
from private_slurm import wait_until
from warm import baseline, checkpoint, command, launch, linux, summary, wait

pytestmark = linux
TASK = ["fragile.yaml", "run.batches_per_step=2", "run.threads=1", "model.schedule=cycle"]
TWO = ["trainer.strategy=ddp_fork", "trainer.devices=2"]


@pytest.fixture
def url(isolated, monkeypatch):
    fragile.config()
    monkeypatch.setattr(mirror, "_SHARE_OF_A_CPU", 1)
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_LOOKS", 0.05)
    return Path("bucket/first").absolute().as_uri()


def train(url, *settings, **options):
    return command(
        "train", *TASK, f"run.remote={url}", "run.resume=auto", *settings, **options
    ).output


def start(url, *settings):
    with Path("output").open("wb") as output:
        words = [
            "train",
            *TASK,
            f"run.remote={url}",
            "run.resume=auto",
            "model.pause=0.1",
            *settings,
        ]
        pid = launch(words, output.fileno())
    wait_until(Path("bucket/first/checkpoints/last.ckpt").exists, "it has uploaded", 60)
    return pid


def assert_unbroken(folder):
    baseline("whole", *TASK)
    ours, theirs = (checkpoint(it)["state_dict"] for it in (folder, "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    assert [it["step"] for it in fragile.rows(folder)] == [
        it["step"] for it in fragile.rows("whole")
    ]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_empty_machine_goes_on_with_the_same_run_on_other_devices(url, number):
    os.environ["WANDB_MODE"] = "offline"
    os.kill(pid := start(url), number)
    assert wait(pid) == (143 if number == signal.SIGTERM else -9)
    before, step = summary(local_name(url)), checkpoint(local_name(url))["global_step"]
    assert number == signal.SIGKILL or checkpoint("bucket/first")["global_step"] == step
    shutil.rmtree("runs")
    assert "resumed from last.ckpt" in train(url, *TWO)
    assert_unbroken("bucket/first")
    after = summary("bucket/first")
    assert (after["status"], after["wandb_id"]) == ("finished", before["wandb_id"])
    assert len([*Path("bucket/first").glob("wandb/offline-run-*/*.wandb")]) == 2


@pytest.mark.in_fork
def test_other_commands_take_the_url(url):
    train(url, "trainer.max_epochs=1")
    weights = checkpoint("bucket/first", "best")["state_dict"]
    shutil.rmtree("runs")
    assert "test/loss" in command("eval", url).output
    assert "has finished" in command("resume", url).output
    command(
        "train",
        *TASK,
        f"run.init_from={url}/checkpoints/best.ckpt",
        "model.lr=0",
        "run.dir=second",
        "model.schedule=none",
    )
    assert checkpoint("second")["state_dict"]["net.0.weight"].equal(weights["net.0.weight"])
    command("resume", url, "trainer.max_epochs=2")
    assert summary("bucket/first")["global_step"] == 24
    assert (
        load(url)
        .model.net[0]
        .weight.equal(checkpoint("bucket/first", "best")["state_dict"]["net.0.weight"])
    )


EARLY_BEST = """
def main():
    best = ModelCheckpoint(f"out/{time.time_ns()}", monitor="val_loss", mode="max")
    trainer = pl.Trainer(max_epochs=3, callbacks=[best], logger=False)
    trainer.fit(Regressor(), *loaders())
    note(best=weights(Regressor.load_from_checkpoint(best.best_model_path)))
"""


def test_a_scripts_own_best_checkpoint_outlives_the_machine(url):
    users_scripts.write(EARLY_BEST)
    users_scripts.train()
    for options in ({"fault": "only 30", "expect": 1}, {}, {}):  # the last finds it finished
        for folder in ("run", "out"):
            shutil.rmtree(folder)
        users_scripts.train(f"run.remote={url}", "run.resume=auto", **options)
    unbroken, *others = users_scripts.results()
    assert others == [unbroken] * 2


def test_a_folder_that_has_fallen_behind_is_kept_aside(url):
    train(url, "run.dir=runs/here", fault="stop step 0 5", expect=143)
    train(url, "run.dir=elsewhere", fault="stop step 0 20", expect=143)
    assert "gone on elsewhere" in command("resume", "here", expect=2).output
    assert checkpoint("runs/outdated/here-1")["global_step"] < 20
    command("resume", "here")
    assert_unbroken("bucket/first")


def test_two_machines_never_write_one_run(url, monkeypatch):
    monkeypatch.setattr(turns, "SECONDS_BETWEEN_BEATS", 0.1)
    monkeypatch.setattr(turns, "SECONDS_TO_WATCH", 1.5)
    first = start(url, "model.pause=0.5")
    assert "is still running on" in train(url, "run.dir=second", expect=2)
    os.kill(first, signal.SIGSTOP)  # as if it were cut off
    train(url, "run.dir=second")
    os.kill(first, signal.SIGCONT)
    assert wait(first) == 1
    assert "another launch has taken over" in Path("output").read_text()
    assert summary("bucket/first")["status"] == "finished"
    assert_unbroken("bucket/first")


def test_an_outage_is_reported_and_no_success_is_claimed_without_the_last_upload(url, monkeypatch):
    def upload(store, name, *rest, real=Store.upload):
        if Path("outage").exists():
            raise ConnectionError("the store is down")
        real(store, name, *rest)

    monkeypatch.setattr(Store, "upload", upload)
    pid = start(url, "run.stall_timeout=2")
    Path("outage").touch()
    assert wait(pid) == 1
    output = Path("output").read_text()
    assert "and keep trying: the store is down" in output
    assert "error: the last upload" in output
    assert "finished:" not in output
    assert summary("bucket/first")["status"] == "running"
    Path("outage").unlink()
    command("resume", local_name(url))
    assert_unbroken("bucket/first")


@pytest.mark.parametrize("uploads", range(1, 40, 3))
@pytest.mark.thorough_except("13")
def test_the_copy_is_resumable_after_any_number_of_uploads(url, uploads, monkeypatch):
    def upload(store, *rest, real=Store.upload, done=[]):  # noqa: B006
        real(store, *rest)
        done.append(1)
        if len(done) == uploads:
            os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patches:
        patches.setattr(Store, "upload", upload)
        with Path("output").open("wb") as output:
            words = [
                "train",
                *TASK,
                f"run.remote={url}",
                "model.pause=0.03",
                "run.checkpoint_every=0.1",
            ]
            wait(launch(words, output.fileno()))
    shutil.rmtree("runs", ignore_errors=True)
    train(url)
    assert_unbroken("bucket/first")


@pytest.mark.parametrize(
    ("remote", "cause"),
    [
        ("nosuch://bucket/run", "Protocol not known"),
        ("ftp://me:hunter2secret@127.0.0.1/run", "secret|password"),
        ("file:///proc/none/run", "can't use"),
        ("mine", "holds files that are no run"),
    ],
)
def test_a_bad_place_is_refused_before_training(url, remote, cause):
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("keep")
    output = train(remote, expect=2)
    assert any(it in output for it in cause.split("|")), output
    assert "hunter2" not in output
    assert not [*Path().glob("runs/*/summary.json")]
    assert [it.name for it in Path("mine").iterdir()] == ["thesis.txt"]


def test_a_run_is_not_overwritten_and_hidden_files_and_links_stay_here(url):
    Path("run").mkdir()
    Path("run/.env").write_text("TOKEN=1")
    Path("run/notes.txt").symlink_to(Path("fragile.yaml").absolute())
    train(url, "run.dir=run", "trainer.max_epochs=1")
    assert not {".env", "notes.txt", ".lock"} & {it.name for it in Path("bucket/first").iterdir()}
    assert "already holds a run" in train(url, "run.resume=never", expect=2)
    command("train", *TASK, "run.dir=other", "trainer.max_epochs=1")
    assert "holds another" in train(url, "run.dir=other", expect=2)


def test_a_strangers_run_is_not_sent_back_to_the_stranger(url, monkeypatch):
    train(url, "run.dir=theirs", fault="stop step 0 5", expect=143)
    monkeypatch.setattr(trust, "_home", lambda: Path("another-project").absolute())
    before = json.dumps(summary("bucket/first"))
    assert "has not used" in command("resume", "theirs", "--trust", expect=2).output
    command("resume", "theirs", "--trust", "run.remote=null")
    assert json.dumps(summary("bucket/first")) == before


def test_each_trial_has_its_own_copy(url):
    command(
        "repeat", *TASK, f"run.remote={url}", "run.seed=0,1", "run.dir=all", "trainer.max_epochs=1"
    )
    assert summary("bucket/first/all/trial-002")["status"] == "finished"
