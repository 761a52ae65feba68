"""A user's script, unchanged, under each strategy."""

import csv
import json
import os
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

from harness import finish, start
from users_scripts import DDP, FOLDS, USUAL, in_new_folder, results, train, write
from warm import command, contents, linux, offline_records, summary

pytestmark = linux
HOGWILD = ("trainer.strategy=hogwild", "trainer.devices=2")
SPAWN = ("trainer.strategy=ddp_spawn", "trainer.devices=2")
FORK = ("trainer.strategy=ddp_fork", "trainer.devices=2")
DRAWS_AT_THE_TOP = """
import numpy

DRAWN = torch.rand(()).item(), numpy.random.default_rng().random()
Regressor.on_train_start = lambda self: print(DRAWN, file=open("drawn", "a"))
"""


def logged(name):
    with Path("run/metrics.csv").open(newline="") as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


@pytest.mark.parametrize(
    ("settings", "ranks", "steps"),
    [((), 1, 36), (DDP, 2, 18), (SPAWN, 2, 18), (HOGWILD, 2, 18)],
    ids=["single", "ddp", "ddp_spawn", "hogwild"],
)
@pytest.mark.preloaded
def test_what_follows_the_fit_happens_once_with_whole_results(settings, ranks, steps):
    write(DRAWS_AT_THE_TOP + USUAL)
    train(*settings, script=["train.py", "--lr", "0.02"])
    assert len(set(Path("drawn").read_text().splitlines())) == 1
    (result,) = results()
    assert (result["ranks"], result["steps"]) == (ranks, steps)
    assert (result["tested"], result["predicted"]) == (9, True)
    assert result["odd"] == pytest.approx(result["truly_odd"])
    (out,) = Path("out").iterdir()
    assert (out / "arguments.txt").read_text() == "0.02"
    assert len([*out.glob("*.ckpt")]) == 1
    assert "val_loss" in (out / "lightning_logs/version_0/metrics.csv").read_text()
    recorded = summary("run")
    assert (recorded["status"], recorded["metrics"]["test_rows"]) == ("finished", 9)
    assert recorded["best"]["value"] == pytest.approx(result["score"])
    assert len(logged("val_loss")) == 3
    assert Path("run/report.html").exists()


@pytest.mark.parametrize("settings", [(), FORK], ids=["single", "ddp_fork"])
def test_resume_ends_as_an_unbroken_run_although_the_script_names_a_new_folder(settings):
    in_new_folder("whole", USUAL)
    train(*settings)
    expected, curve = results(), logged("val_loss")
    in_new_folder("../broken", USUAL)
    train(*settings, fault="only 14", expect=1)
    assert not Path("results").exists()
    os.chdir("..")  # the script's paths start where it was started
    command("resume", "broken/run")
    os.chdir("broken")
    assert (results(), logged("val_loss")) == (expected, curve)
    assert len([*Path("out").glob("*/*.ckpt")]) == 1


@pytest.mark.parametrize("settings", [(), DDP, FORK], ids=["single", "ddp", "ddp_fork"])
@pytest.mark.preloaded
def test_resume_of_several_fits_trains_no_finished_one_again(settings):
    in_new_folder("whole", FOLDS)
    train(*settings)
    expected, curve = results(), logged("val_loss")
    assert [(it["fold"], it["test_rows"]) for it in expected] == [("a", 9), ("b", 9), ("c", 9)]
    assert len({it["drawn"] for it in expected}) == 3
    assert [step for step, _ in curve] == sorted({step for step, _ in curve})
    steps = sorted(Path("steps").read_text().splitlines())

    in_new_folder("../broken", FOLDS)
    train(*settings, fault="b 3", expect=1)
    command("resume", "run", deadline=200)
    assert (results(), logged("val_loss"), len(logged("test_rows"))) == (expected, curve, 3)
    assert sorted(Path("steps").read_text().splitlines()) == steps
    assert Path("log").read_text().split() == ["a", "b", "c"]
    assert len([*Path("out").glob("*/*.ckpt")]) == 3


STAGES = """
def main():
    train, val = loaders()
    trainer, model = pl.Trainer(max_epochs=1, enable_checkpointing=False, logger=False), Regressor()
    pl.tuner.Tuner(trainer).lr_find(model, train, val, num_training=30)
    torch.save(trainer.global_rank, "before.pt")
    trainer.fit(model, train, val)
    note(steps=trainer.global_step, logger=trainer.logger, callbacks=len(trainer.callbacks))
    torch.save(trainer.global_rank, "between.pt")
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, train, val)
    torch.save([model, trainer.callbacks], "whole.pt")
    note(steps=trainer.global_step, ours=b"groundrod" in Path("whole.pt").read_bytes())
"""


