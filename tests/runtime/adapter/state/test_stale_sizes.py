"""A world size that has been kept out of reach stops the run, if it scales a collective's value."""

import importlib
import sys
from textwrap import indent
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from groundrod.runtime.adapter.compat.alone import View
from groundrod.runtime.adapter.state.held import Held
from groundrod.runtime.adapter.state.kept_ranks import KeptRanks
from groundrod.runtime.common.config.origins import Origin, Origins
from groundrod.runtime.common.errors import Refusal

SOURCE = """
from argparse import Namespace
from functools import partial

import torch
from lightning.pytorch import LightningModule

def Trainer(devices): pass
def count_of(trainer): return trainer.world_size
def mean(x, n): return x / n
def summed(x):
    combine(x)
    return x
def mean_of_all(x, n): return summed(x) / n
def fresh_mean(x, trainer): return summed(x) / trainer.world_size

class Base(LightningModule):
    def __init__(self, given=2):
        super().__init__()
        self.save_hyperparameters()
        self.classes = 2
    def prepare(self, trainer):
        global KEPT
        size = trainer.world_size
{kept}

class Module(Base):
    def on_validation_epoch_end(self, trainer, x):
{used}

class Sampler:
    def __init__(self, trainer):
        self.classes = 10 // trainer.world_size
"""
STOPS = {
    "a dict": ("self.kept = {'ranks': size}", "combine(x); x / self.kept['ranks']"),
    "a later key": ("self.kept = {}; self.kept['n'] = size", "summed(x) / self.kept.get('n')"),
    "a list": ("self.kept = [size]", "x = combine(x); x /= self.kept[0]"),
    "a list's end": ("self.kept = []; self.kept.append(size)", "summed(x).div_(self.kept[0])"),
    "a result": ("self.kept = count_of(trainer)", "mean(summed(x), self.kept)"),
    "arithmetic": ("self.rows = 4 * size", "n = self.rows; summed(x).item() / (3 * n)"),
    "a share": ("self.share = 0.25 / size", "self.share * summed(x)"),
    "a tensor": ("self.kept = torch.tensor(size)", "summed(x) / self.kept.float()"),
    "a buffer": ("self.register_buffer('n', torch.tensor(size))", "summed(x) / self.n"),
    "a global": ("KEPT = size + 0", "summed(x) / KEPT"),
    "a closure": ("self.mean = lambda it: summed(it) / size", "self.mean(x)"),
    "a partial": ("self.mean = partial(mean_of_all, n=size)", "self.mean(x)"),
    "a hyperparameter": ("self.inner = Base(size)", "summed(x) / self.inner.hparams.given"),
    "the devices": (
        "self.args = Namespace(gpus=2); Trainer(devices=self.args.gpus)",
        "summed(x) / self.args.gpus",
    ),
    "a dict of arguments": (
        "self.gpus = 2; n = self.gpus; options = {'devices': n}; Trainer(**options)",
        "summed(x) / self.gpus",
    ),
    "the GPUs": ("self.gpus = 2 + torch.cuda.device_count()", "summed(x) / self.gpus"),
    "before the sum": ("self.kept = [size]", "share = x / self.kept[0]; combine(share)"),
    "its data": ("self.kept = [size]", "combine(x.data); x / self.kept[0]"),
    "the sum's data": ("self.kept = [size]", "summed(x).data / self.kept[0]"),
    "a view in a list": ("self.kept = [size]", "combine([x[:1].detach()]); x / self.kept[0]"),
    "in place": ("self.kept = [size]", "x /= self.kept[0]; summed(x)"),
}
GOES_ON = {
    "an attribute": ("self.ranks = size", "summed(x) / self.ranks"),
    "a global": ("KEPT = size", "summed(x) / KEPT"),
    "read anew": ("self.kept = {'world_size': size}", "summed(x) / trainer.world_size"),
    "counted anew": ("pass", "self.rows = 4 * trainer.world_size; summed(x) / self.rows"),
    "a kept mean": ("pass", "self.score = fresh_mean(x, trainer); self.score * 100"),
    "the same number": ("self.kept = [size]", "summed(x) / self.classes"),
    "another key": ("self.kept = {'n': size, 'm': 2}", "summed(x) / self.kept['m']"),
    "another value": ("self.rows = 8 // size", "summed(x) / 3; torch.ones(1) / self.rows"),
    "a batch's size": ("self.rows = 10 // size", "summed(x) / self.rows"),
    "another length": (
        "Trainer(devices=len('ab')); self.rows = len('abc')",
        "summed(x) / self.rows",
    ),
    "no scaling": ("self.rows = 8 // size", "dict(value=summed(x), batch_size=self.rows)"),
}


@pytest.fixture
def validate(tmp_path, monkeypatch):
    def validate(kept, used, origins=()):
        source = SOURCE.format(kept=indent(kept, " " * 8), used=indent(used, " " * 8))
        (tmp_path / "keeper.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        code = importlib.import_module("keeper")
        trainer, module = SimpleNamespace(world_size=2, global_rank=0, testing=False), code.Module()
        trainer.val_dataloaders = [DataLoader(range(9), 5), DataLoader(range(9), 2)]
        module.prepare(trainer)
        found = KeptRanks(trainer, Origins(origins)).among(Held(module))
        checks = []
        # As in a run, the next frame out is the one that calls the collective.
        code.combine = eval(
            "lambda x: checks.append(check()) or x", {"checks": checks, "check": found.check}
        )
        with View([(trainer, "world_size", 1), *((*it, 1) for it in found.sizes)]):
            module.on_validation_epoch_end(trainer, code.torch.ones(1))
        return checks

    yield validate
    del sys.modules["keeper"]


@pytest.mark.parametrize("case", STOPS)
def test_it_stops(validate, case):
    with pytest.raises(Refusal, match=r"keeper.py:\d+ scales by \w+, which stems from the number"):
        validate(*STOPS[case])


@pytest.mark.parametrize("case", GOES_ON)
def test_it_goes_on(validate, case):
    assert validate(*GOES_ON[case])


def test_a_setting_that_refers_to_the_devices_is_a_world_size(validate):
    origins = {"model.given": Origin("a.yaml", "${trainer.devices}")}
    with pytest.raises(Refusal, match="scales by given"):
        validate("pass", "summed(x) / self.hparams.given", origins)
