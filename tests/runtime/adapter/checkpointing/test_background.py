"""Large checkpoints are written while training goes on."""

import errno
import os
import threading
from pathlib import Path

import pytest
import torch

from groundrod.runtime import Refusal
from groundrod.runtime.adapter.checkpointing import background
from groundrod.runtime.adapter.checkpointing.files import AtomicCheckpointIO
from groundrod.runtime.adapter.checkpointing.snapshot import Snapshot
from groundrod.runtime.common.config.secrets import Secrets
from groundrod.runtime.common.storage.run_folder import RunFolder

import fragile
import ordinary
from warm import checkpoint, command, linux, summary

LARGE = 2**21  # floats


@pytest.fixture
def disk(monkeypatch):
    """Holds up each write until it is released."""
    gate, stock = threading.Semaphore(0), torch.save

    def save(*arguments):
        assert gate.acquire(timeout=30)
        stock(*arguments)

    background._of.cache_clear()
    monkeypatch.setattr(torch, "save", save)
    monkeypatch.setattr(background, "tell", id)  # there is no supervisor
    yield gate
    background.writer()._thread.shutdown()
    background._of.cache_clear()


def save(step, **weights):
    files = AtomicCheckpointIO(RunFolder(Path.cwd()), Secrets())
    content = {"global_step": step, "state_dict": weights}
    files.save_checkpoint(content, Path("checkpoints/last.ckpt").absolute())


def test_snapshot_keeps_values_layouts_and_ties():
    weight = torch.rand(LARGE)
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    given = {"a": weight, "tied": weight[5:9], "image": image, "list": [1], "half": image.half()}
    given["sparse"] = torch.eye(2).to_sparse()
    before, snapshot = weight.clone(), Snapshot(given)
    weight.zero_(), given["list"].append(2), given["sparse"].zero_()
    kept = snapshot.checkpoint
    assert torch.equal(kept["a"], before)
    assert kept["tied"].data_ptr() == kept["a"][5:].data_ptr()
    assert kept["image"].stride() == image.stride()
    assert torch.equal(kept["half"], image.half())
    assert kept["list"] == [1]
    assert kept["sparse"].sum() == 2


def test_second_snapshot_shares_only_what_is_unchanged():
    given = {"same": torch.rand(LARGE), "changed": torch.zeros(3)}
    first = Snapshot(given)
    given["changed"] += 1
    second = Snapshot(given, first).checkpoint
    assert second["same"].data_ptr() == first.checkpoint["same"].data_ptr()
    assert (first.checkpoint["changed"].sum(), second["changed"].sum()) == (0, 3)


def test_memory_of_a_written_snapshot_is_used_again():
    given = {"weight": torch.zeros(LARGE), "growing": torch.zeros(3)}
    first = Snapshot(given)
    first.spent = True
    later = {"weight": torch.ones(LARGE), "growing": torch.ones(4), "new": torch.ones(2)}
    second = Snapshot(later, first).checkpoint
    assert second["weight"].data_ptr() == first.checkpoint["weight"].data_ptr()
    torch.testing.assert_close(second, later)


def test_file_has_the_weights_of_its_step_and_the_next_save_waits(disk):
    weight = torch.zeros(LARGE)
    save(1, weight=weight)
    weight += 1
    later = threading.Thread(target=save, args=[2], kwargs={"weight": weight})
    later.start()
    later.join(0.2)
    assert later.is_alive()
    assert not Path("checkpoints/last.ckpt").exists()
    disk.release(2)
    later.join()
    background.writer().finish()
    sums = [checkpoint(".", name)["state_dict"]["weight"].sum() for name in ("previous", "last")]
    assert sums == [0, LARGE]


def test_nothing_follows_a_write_that_failed(disk, monkeypatch):
    def fill_up(content, file):
        assert disk.acquire(timeout=30)
        raise OSError(errno.ENOSPC, "No space left on device")

    disk.release()
    save(1, weight=torch.zeros(1))
    monkeypatch.setattr(torch, "save", fill_up)
    save(2, weight=torch.zeros(LARGE))
    background.writer().then(Path("followed").touch)
    disk.release()
    with pytest.raises(Refusal, match=r"last\.ckpt.*No space left.*one before it is whole"):
        save(3, weight=torch.zeros(LARGE))
    assert os.listdir("checkpoints") == ["last.ckpt"]  # noqa: PTH208
    assert not Path("followed").exists()


def train(folder, disk, *settings, **options):
    heavy = ["callbacks.heavy._target_=fragile.Ballast", f"callbacks.heavy.disk={disk}"]
    return command("train", fragile.config(), f"run.dir={folder}", *heavy, *settings, **options)


@linux
@pytest.mark.thorough
def test_stop_waits_for_the_write_and_resumes_exactly():
    two = ["trainer.strategy=ddp_fork", "trainer.devices=2", "trainer.max_epochs=2"]
    train("run", "slow", *two, fault="stop step 1 14", expect=143)
    assert checkpoint("run")["global_step"] > 14
    command("resume", "run")
    train("whole", "quick", *two)
    ordinary.assert_same_run("whole", "run")
    assert summary("run")["best"] == summary("whole")["best"]


@linux
def test_error_in_training_lets_the_write_finish():
    train("run", "slow", fault="raise step 0 25", expect=1)
    assert checkpoint("run")["global_step"] == 24
    assert not [*Path("run/checkpoints").glob(".*.partial")]


@linux
def test_failed_write_ends_the_run():
    assert "No space left" in train("run", "full", expect=1).output
    assert summary("run")["status"] == "failed"


@linux
def test_users_code_on_every_rank_finds_the_best_file_written():
    two = ["trainer.strategy=ddp_fork", "trainer.devices=2", "trainer.max_epochs=2"]
    output = train("run", "slow", *two, "callbacks.heavy.reads=true").output
    assert output.count("best.ckpt has step 12") == 2
