"""Our strategies in ranks that outlive a `fit`, as those of a script with stages or folds do."""

import os
from multiprocessing import current_process

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed, nn
from torch.utils.data import DataLoader

from groundrod.runtime import HogwildStrategy, Safeguards
from groundrod.runtime.adapter.compat.patching import mix_into
from groundrod.runtime.adapter.ddp_strategy import OneModelStrategy
from groundrod.runtime.parallel import peers

from forking import on_ranks
from warm import linux

pytestmark = [linux, pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(120)]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "use_distributed_sampler": False}
ROWS = torch.linspace(-1, 1, 32).reshape(16, 2)
both_ways = pytest.mark.parametrize("new_trainer", [False, True])


class Started:
    """The ranks are running already, so nothing is launched."""

    def _configure_launcher(self):
        pass


class UsersDDP(Started, DDPStrategy):
    pass


class UsersHogwild(Started, HogwildStrategy):
    pass


def join(rank):
    os.environ["LOCAL_RANK"] = str(rank)
    current_process().authkey = os.urandom(32)  # as in ranks that were started as commands


def two_stages(module, between, new_trainer, **options):
    def make(epochs):
        return Trainer(max_epochs=epochs, callbacks=[Safeguards()], **QUIET, **options)

    options |= {"accelerator": "cpu"}
    trainer = make(1)
    trainer.fit(module)
    between()
    if new_trainer:
        trainer.strategy.accelerator = None  # or Lightning refuses a strategy that was used
        trainer = make(2)
    else:
        trainer.fit_loop.max_epochs = 3
    trainer.fit(module)
    return trainer


class Staged(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(2, 3).requires_grad_(False), nn.Linear(3, 1)

    def training_step(self, rows):
        return (self.head(self.body(rows).tanh()) - rows[:, :1]).square().mean()

    def train_dataloader(self):
        ranks = self.trainer.world_size
        return DataLoader(ROWS[self.global_rank :: ranks], batch_size=4 // ranks)

    def configure_optimizers(self):
        return torch.optim.SGD([it for it in self.parameters() if it.requires_grad], 0.1, 0.9)


@both_ways
@pytest.mark.parametrize("static_graph", [False, True])
def test_two_fits_on_two_ranks_end_as_on_one_process(new_trainer, static_graph):
    def run(rank):
        join(rank)
        alone, shared, groups = Staged(), Staged(), []
        new_group = peers.new_group
        peers.group()
        peers.new_group = lambda: groups.append(1) or new_group()
        strategy = mix_into(UsersDDP(static_graph=static_graph), OneModelStrategy)

        def between():
            shared.requires_grad_()
            mix_into(strategy, OneModelStrategy)

        two_stages(shared, between, new_trainer, strategy=strategy.checking("stop"), devices=2)
        assert len(groups) == 1
        two_stages(alone, alone.requires_grad_, new_trainer, devices=1)
        torch.testing.assert_close(shared.state_dict(), alone.state_dict())
        assert not torch.equal(shared.body.weight, Staged().body.weight)

    on_ranks(2, run)


class Counting(LightningModule):
    """Each worker adds 1 in each step. It brings the same optimizer to every fit."""

    def __init__(self):
        super().__init__()
        self.counts = nn.ParameterList(torch.zeros(()) for _ in range(2))
        self.optimizer = torch.optim.SGD(self.parameters(), 1)

    def training_step(self, rows):
        return -self.counts[self.global_rank]

    def train_dataloader(self):
        return DataLoader(ROWS[: 3 + self.global_rank])

    def configure_optimizers(self):
        return self.optimizer

    @torch.no_grad()
    def add_100(self):
        for count in self.counts:
            count += 100


@both_ways
@pytest.mark.parametrize("replica", [None, "cpu:1"])
def test_hogwild_loses_and_doubles_no_update_in_a_second_fit(new_trainer, replica):
    def run(rank):
        join(rank)
        module, strategy = Counting(), UsersHogwild(replica)
        trainer = two_stages(module, module.add_100, new_trainer, strategy=strategy, devices=2)
        assert [it.item() for it in module.counts] == [109, 112]
        assert strategy.root_device == torch.device("cpu")  # or the CPU accelerator would refuse
        assert not module.optimizer._optimizer_step_pre_hooks

        trainer.fit(module)  # which has nothing left to do
        module.add_100()
        distributed.barrier()
        assert [it.item() for it in module.counts] == [209, 212]

    on_ranks(2, run)
