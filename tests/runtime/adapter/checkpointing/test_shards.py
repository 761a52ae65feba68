"""Sharded checkpoints, under FSDP and FSDP2 on CPU ranks."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from beside_one import assert_as_one_process, words
from collective_cases import Plain
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from groundrod.runtime.adapter.sharded_strategy import Sharding

from warm import baseline, checkpoint, command, linux, summary

pytestmark = [linux, pytest.mark.usefixtures("fsdp_on_the_cpu")]
both = pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
RUN = ["run.batches_per_step=3", "run.monitor=val/loss"]


class Layers(Plain):
    """Its layers are built one at a time, and their sizes don't divide by the ranks."""

    def __init__(self, stop_at=None, saves=False, meshed=False):
        super().__init__(stop_at)
        self.meshed, self.example_input_array = meshed, torch.ones(2, 8)
        self.net, self.rows, self.saves = None, SumMetric(), saves

    def configure_model(self):
        if self.net is None:
            sizes = [(8, 7), (7, 5), (5, 1)]
            self.net = nn.Sequential(*(self.sharded(nn.Linear(*it)) for it in sizes))

    def sharded(self, layer):
        if not self.meshed:
            return wrap(layer)
        return fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def forward(self, rows):
        return self.net(rows)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def configure_callbacks(self):
        return [ModelCheckpoint("mine")] * self.saves

    def val_dataloader(self):
        return DataLoader(self.train_dataloader().dataset, 50)

    test_dataloader = val_dataloader

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch))

    def test_step(self, batch):
        self.rows(torch.ones(len(batch[0])))
        self.log("test/rows", self.rows)
        self.log("test/loss", self.loss(batch), sync_dist=True)
        with Path(self.trainer.default_root_dir, "out-test.txt").open("a") as file:
            file.write(f"{len(batch[0])}\n")


def on(strategy, ranks):
    return [f"trainer.strategy={strategy}", f"trainer.devices={ranks}"]


def train(strategy, *settings, ranks=2, expect=0):
    arguments = *words(Layers, ranks, *RUN), *on(strategy, ranks), *settings, "run.dir=many"
    arguments += (f"model.meshed={strategy != 'fsdp'}",)
    return command("train", *arguments, expect=expect).output


def assert_unbroken(folder="many"):
    baseline("one", *words(Layers, 1, *RUN))
    assert_as_one_process()
    ours, theirs = (checkpoint(it)["optimizer_states"][0]["state"] for it in (folder, "one"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    tested = summary(folder)["metrics"]
    assert tested["test/rows"] == 192
    assert tested["test/loss"] == pytest.approx(summary("one")["metrics"]["test/loss"], abs=1e-5)


def shard_folders(folder="many"):
    return sorted(Path(folder, "checkpoints/shards").iterdir())


@both
def test_each_rank_saves_its_share_and_any_devices_go_on(strategy):
    train(strategy, "model.stop_at=2", expect=143)
    saved = torch.load("many/checkpoints/last.ckpt", weights_only=True)
    assert saved["state_dict"]["net.0.weight"].is_meta
    assert len([*shard_folders()[-1].glob("*.distcp")]) == 2
    for devices in (on(strategy, 3), on("ddp_fork", 2)):
        step = checkpoint("many")["global_step"]
        command("resume", "many", *devices, f"model.stop_at={step + 1}", expect=143)
    command("resume", "many", *on(strategy, 2), "model.stop_at=null")
    assert_unbroken()
    assert len(shard_folders()) <= 3  # of last.ckpt, previous.ckpt and best.ckpt


@both
@pytest.mark.thorough_except("fsdp2")
def test_other_commands_read_the_shards(strategy):
    train(strategy, "model.saves=true")
    weights, loss = (
        checkpoint("many", "best")["state_dict"],
        summary("many")["metrics"]["test/loss"],
    )
    assert f"test/loss={loss:.5g}"[:-1] in command("eval", "many").output
    command("export", "many", "--format=ckpt")
    whole = torch.load("many/model.ckpt", weights_only=True)
    torch.testing.assert_close(whole["state_dict"], weights, rtol=0, atol=0)
    for name, devices in (("alone", on("auto", 1)), ("sharded", on(strategy, 2))):
        start = "run.init_from=many", f"run.dir={name}", "trainer.limit_train_batches=0"
        meshed = f"model.meshed={'fsdp2' in devices[0]}"
        command("train", *words(Layers, 1, *start, meshed), *devices)
    before = len(shard_folders())
    command("prune", "many", "--yes")
    assert len([it for it in shard_folders() if any(it.iterdir())]) == before - 1
    assert [it.is_dir() for it in Path("mine").iterdir()] == [strategy == "fsdp2"]  # as in stock


def test_a_module_that_needs_a_mesh_also_runs_whole():
    train("fsdp2", ranks=1)
    assert_unbroken()
    command("resume", "many", *on("auto", 1), "trainer.max_epochs=3")
    assert "matches best.ckpt" in command("export", "many").output
    command("replay", "many", "--step=20")


@pytest.mark.thorough
def test_check_rehearses_a_module_that_needs_a_mesh():
    command("check", *words(Layers, 2, *RUN), *on("fsdp2", 2), "model.meshed=true", deadline=200)


def test_a_kill_while_the_shards_are_written_leaves_the_checkpoint_before(monkeypatch):
    def save(sharded, checkpoint_id, real=torch.distributed.checkpoint.save, **options):
        if checkpoint_id.name.startswith("16-") and os.environ["LOCAL_RANK"] == "1":
            os._exit(9)
        real(sharded, checkpoint_id=checkpoint_id, **options)

    with monkeypatch.context() as patches:
        patches.setattr(torch.distributed.checkpoint, "save", save)
        train("fsdp2", expect=1)
    assert checkpoint("many")["global_step"] == 8
    command("resume", "many")
    assert_unbroken()


def test_missing_shards_and_a_strangers_pickle_are_refused():
    train("fsdp2")
    name = torch.load("many/checkpoints/last.ckpt", weights_only=True)["shards"]
    metadata = Path("many/checkpoints/shards", name, ".metadata")

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    metadata.write_bytes(pickle.dumps(Trap()))
    output = command("resume", "many", "trainer.max_epochs=3", expect=2).output
    assert "last.ckpt is damaged" in output
    assert "--from previous.ckpt" in output
    assert not Path("sprung").exists()


def test_the_remote_copy_has_the_shards_that_its_checkpoints_name():
    remote = f"run.remote={Path('bucket').absolute().as_uri()}", "run.resume=auto"
    train("fsdp2", *remote, "model.stop_at=10", expect=143)
    shutil.rmtree("many")
    train("fsdp2", *remote, ranks=3)
    assert_unbroken("bucket")
    assert len([it for it in shard_folders("bucket") if any(it.iterdir())]) == 2


@both
@pytest.mark.thorough_except("fsdp2")
def test_ranks_that_share_no_folder_save_whole_files(strategy, monkeypatch):
    monkeypatch.setattr(Sharding, "all_ranks_see", lambda self, folder: False)
    train(strategy)
    assert not Path("many/checkpoints/shards").exists()
    assert_unbroken()


def test_tensor_parallelism_is_refused():
    node = "{_target_: lightning.pytorch.strategies.ModelParallelStrategy}"
    assert "tensor_parallel_size=1" in train(node, expect=2)