@pytest.mark.parametrize(("settings", "steps"), [((), 12), (DDP, 6)], ids=["single", "ddp"])
@pytest.mark.preloaded
def test_one_trainer_searches_and_fits_twice_and_is_then_as_lightning_made_it(settings, steps):
    write(STAGES)
    train(*settings)
    first = {"steps": steps, "logger": None, "callbacks": 1}
    assert results() == [first, {"steps": 2 * steps, "ours": False}]
    assert [step for step, _ in logged("val_loss")] == [steps - 1, 2 * steps - 1]
    assert (torch.load("before.pt"), torch.load("between.pt")) == (0, 0)


def test_command_line_overrides_the_scripts_arguments_and_extends_its_run():
    write(USUAL)
    train("trainer.max_epochs=1")
    assert "has finished" in command("resume", "run").output
    command("resume", "run", "trainer.max_epochs=2")
    assert [it["steps"] for it in results()] == [12, 24]


def test_run_is_repeated_from_its_config_and_a_module_runs_too():
    write(USUAL)
    train(script=["-m", "train", "--lr", "0.01"])
    command("train", "run/config.yaml", "run.dir=again")
    command("train", "run/config.yaml", "run.dir=other", "run.seed=1")
    first, again, other = results()
    assert first == again != other


CLI = """
from lightning.pytorch.cli import LightningCLI

class Rows(pl.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = loaders()
    def train_dataloader(self):
        return self.train
    def val_dataloader(self):
        return self.val
    def predict_dataloader(self):
        return self.val

def main():
    cli = LightningCLI(Regressor, Rows)
    held_out = cli.datamodule.val.dataset.indices
    predicted = torch.cat(cli.trainer.predict(cli.model, cli.datamodule)).tolist()
    note(last=weights(cli.model), same_split=predicted == held_out)
"""
CLI_WORDS = ["train.py", "fit", "--model.lr=0.02", "--trainer.max_epochs=2"]


def test_lightning_cli_resumes_and_keeps_its_split():
    in_new_folder("whole", CLI)
    train(script=[*CLI_WORDS, "--trainer.logger=false"])
    expected = results()
    assert expected[0]["same_split"]
    in_new_folder("../broken", CLI)
    train(script=[*CLI_WORDS, "--trainer.logger=false"], fault="only 14", expect=1)
    command("resume", "run")
    assert results() == expected


HYDRA = """
import hydra

@hydra.main(".", "settings", version_base="1.1")
def main(config):
    trainer = hydra.utils.instantiate(config.trainer)
    trainer.fit(Regressor(config.lr), *loaders())
    note(steps=trainer.global_step, lr=config.lr)
"""


@pytest.mark.preloaded
def test_hydra_script_has_one_output_folder_over_its_ranks_and_a_resume():
    pytest.importorskip("hydra")
    write(HYDRA)
    trainer = "trainer: {_target_: pytorch_lightning.Trainer, max_epochs: 2, devices: 2}"
    Path("settings.yaml").write_text(f"lr: 0.1\nsize: 0.02\n{trainer}")
    train(script=["train.py", "lr=${size}", "--config-name", "settings"], fault="only 7", expect=1)
    command("resume", "run", deadline=200)
    (out,) = Path("outputs").glob("*/*")
    assert json.loads((out / "results").read_text()) == {"steps": 12, "lr": 0.02}
    assert [it.name for it in out.glob("*.log")] == ["train.log"]


OWN_WANDB = """
import wandb

def main():
    wandb.init(project="theirs", dir="theirs")
    trainer = pl.Trainer(max_epochs=1, logger=pl.loggers.WandbLogger(), enable_checkpointing=False)
    trainer.fit(Regressor(), *loaders())
    wandb.log({"after": 1})
"""


@pytest.mark.preloaded
def test_script_keeps_one_wandb_run_of_its_own_beside_the_runs():
    write(OWN_WANDB)
    train(*DDP, "wandb.mode=offline")
    (theirs,), (ours,) = Path("theirs").glob("wandb/offline-*"), Path("run").glob("wandb/offline-*")
    theirs, ours = (json.dumps(offline_records(it)["history"]) for it in (theirs, ours))
    assert ("val_loss" in theirs, "after" in theirs) == (True, True)
    assert ("val_loss" in ours, "after" in ours) == (True, False)


