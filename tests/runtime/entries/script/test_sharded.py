"""A script under FSDP on two CPU ranks, which the planner and torch are talked into here."""

import pytest
import torch

from groundrod.runtime.common.planning import rules

from users_scripts import in_new_folder, results, train
from warm import command, linux

pytestmark = linux
SCRIPT = """
from torch.distributed.fsdp import FullyShardedDataParallel as Wrapper

stock, on_the_cpu = Wrapper.__init__, {"device_id": torch.device("cpu")}
Wrapper.__init__ = lambda *args, **kwargs: stock(*args, **kwargs | on_the_cpu)

def main():
    (train, val), model = loaders(), Regressor()
    for stage in "ab":
        best = ModelCheckpoint(f"out/{stage}", monitor="val_loss")
        trainer = pl.Trainer(max_epochs=2, callbacks=[best], logger=False)
        model.hparams.name = stage
        trainer.fit(model, train, val)
        torch.save(model.state_dict(), f"out/{stage}.pt")
        trainer.save_checkpoint(f"out/{stage}.ckpt")
        note(
            last=weights(model),
            loss=trainer.validate(model, val, verbose=False)[0]["val_loss"],
            tested=trainer.test(Regressor(), val, best.best_model_path)[0]["test_rows"],
        )
"""
WITH_A_MESH = """
from torch.distributed.fsdp import FSDPModule, fully_shard

class Regressor(Regressor):
    def configure_model(self):
        if not isinstance(self.net, FSDPModule):
            for layer in (self.net[0], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])
"""


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(rules, "_accelerator", lambda *_: ("cpu", "for this test"))


def outcome():
    checkpoints = [torch.load(f"out/{stage}.ckpt") for stage in "ab"]
    saved = [(it["state_dict"], it["optimizer_states"][0]["state"]) for it in checkpoints]
    return results(), saved, [torch.load(f"out/{stage}.pt") for stage in "ab"]


@pytest.mark.parametrize("fault", [None, "b 7"], ids=["unbroken", "resumed"])
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
@pytest.mark.thorough_except("fsdp-unbroken")
def test_what_follows_each_fit_has_the_whole_weights_as_under_ddp(strategy, fault):
    in_new_folder("ddp", SCRIPT)
    train("trainer.strategy=ddp_fork", "trainer.devices=2")
    expected = outcome()
    in_new_folder("../fsdp", WITH_A_MESH * (strategy == "fsdp2") + SCRIPT)
    train(f"trainer.strategy={strategy}", "trainer.devices=2", fault=fault, expect=int(bool(fault)))
    if fault:
        command("resume", "run", deadline=200)
    torch.testing.assert_close(outcome(), expected, rtol=1e-4, atol=1e-5)
