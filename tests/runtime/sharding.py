"""A pytest plugin with the fixture that talks the planner and Lightning into FSDP on CPUs."""

import os

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from torch.distributed import fsdp

from groundrod.runtime.common.planning import rules

DEVICE = torch.device("cpu")


class Forked(_Launcher):
    """Like Lightning's launcher, but it spares the second rank its imports."""

    is_interactive_compatible = False

    def launch(self, function, *arguments, trainer, **options):
        if "LOCAL_RANK" not in os.environ:
            os.environ["MASTER_PORT"] = str(trainer.strategy.cluster_environment.main_port)
            further = (it for it in range(1, trainer.strategy.num_processes) if os.fork() == 0)
            os.environ["LOCAL_RANK"] = str(next(further, 0))
        return function(*arguments, **options)

    def kill(self, signum):
        pass


@pytest.fixture
def fsdp_on_the_cpu(monkeypatch):
    def fork_the_second_rank(strategy):
        strategy._launcher = Forked()

    wrapper = fsdp.FullyShardedDataParallel
    init = wrapper.__init__

    def with_cpu(self, *arguments, **options):
        init(self, *arguments, **options | {"device_id": DEVICE})

    monkeypatch.setattr(rules, "_accelerator", lambda *_: ("cpu", "for this test"))
    monkeypatch.setattr(FSDPStrategy, "_configure_launcher", fork_the_second_rank)
    monkeypatch.setattr(ModelParallelStrategy, "_configure_launcher", fork_the_second_rank)
    monkeypatch.setattr(wrapper, "__init__", with_cpu)
