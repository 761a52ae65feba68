"""`meta` tensors stand in for device tensors."""

import os
import re
import subprocess
import sys
import threading
import tracemalloc
from collections import OrderedDict, defaultdict, namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from groundrod.runtime import HogwildStrategy, Refusal, loader
from groundrod.runtime.adapter.safeguards import boundary

import tiny
from harness import TESTS, tiny_config, train
from warm import command, linux

Pair = namedtuple("Pair", "left right")


class Holder:
    def __init__(self, **parts):
        vars(self).update(parts)

    def collate(self, batch):
        return batch


class Tidy(Holder):
    def __getstate__(self):
        return {}


class OnDevice(tiny.Line):
    def __init__(self):
        super().__init__()
        self.cache = {"mask": torch.ones(2, device="meta")}

    def collate(self, batch):
        return batch


class BoundCollate(tiny.Points):
    def train_dataloader(self):
        owner = Holder(params=torch.ones(2, device="meta"))
        return DataLoader(range(8), num_workers=1, collate_fn=owner.collate)


class SeesNoGpu(tiny.Line):
    def training_step(self, batch):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1"
        assert not torch.cuda.is_initialized()
        return super().training_step(batch)


def local_instance():
    class Local:
        pass

    return Local()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (
            lambda: Holder(a=[1, {"b": torch.ones(1, device="meta")}]),
            "it.a[1]['b'] is on the device",
        ),
        (lambda: torch.nn.Sequential(torch.nn.Linear(1, 1, device="meta")), "it.0.weight is on"),
        (lambda: Holder(transform=lambda x: x), "it.transform is a lambda"),
        (lambda: partial(print, end=lambda: 0), "it.keywords['end'] is a lambda"),
        (lambda: Holder(part=local_instance()), "it.part is of the local class"),
        (lambda: Holder(file=sys.__stdout__), "it.file is an open file"),
        (lambda: Holder(lock=threading.Lock()), "it.lock is a lock"),
    ],
)
def test_what_cannot_cross_is_named_by_its_path(make, expected):
    with pytest.raises(Refusal, match=re.escape(expected)) as caught:
        boundary.check({"it": make()}, "spawn", "a worker")
    assert caught.value.fix


def test_no_false_alarm_and_no_copy():
    cycle = Holder(array=np.zeros(10**7), tensor=torch.zeros(10**7), blob=bytes(10**7))
    cycle.self = cycle
    fine = [cycle, Tidy(lock=threading.Lock()), tiny.Line(), Pair(1, Path("a")), re.compile("a")]
    fine += [OrderedDict(a=1), defaultdict(list), torch.Generator(), np.random.default_rng(0)]
    fine += [v2.Compose([v2.Resize(2)]), torch.multiprocessing.get_context("spawn").Lock(), len]
    tracemalloc.start()
    boundary.check({"it": fine}, "spawn", "a worker")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    boundary.check({"it": Holder(f=lambda: 0, lock=threading.Lock())}, "fork", "a worker")


@linux
@pytest.mark.parametrize("strategy", ["hogwild", "ddp_spawn"])
def test_f1_device_tensor_in_a_model_is_refused_before_any_worker_starts(strategy):
    settings = [f"model._target_={__name__}.OnDevice", f"trainer.strategy={strategy}"]
    assert "model.cache['mask']" in command("train", tiny_config(), *settings, expect=2).output


def test_f1_by_hand():
    trainer = Trainer(accelerator="cpu", devices=2, strategy=HogwildStrategy(), logger=False)
    with pytest.raises(Refusal, match=r"model\.cache"):
        trainer.fit(OnDevice(), tiny.Points())


@pytest.mark.warm
@pytest.mark.thorough
def test_f2_spawned_hogwild_replicas_train_with_loader_workers():
    settings = ["trainer.strategy=hogwild", "trainer.devices=2", "data.num_workers=1"]
    run = train(tiny_config(), *settings, "hogwild.replicas=true", "hogwild.start_method=spawn")
    assert run.metrics["test/loss"] < 1e-3
    assert all(run.read("rank1.json")["in_worker"])


@linux
def test_f3_cpu_run_hides_the_gpus_from_its_forked_workers():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    settings = [f"model._target_={__name__}.SeesNoGpu", "trainer.strategy=hogwild"]
    assert command("train", tiny_config(), *settings).read("plan.json")["start_method"] == "fork"


@linux
def test_f4_bound_collate_fn_is_named_in_the_helper_and_in_a_plain_loader():
    with pytest.raises(Refusal, match=r"collate_fn\.__self__\.cache.*\n.*bound method"):
        loader(range(8), num_workers=1, collate_fn=OnDevice().collate)
    run = command("train", tiny_config(), f"data._target_={__name__}.BoundCollate", expect=1)
    assert "collate_fn.__self__.params" in run.output
    assert "Traceback" not in run.output


@pytest.mark.preloaded
def test_script_without_a_main_guard_gets_one_message():
    Path("script.py").write_text(
        "import lightning, tiny\nfrom groundrod.runtime import HogwildStrategy\n"
        "trainer = lightning.Trainer(accelerator='cpu', devices=2, strategy=HogwildStrategy())\n"
        "trainer.fit(tiny.Line(), tiny.Points())\n"
    )
    os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS), *sys.path])
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=200
    )
    assert done.returncode
    assert done.stderr.count("script.py has no main guard") == 1
