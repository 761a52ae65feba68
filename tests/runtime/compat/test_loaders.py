import pytest
from torch.utils.data import BatchSampler, DataLoader

from groundrod.runtime import Refusal
from groundrod.runtime.compat.loaders import keep_errors_whole, set_batch_sampler

from warm import linux


def test_batch_sampler_is_replaced_though_dataloader_forbids_it():
    loader, batches = DataLoader(range(4), 2), BatchSampler([3, 2, 1], 3, False)
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_sampler = batches
    set_batch_sampler(loader, batches)
    assert [batch.tolist() for batch in loader] == [[3, 2, 1]]
    assert list(loader.sampler) == [0, 1, 2, 3]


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
    with pytest.raises(ValueError, match="in collate"):
        load_raising(ValueError("it is bad."))
