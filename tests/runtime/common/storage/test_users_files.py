"""We delete and overwrite only what we have recorded as ours."""

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch

from groundrod import cli
from groundrod.runtime.common.errors import Refusal
from groundrod.runtime.common.storage.run_folder import RunFolder

import restless
from harness import finish, start
from scripted import scripted_config
from warm import command, linux

pytestmark = linux


@pytest.mark.parametrize(
    "name", ["report.html", "packages.txt", "uncommitted.patch", "code.zip", "random.json"]
)
def test_a_folder_with_a_file_that_a_run_would_write_is_refused(name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    with pytest.raises(Refusal, match=f"overwrite: {name}"):
        RunFolder.create("run", "task")
    assert Path("run", name).read_text() == "mine"


def test_a_later_launch_passes_over_a_name_that_is_taken():
    folder = RunFolder(Path())
    Path("packages-2.txt").touch()
    assert folder.of_launch(folder.packages, 2).name == "packages-3.txt"


def test_prune_deletes_only_what_the_run_saved_and_nothing_refers_to(tmp_path):
    (project := tmp_path / "project").mkdir()
    os.chdir(project)
    saver = "_target_: lightning.pytorch.callbacks.ModelCheckpoint, filename: '{epoch}'"
    settings = [f"callbacks.own={{{saver}, save_top_k: -1}}", "trainer.max_epochs=7"]
    command("train", scripted_config(), *settings, "run.dir=runs/first")
    saved = Path("runs/first/checkpoints")
    copies = ["paper_lr=0.01.ckpt", "deepstep2_release.ckpt", "keep/epoch=0.ckpt", "epoch=1.ckpt"]
    for name in copies:
        (saved / name).parent.mkdir(exist_ok=True)
        shutil.copy(saved / "best.ckpt", saved / name)
    Path("models/old").mkdir(parents=True)
    Path("models/old/top").symlink_to((saved / "epoch=2.ckpt").absolute())
    Path("models/next.yml").write_text(f"run:\n  init_from: ../{saved}/epoch=3.ckpt\n")
    Path("plot.py").write_text("load(Path('runs') / 'first' / 'checkpoints' / 'epoch=4.ckpt')\n")
    far = [f"run.dir={tmp_path}/far/away", f"run.init_from={saved}/epoch=5.ckpt"]
    command("train", "task.yaml", *far, "trainer.max_epochs=1")

    before = set(saved.rglob("*.ckpt"))
    assert cli.main(["prune", "--yes"]) == 0
    gone = {it.relative_to(saved).as_posix() for it in before - set(saved.rglob("*.ckpt"))}
    assert gone == {"epoch=0.ckpt", "epoch=6.ckpt", "previous.ckpt"}


def test_files_that_only_have_our_names_are_kept():
    command("train", scripted_config(), "run.dir=runs/first")
    Path("runs/first/report.html").write_text("mine")
    command("resume", "runs/first", "trainer.max_epochs=4")
    assert Path("runs/first/report.html").read_text() == "mine"
    assert Path("runs/first/report-2.html").exists()

    torch.save({"state_dict": {}}, "runs/first/checkpoints/previous.ckpt")
    Path("runs/first/checkpoints/.download.ckpt.partial").touch()
    assert "No checkpoint can go." in command("prune", "--yes").output


def test_export_keeps_a_file_that_it_did_not_write():
    shutil.copy(Path(__file__).parents[3] / "release/pinned_task.py", ".")
    task = "model: {_target_: pinned_task.Model}\ndata: {_target_: pinned_task.Data}\n"
    Path("task.yaml").write_text(task)
    command("train", "task.yaml", "run.dir=run", "trainer.max_steps=1")
    Path("run/model.pt2").write_text("mine")
    assert "is now model-2.pt2" in command("export", "run").output
    command("export", "run")
    assert sorted(it.name for it in Path("run").glob("model*")) == ["model-2.pt2", "model.pt2"]
    assert Path("run/model-2.pt2").read_text() == "mine"


@pytest.mark.thorough
def test_a_stop_leaves_no_scratch_folder():
    shutil.copy(restless.__file__, ".")
    with tempfile.TemporaryDirectory() as scratch:  # a socket's path must be short
        os.environ.update(TMPDIR=scratch, WANDB_MODE="offline")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("inductor").absolute())
        ranks = ["trainer.strategy=ddp", "trainer.devices=2", "trainer.max_epochs=-1"]
        process = start("train", restless.config("Curriculum"), "run.dir=run", *ranks)
        deadline = time.monotonic() + 120
        while not Path("run/checkpoints/last.ckpt").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert [*Path(scratch).iterdir()]
        process.send_signal(signal.SIGTERM)
        finish(process, expect=143)
        assert [*Path(scratch).iterdir()] == []
