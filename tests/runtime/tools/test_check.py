"""`check` from end to end. `make rehearsals` runs the whole corpus, of which this takes a part."""

import copy
import json
import os
import time
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import corpus
from reported_base import Classifier, table
from warm import command, linux

pytestmark = linux


class Everything(Classifier):
    """One mistake for each rehearsal, and a .cuda() that would end every take."""

    def __init__(self):
        super().__init__()
        self.scale, self.warmed, self.unused = torch.ones(8), count(1), torch.nn.Linear(1, 1)

    def forward(self, x):
        return self.net(x.cuda() * self.scale)

    def training_step(self, batch, batch_idx):
        return next(self.warmed) * self.loss(batch)

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.net[0].bias.data.mul_(0.5)

    def train_dataloader(self):
        return DataLoader(TensorDataset(*table(True)), 8, num_workers=1, worker_init_fn=lambda _: 0)

    def configure_callbacks(self):
        return EarlyStopping("val_loss")


class Saves(Classifier):
    def configure_callbacks(self):
        return ModelCheckpoint("mine", "model", enable_version_counter=False)

    def on_train_epoch_end(self):
        print("a line of the task's own")
        self.trainer.save_checkpoint("mine/model.ckpt")


class Hangs(Classifier):
    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            time.sleep(99)
        return self.loss((batch[0] + torch.zeros(8), batch[1]))


class Irrep(tuple):
    """As e3nn's."""

    def __len__(self):
        raise NotImplementedError


class Options(dict):
    __getattr__ = dict.__getitem__


class Unusual(Classifier):
    """Correct code that copies, scripts and saves its layers, and holds odd containers."""

    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"irreps": [Irrep((0, 1))]})
        self.irrep, self.irreps, self.options = Irrep((0, 1)), [Irrep((1, -1))], Options(a=1)

    def on_train_epoch_end(self):
        torch.jit.script(copy.deepcopy(self.net))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["layer"] = self.net[0]


class MemoryBank(Classifier):
    """Has no optimizer, as anomalib's Patchcore."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self(batch[0])
        return torch.tensor(0.0, requires_grad=True)

    def configure_optimizers(self):
        return None


class ForgotItsOptimizer(Classifier):
    def configure_optimizers(self):
        super().configure_optimizers()


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def found(result):
    return {(it["severity"], it["code"] or it["where"]) for it in result["findings"]}


def test_one_finding_hides_no_other():
    code, result = corpus.check("test_check.Everything")
    assert code == 1
    assert {it["status"] for it in result["rehearsals"]} == {"found"}
    wheres = {where.split("(")[0] for _, where in found(result)}
    assert wheres == {
        *("EarlyStopping.monitor", "model.unused.weight", "model.net.0.bias", "def training_step"),
        *("return self.net", "return DataLoader"),
    }
    fails = {it["fails"] for it in result["findings"] if it["code"] and "scale" in it["code"]}
    assert fails == {"on any GPU", "on any machine without that kind of GPU"}
    assert all(it["fix"] and it["message"] for it in result["findings"])


def test_a_correct_task_passes_and_nothing_is_left_or_overwritten():
    Path("mine").mkdir()
    Path("mine/model.ckpt").write_text("precious")
    Path("task.yaml").write_text(
        "model: {_target_: test_check.Saves}\n"
        "trainer: {accelerator: gpu, devices: 8, num_nodes: 2, strategy: fsdp, precision: 16-mixed,"
        " logger: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: logs}}\n"
    )
    lines = command("check", "task.yaml").output.splitlines()
    assert [line.split()[0] for line in lines] == [*["passed"] * 5, "0"]
    assert "can't know about memory" in lines[-1]
    files = {str(path) for path in Path().rglob("*")}
    assert files == {"mine", "mine/model.ckpt", "task.yaml"}
    assert Path("mine/model.ckpt").read_text() == "precious"
    here = [it for it in psutil.process_iter(["cwd"]) if it.info["cwd"] == str(Path.cwd())]
    assert [it.pid for it in here] == [os.getpid()]


@pytest.mark.parametrize("name", ["Unusual", "MemoryBank"])
def test_unusual_but_correct_code_passes(name):
    code, result = corpus.check(f"test_check.{name}")
    assert (code, result["findings"]) == (0, []), json.dumps(result["findings"])


def test_gradients_without_an_optimizer_are_still_named():
    _, result = corpus.check("test_check.ForgotItsOptimizer")
    assert any("are in no optimizer" in it["message"] for it in result["findings"])


@pytest.mark.thorough
def test_a_hang_meets_the_deadline_and_hides_nothing_before_it():
    code, result = corpus.check("test_check.Hangs", "--deadline=6")
    assert code == 1
    assert found(result) == {
        ("error", "time.sleep(99)"),
        ("error", "return self.loss((batch[0] + torch.zeros(8), batch[1]))"),
    }


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("model.size=1", "unknown key model.size"),
        ("trainer.strategy=dp", "DataParallel"),
        ("--deadline=0", "above 0"),
    ],
)
def test_what_train_would_refuse_is_refused(words, reason):
    Path("task.yaml").write_text("model: {_target_: reported_base.Classifier}\n")
    assert reason in command("check", "task.yaml", words, expect=2).output


@pytest.mark.parametrize("name", ["GlobalFromSetup", "SplitTwice"])
@pytest.mark.thorough_except("SplitTwice")
def test_mistake_is_caught(name):
    code, result = corpus.check(target := f"further_mistakes.{name}")
    assert code == 1
    assert result["findings"] == [corpus.catch(target, result)]


@pytest.mark.parametrize("name", ["EpochMeans", "CatchesTheError"])
@pytest.mark.thorough_except("EpochMeans")
def test_look_alike_is_not(name):
    code, result = corpus.check(f"further_correct.{name}")
    assert (code, result["findings"]) == (0, []), json.dumps(result["findings"])
    assert {it["status"] for it in result["rehearsals"]} == {"passed"}


@pytest.mark.thorough
def test_environments_are_no_forgotten_state():
    result = json.loads(command("check", "a3c_cartpole", "--json").output)
    assert result["findings"] == []
    assert "no checkpoint holds data._envs" in result["rehearsals"][-1]["unchecked"][0]


def test_every_module_of_the_corpus_has_its_label():
    assert corpus.DESCRIPTIONS.keys() == corpus.MISTAKES.keys()
    assert min(len(corpus.MISTAKES), len(corpus.LOOK_ALIKES)) >= 20
