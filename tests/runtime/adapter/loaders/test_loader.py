import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from groundrod.runtime import loader
from groundrod.runtime.adapter.compat.loaders import seed_each_fetch, with_indices_from
from groundrod.runtime.adapter.loaders.attribute_state import kept_generators
from groundrod.runtime.common.planning.facts import Facts, this_system
from groundrod.runtime.common.planning.request import Request
from groundrod.runtime.common.planning.rules import make_plan
from groundrod.runtime.parallel.schedule import Schedule, rules_for

from forking import as_rank


def in_a_run(made, rank, ranks):
    rules = rules_for(made.batch_sampler, ranks, in_lockstep=True) if ranks > 1 else None
    return with_indices_from(made, Schedule(made, 0, rank, ranks, rules))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 9), st.booleans(), st.booleans())
def test_ranks_get_equally_many_batches_and_each_sample_once(size, ranks, batch, shuffle, drop):
    shards = []
    for rank in range(ranks):
        batches = in_a_run(loader(range(size), batch, shuffle=shuffle, drop_last=drop), rank, ranks)
        shards.append([part.tolist() for part in batches])
        assert len(shards[-1]) == len(batches) == len(shards[0])
    parts = [part for shard in shards for part in shard]
    seen = sorted(index for part in parts for index in part)
    assert all(0 < len(part) <= batch for part in parts)
    if drop and 0 < size // batch < ranks:  # every rank gets a batch, if there is any
        assert (len(parts), len(set(seen))) == (ranks, size - size % batch)
    elif drop:
        assert len(set(seen)) == len(seen) == batch * len(parts) > size - ranks * batch
    elif batch == 1 or size < ranks:
        assert set(seen) == set(range(size))
    else:
        assert seen == list(range(size))


def test_outside_a_run_the_ranks_split_the_rows_as_under_lightning():
    for rank in range(2):
        with as_rank(rank, 2):
            batches = loader(range(7), 2, shuffle=True)
        assert torch.cat(list(batches)).tolist() == list(DistributedSampler(range(7), 2, rank))


class Recording(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.ones(())), []

    def train_dataloader(self):
        return loader(range(9), 4, shuffle=True)

    predict_dataloader = train_dataloader

    def training_step(self, batch):
        self.rows += batch.tolist()
        return self.weight * batch.sum()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.in_fork
def test_a_stock_trainer_shuffles_it_for_each_epoch_and_predicts_with_it():
    trainer = Trainer(accelerator="cpu", max_epochs=2, barebones=True)
    trainer.fit(module := Recording())
    first, second = module.rows[:9], module.rows[9:]
    assert first != second
    predicted = torch.cat(trainer.predict(module)).tolist()
    assert sorted(first) == sorted(second) == sorted(predicted) == list(range(9))


def test_order_follows_the_epoch():
    batches = loader(range(50), 50, shuffle=True)
    first = next(iter(batches)).tolist()
    assert next(iter(batches)).tolist() == first
    batches.sampler.set_epoch(1)
    assert next(iter(batches)).tolist() != first


def test_tensor_dataset_gives_the_same_batches_as_a_dataloader():
    dataset = TensorDataset(torch.randn(10, 3), torch.arange(10))
    torch.testing.assert_close(list(loader(dataset, 4)), list(DataLoader(dataset, 4)))


def test_plan_reaches_the_loader_but_not_data_in_memory():
    make_plan(Facts("windows", cpus=3, gpus=1), Request()).export()
    planned = loader(range(9))
    assert (planned.num_workers, planned.persistent_workers, planned.pin_memory) == (2, False, True)
    assert loader(range(9), persistent_workers=True).persistent_workers
    assert not loader(range(9), num_workers=0, persistent_workers=True).persistent_workers
    assert planned.multiprocessing_context.get_start_method() == "spawn"
    assert loader(TensorDataset(torch.zeros(9))).num_workers == 0
    assert loader(range(9), num_workers=1).num_workers == 1


def draws(batch):
    return [torch.rand(1).item(), np.random.rand(), random.random()]


@pytest.mark.skipif(this_system() != "linux", reason="spawned workers would take a minute")
@pytest.mark.in_fork
def test_workers_draw_their_own_repeatable_numbers():
    seed_each_fetch(kept_generators)
    make_plan(Facts("linux", cpus=8), Request(num_workers=2)).export()

    def numbers(rank):
        torch.manual_seed(0)
        batches = in_a_run(loader(range(4), collate_fn=draws), rank, 2)
        return [x for batch in batches for x in batch]

    first = numbers(0)
    assert first == numbers(0)
    assert len(set(first + numbers(1))) == 12
