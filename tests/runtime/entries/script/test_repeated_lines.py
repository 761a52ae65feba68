"""Lines and hooks of a script that a further rank, a resume or the script's process runs again."""

import os
from pathlib import Path

import pytest

from users_scripts import DDP, in_new_folder, results, train, write
from warm import command, linux

pytestmark = [linux, pytest.mark.preloaded]
FORK = ("trainer.strategy=ddp_fork", "trainer.devices=2")
TIDY_FOLDS = """
SEEN = []
Regressor.on_train_batch_start = lambda self, *_: SEEN.append(self.global_step)


def on_train_end(self):
    if self.trainer.is_global_zero and self.hparams.name == "a":
        Path("seen").write_text(str(len(SEEN)))


Regressor.on_train_end = on_train_end


def main():
    for fold in "abc":
        train, val = loaders()
        best = ModelCheckpoint("scratch", "best", monitor="val_loss")
        trainer = pl.Trainer(max_epochs=1, callbacks=[best], logger=False)
        trainer.fit(Regressor(name=fold), train, val)
        loaded = weights(Regressor.load_from_checkpoint(best.best_model_path))
        note(fold=fold, best=loaded, name=Path(best.best_model_path).name)
        assert "perf/samples_per_s" not in trainer.callback_metrics
        shutil.rmtree("scratch")
"""
TWO_STAGES = """
def main():
    train, val = loaders()
    first, second = Regressor(name="a"), Regressor(name="b")
    pl.Trainer(max_epochs=1, logger=False).fit(first, train, val)
    second.net[0] = first.net[0]
    trainer = pl.Trainer(max_epochs=1, logger=False)
    trainer.fit(second, train, val)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(second, train, val)
    note(steps=trainer.global_step)
"""


@pytest.mark.parametrize("settings", [(), DDP, FORK], ids=["single", "ddp", "ddp_fork"])
@pytest.mark.thorough_except("ddp")
def test_folds_that_delete_their_checkpoints(settings):
    in_new_folder("whole", TIDY_FOLDS)
    train(*settings)
    expected, seen = results(), Path("seen").read_text()
    assert [it["name"] for it in expected] == ["best.ckpt"] * 3
    assert seen == ("6" if settings else "12")

    in_new_folder("../broken", TIDY_FOLDS)
    train(*settings, fault="c 3", expect=1)
    command("resume", "run", deadline=200)
    assert (results(), Path("seen").read_text()) == (expected, seen)
    assert not {"scratch", ".deleted"} & {*os.listdir(), *os.listdir("run")}  # noqa: PTH208


@pytest.mark.parametrize("strategy", ["ddp_spawn", "hogwild"])
@pytest.mark.thorough
def test_spawned_ranks_for_each_of_several_fits(strategy):
    write(TWO_STAGES)
    train(f"trainer.strategy={strategy}", "trainer.devices=2")
    assert results() == [{"steps": 12}]