def test_secret_in_a_flag_is_not_kept_and_is_asked_for_again():
    write(USUAL)
    for number, words in enumerate((["--token", "s3cr3t-Zq81"], ["--token=s3cr3t-Zq81"])):
        arguments = ("train", f"run.dir=run{number}", "--", "train.py", *words)
        command(*arguments, fault="only 3", expect=1)
        assert not [k for k, it in contents(f"run{number}").items() if it and b"s3cr3t" in it]
    assert "script.command.2=VALUE" in command("resume", "run0", expect=2).output
    command("resume", "run0", "script.command.2=s3cr3t-Zq81")
    assert results()[0]["steps"] == 36
    assert not [k for k, it in contents("run0").items() if it and b"s3cr3t" in it]


@pytest.mark.thorough
def test_folds_under_torchrun_end_as_under_ddp():
    in_new_folder("ddp", FOLDS)
    train(*DDP)
    expected = results()
    in_new_folder("../torchrun", FOLDS.replace('os.mkdir("out")', ""))  # all ranks start at once
    os.environ.update(WANDB_MODE="disabled", FAULT="")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    finish(start("train", "run.dir=run", "--", "train.py", launcher=torchrun))
    assert results() == expected


WITH_A_HELPER = """
import helper

def main():
    pl.Trainer(max_epochs=1, logger=False).fit(Regressor(), *loaders())
    note(script="first", helper=helper.VERSION)
"""


@pytest.mark.parametrize("script", [["own/train.py"], ["-m", "own.train"]], ids=["file", "-m"])
def test_script_and_its_modules_are_kept_and_can_be_run_as_they_were(script):
    (folder := Path("own")).mkdir()
    helper = Path("own/helper.py" if len(script) == 1 else "helper.py")
    files = [helper, Path(write(WITH_A_HELPER, folder / "train.py"))]
    helper.write_text('VERSION = "first"')
    train(script=script)
    with ZipFile("run/code.zip") as archive:
        assert {*map(archive.read, archive.namelist())} == {*map(Path.read_bytes, files)}
    for file in files:
        file.write_text(file.read_text().replace('"first"', '"edited"'))
    command("resume", "run", "trainer.max_epochs=2", "--saved-code")
    output = command("resume", "run", "trainer.max_epochs=3").output
    assert all(file.as_posix() in output.partition(" have changed")[0] for file in files)
    assert [[*it.values()] for it in results()] == [["first"] * 2] * 2 + [["edited"] * 2]


HISTORIES = """
import collections, dataclasses, threading

@dataclasses.dataclass
class Meter:
    count: int = 0

class Remembering(Regressor):
    def __init__(self):
        super().__init__()
        self.meter, self.alias, self.counts = Meter(), [self.net], collections.Counter(a=1)
    def on_train_start(self):
        self.epochs, self.lock = [], threading.Lock()
    def on_train_epoch_end(self):
        self.epochs.append(torch.tensor(self.current_epoch, dtype=torch.bfloat16))
        self.meter.count += 1
        self.counts["a"] += 1
        self.net.seen_by = self.global_rank
    def on_train_end(self):
        self.epochs = torch.stack(self.epochs)

class Recorder(pl.Callback):
    def __init__(self, events):
        self.events = events
    def on_train_start(self, *_):
        self.events.append("start")
    def on_validation_end(self, trainer, module):
        self.events.append(trainer.current_epoch)
    def on_fit_end(self, *_):
        self.events.append("end")

def main():
    events, model = [], Remembering()
    meter, trainer = model.meter, pl.Trainer(max_epochs=2, callbacks=Recorder(events), logger=False)
    trainer.fit(model, *loaders())
    note(events=events, epochs=model.epochs.tolist(), count=meter.count, counts=model.counts,
         rank=model.net.seen_by, alias=model.alias[0] is model.net)
"""


@pytest.mark.parametrize(
    "settings",
    [(), FORK, (*FORK, "trainer.enable_checkpointing=false"), SPAWN, HOGWILD],
    ids=["single", "ddp_fork", "unsaved", "ddp_spawn", "hogwild"],
)
@pytest.mark.thorough_except("single", "ddp_fork", "unsaved")
def test_attributes_that_the_fit_has_set_are_there_after_it(settings):
    write(HISTORIES)
    train(*settings)
    expected = {"events": [0, "start", 0, 1, "end"], "epochs": [0, 1], "count": 2}
    assert results() == [expected | {"counts": {"a": 3}, "rank": 0, "alias": True}]
