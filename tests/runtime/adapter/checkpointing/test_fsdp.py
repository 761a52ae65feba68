"""FSDP on two CPU ranks, which the planner and Lightning are talked into here."""

from pathlib import Path

import pytest
import scoring_modules
import stateful_modules
import torch
from beside_one import assert_as_one_process, words
from torch.distributed.fsdp.wrap import wrap

import ordinary
from warm import checkpoint, command, linux, summary

pytestmark = [linux, pytest.mark.usefixtures("fsdp_on_the_cpu")]
FSDP = ["trainer.strategy=fsdp", "trainer.devices=2", "trainer.max_epochs=3"]
SHARDED = [f"model._target_={__name__}.Sharded", "model.loader=shuffled"]


class Sharded(ordinary.Model):
    def __init__(self, loader, lr=0.01, adam=True, wrapped=()):
        super().__init__(loader, lr=lr)
        self.backbone[1], self.adam, self.wrapped = torch.nn.LayerNorm(6), adam, wrapped

    def configure_model(self):
        for name in self.wrapped:
            setattr(self, name, wrap(getattr(self, name)))

    def configure_optimizers(self):
        groups = [{"params": self.head.parameters()}, {"params": self.backbone.parameters()}]
        return (torch.optim.Adam if self.adam else torch.optim.SGD)(groups, self.lr)


def train(folder, *settings, **options):
    return command("train", ordinary.config(), f"run.dir={folder}", *SHARDED, *settings, **options)


@pytest.mark.thorough
def test_ranks_that_do_not_divide_the_step_give_the_run_of_one_process():
    train("one", "trainer.max_epochs=3", "run.batches_per_step=3")
    train("two", *FSDP, "run.batches_per_step=3")
    ours, theirs = (checkpoint(it)["state_dict"] for it in ("two", "one"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("settings", [[], ["model.adam=false"], ["model.wrapped=[head, backbone]"]])
@pytest.mark.thorough_except("settings0")
def test_stopped_run_ends_like_an_unbroken_one(settings):
    train("whole", *FSDP, *settings)
    train("broken", *FSDP, *settings, fault="stop batch 0 3", expect=143)
    assert checkpoint("broken")["global_step"] < 9
    command("resume", "broken")
    ordinary.assert_same_run("whole", "broken")


def test_it_trains_what_ddp_trains_and_either_goes_on_from_the_other():
    ddp = ["trainer.strategy=ddp_fork", "trainer.devices=2"]
    train("ddp", *ddp, "trainer.max_epochs=3")
    train("mixed", *ddp, "trainer.max_epochs=1")
    command("resume", "mixed", *FSDP, "trainer.max_epochs=2")
    command("resume", "mixed", *ddp, "trainer.max_epochs=3")
    torch.testing.assert_close(*(checkpoint(each)["state_dict"] for each in ("ddp", "mixed")))


def test_it_starts_from_a_run_and_is_evaluated_and_exported():
    train("first", "trainer.max_epochs=1")
    train("second", *FSDP, "run.init_from=first", "model.lr=0", "run.monitor=val/loss")
    weights = checkpoint("first")["state_dict"]
    torch.testing.assert_close(checkpoint("second", "best")["state_dict"], weights, rtol=0, atol=0)
    loss = summary("first")["metrics"]["test/loss"]
    assert summary("second")["metrics"]["test/loss"] == loss
    assert f"test/loss={loss:.7g}" in command("eval", "second").output
    command("export", "second")
    exported = torch.export.load(Path("second/model.pt2")).state_dict
    torch.testing.assert_close(dict(exported), dict(weights))


def test_layer_that_the_users_wrapping_leaves_out_is_named():
    output = train("run", *FSDP, "model.wrapped=[head]", expect=1).output
    assert "different values of backbone.0.weight" in output


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["KeepsLate", "RareGroup", "Outputs"])
def test_validation_and_state_are_those_of_one_process(name):
    module = getattr(scoring_modules, name, None) or getattr(stateful_modules, name)
    command("train", *words(module, 1, "run.batches_per_step=2", "run.dir=one"))
    command("train", *words(module, 2, "run.batches_per_step=2", "run.dir=many", FSDP[0]))
    assert_as_one_process()
