from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from groundrod.runtime import Refusal
from groundrod.runtime.adapter.compat.loaders import (
    frames_in_worker,
    keep_errors_whole,
    predict_with_loaders_as_given,
    seed_each_fetch,
    set_sampler_epoch,
    with_indices_from,
)
from groundrod.runtime.parallel.seeded_indices import for_this_process

from warm import linux


def test_a_batch_is_fetched_with_its_own_random_numbers():
    def draw(indices):
        return next(iter(DataLoader(range(1), batch_sampler=[indices], collate_fn=noise)))

    def noise(rows):
        return torch.rand(2).tolist()

    with patch.object(_MapDatasetFetcher, "fetch", _MapDatasetFetcher.fetch):
        seed_each_fetch.__wrapped__(lambda fetcher: [])
        first, again, other = (draw(for_this_process([0], (seed,))) for seed in (1, 1, 2))
        assert first == again != other
        for_this_process([0], (1,))
        assert draw([0]) != first  # the indices of another loader


@pytest.mark.parametrize(("batch_size", "indices"), [(2, [[3], [1, 0]]), (None, [3, 1])])
def test_copy_of_a_loader_takes_other_indices_without_its_constructor(batch_size, indices):
    class Own(DataLoader):
        def __init__(self):
            super().__init__(torch.arange(4), batch_size)

    loader = Own()
    twin = with_indices_from(loader, indices)
    assert (type(twin), len(twin), [batch.tolist() for batch in twin]) == (Own, 2, indices)
    assert torch.hstack(list(loader)).tolist() == [0, 1, 2, 3]


def test_epoch_reaches_a_sampler():
    loader = DataLoader(range(4), 2, sampler=DistributedSampler(range(4), 1, 0))
    set_sampler_epoch(loader, 7)
    assert loader.sampler.epoch == 7


def load_raising(error):
    def collate(batch):
        raise error

    options = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: keep_errors_whole()}
    return list(DataLoader(range(1), num_workers=1, collate_fn=collate, timeout=60, **options))


@linux
def test_refusal_comes_whole_from_a_worker_and_other_errors_keep_their_traceback():
    class Local(Refusal):
        pass

    with pytest.raises(Refusal) as caught:
        load_raising(Refusal("it is bad.", "a good one"))
    assert (caught.value.problem, caught.value.fix) == ("it is bad.", "a good one")
    with pytest.raises(Refusal, match=r"^it is bad\.$"):
        load_raising(Local("it is bad."))
    with pytest.raises(ValueError, match="in collate") as caught:
        load_raising(ValueError("it is bad."))
    assert frames_in_worker(caught.value)[-1].line == "raise error"


def test_a_predict_loader_is_not_built_again(make_trainer):
    class Positional(LightningModule):
        def predict_dataloader(self):
            return DataLoader(range(3), 2)

        def predict_step(self, batch):
            return batch.tolist()

    with pytest.raises(MisconfigurationException, match="batch_size"):
        make_trainer().predict(Positional())
    predict_with_loaders_as_given(trainer := make_trainer())
    assert trainer.predict(Positional()) == [[0, 1], [2]]
