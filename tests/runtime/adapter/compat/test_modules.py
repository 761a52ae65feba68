import pickle
from functools import partial

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.optim import lr_scheduler

from groundrod.runtime.adapter.compat import modules

import tiny


def test_a_modules_members_are_in_its_tables():
    norm = nn.BatchNorm1d(1)
    norm.child = nn.ReLU()
    members = {name for table in modules.MEMBER_TABLES for name in vars(norm)[table]}
    assert {"weight", "running_mean", "child"} <= members


def test_compiling_prefixes_the_keys():
    keys = torch.compile(nn.Linear(1, 1, bias=False)).state_dict()
    assert list(keys) == [f"{modules.COMPILED_PREFIX}weight"]


def test_combined_schedulers_keep_their_parts_under_one_key():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1)
    parts = [lr_scheduler.ExponentialLR(optimizer, gamma) for gamma in (0.5, 0.25)]
    chained = lr_scheduler.ChainedScheduler(parts)
    for combined in (chained, lr_scheduler.SequentialLR(optimizer, parts, [1])):
        states = combined.state_dict()[modules.INNER_SCHEDULERS]
        assert [state["gamma"] for state in states] == [0.5, 0.25]


def test_lightning_calls_the_replaced_training_step(make_trainer, monkeypatch):
    modes = []

    def spy(step, mode):
        return lambda batch: modes.append(mode) or step(batch)

    monkeypatch.setattr(torch, "compile", spy)
    trainer, model = make_trainer(limit_train_batches=2), tiny.Line()
    modules.compile_training_step(model, "default")
    trainer.fit(model, tiny.Points())
    assert modes == ["default"] * 2
    assert "train/loss" in trainer.callback_metrics


def test_writes_are_counted():
    tensor = torch.zeros(1)
    before = modules.write_count(tensor)
    assert modules.write_count(tensor.add_(1)) > before


def test_a_replaced_hook_counts_as_overridden_and_pickles():
    module = LightningModule()
    modules.replace_hook(module, "configure_optimizers", partial(repr_of, module))
    sent = pickle.loads(pickle.dumps(module))
    assert is_overridden("configure_optimizers", sent)
    assert sent.configure_optimizers() == "LightningModule()"


def repr_of(module):
    return repr(module)


def test_optimizers_hooks_are_noticed():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    assert not modules.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(lambda *_: None)
    assert modules.has_step_hooks(optimizer)
