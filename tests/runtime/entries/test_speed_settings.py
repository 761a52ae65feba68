"""The settings that make unchanged code faster keep its results."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from groundrod.runtime import Refusal
from groundrod.runtime.adapter.loaders.workers import with_workers
from groundrod.runtime.common.planning.facts import Facts
from groundrod.runtime.common.planning.request import Request
from groundrod.runtime.common.planning.rules import make_plan

import tunable
from warm import checkpoint, command, linux

ALL = ["run.channels_last=true", "run.fused_optimizer=true", "run.workers=1"]


def train(folder, *settings):
    command("train", tunable.config(), f"run.dir={folder}", *settings)
    return json.loads(Path(folder, "seen.json").read_text())


@linux
@pytest.mark.thorough
def test_settings_take_effect_keep_the_weights_and_resume_exactly():
    two = ["trainer.strategy=ddp_fork", "trainer.devices=2"]
    off = {"channels_last": False, "worker": False, "fused": False, "matmul": "highest"}
    assert train("plain", *two) == off
    assert train("quick", *two, *ALL) == dict.fromkeys(off, True) | {"matmul": "highest"}
    plain, quick = checkpoint("plain"), checkpoint("quick")
    torch.testing.assert_close(quick["state_dict"], plain["state_dict"])
    groups = [it["optimizer_states"][0]["param_groups"] for it in (plain, quick)]
    assert groups[0] == groups[1]

    train("parted", *two, *ALL, "trainer.max_epochs=1")
    command("resume", "parted", "trainer.max_epochs=2")
    weights = checkpoint("parted")["state_dict"]
    torch.testing.assert_close(weights, quick["state_dict"], rtol=0, atol=0)


@linux
def test_settings_under_hogwild():
    settings = ["trainer.strategy=hogwild", "trainer.devices=2", "run.matmul_precision=high"]
    seen = train("run", *settings, *ALL[:2], "model.workers=1", "run.workers=0")
    assert seen == {"channels_last": True, "worker": False, "fused": True, "matmul": "high"}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def test_loaders_whose_batches_depend_on_their_workers_keep_them():
    stream, opened = DataLoader(Stream()), DataLoader([1], num_workers=1, worker_init_fn=print)
    assert with_workers(stream, 2) is stream
    assert with_workers(opened, 0) is opened
    assert (with_workers(opened, 2).num_workers, opened.num_workers) == (2, 1)


def test_auto_workers_are_planned_for_plain_loaders():
    facts, plain = Facts("linux", 8, 1), {"uses_loader": False}
    assert make_plan(facts, Request(**plain)).num_workers == 0
    assert make_plan(facts, Request(**plain, sets_all_workers=True)).num_workers == 7


@pytest.mark.parametrize(("system", "strategy"), [("macos", "auto"), ("linux", "fsdp")])
def test_channels_last_is_refused_where_it_would_be_wrong(system, strategy):
    with pytest.raises(Refusal, match=r"run\.channels_last=False"):
        make_plan(Facts(system, 8, 1), Request(strategy, channels_last=True))
