import pickle
from multiprocessing import context, reduction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from groundrod.runtime import Refusal
from groundrod.runtime.adapter.loaders import copies
from groundrod.runtime.adapter.loaders.workers import prepare_workers

from warm import linux

VIEWS = {
    "whole": lambda it: it,
    "rows": lambda it: it[100:900],
    "backwards": lambda it: it[::-3, 5:],
    "transposed": lambda it: it.T,
    "plain": np.asarray,
    "bytes": lambda it: it.view(np.uint8)[1:],
}


@pytest.fixture
def sent(monkeypatch):
    """Pickles as for a process that is being started."""
    reducers = "_extra_reducers"
    monkeypatch.setattr(reduction.ForkingPickler, reducers, {})
    monkeypatch.setattr(context, "get_spawning_popen", object)
    copies.share_mapped_files()
    np.save("rows.npy", np.arange(100_000.0).reshape(1000, 100))
    return lambda value: bytes(reduction.ForkingPickler.dumps(value))


@pytest.mark.parametrize("view", VIEWS)
def test_a_mapped_file_goes_by_its_name(sent, view):
    array = VIEWS[view](np.load("rows.npy", mmap_mode="r"))
    assert len(sent(array)) < 1000
    arrived = pickle.loads(sent(array))
    assert (type(arrived), arrived.flags.writeable) == (type(array), False)
    np.testing.assert_array_equal(arrived, array)
    assert len(sent(arrived[1:])) < 1000  # as from a spawned rank to its workers


def test_a_file_that_was_made_for_writing_is_shared_and_not_made_anew(sent):
    array = np.memmap("new.bin", np.int32, "w+", 4100, (5000,))
    array[:] = 7
    pickle.loads(sent(array))[0] = 1
    assert array[:2].tolist() == [1, 7]


@linux
@pytest.mark.parametrize("change", ["private", "copied", "deleted", "replaced"])
def test_what_the_file_no_longer_holds_goes_whole(sent, change):
    array = np.load("rows.npy", mmap_mode="c" if change == "private" else "r")
    array = array.copy() if change == "copied" else array
    if array.flags.writeable:
        array[0] = -1
    else:
        Path("rows.npy").unlink()
    if change == "replaced":
        np.save("rows.npy", np.zeros((1000, 100)))
    np.testing.assert_array_equal(pickle.loads(sent(array)), array)


class Holds:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)


def prepare(rows, method="spawn"):
    prepare_workers(DataLoader(Holds(rows), num_workers=2, multiprocessing_context=method), 0)


@pytest.mark.filterwarnings("error:dataset")
def test_copies_are_named_before_the_workers_start(sent, monkeypatch):
    monkeypatch.setattr(copies, "free_memory", lambda: 10**6)
    monkeypatch.setattr(copies, "free_shared_memory", lambda: 10**5)
    with pytest.raises(Refusal, match=r"dataset\.rows is copied into each of 2 loader worker"):
        prepare(np.load("rows.npy"))
    with pytest.warns(UserWarning, match="mmap_mode"):
        prepare(np.load("rows.npy")[:400])
    with pytest.raises(Refusal, match=r"dataset\.rows goes .* through /dev/shm"):
        prepare(torch.zeros(10**5))
    prepare(np.load("rows.npy", mmap_mode="r"))
    prepare(np.load("rows.npy")[:10])


@linux
def test_forks_share_everything(sent, monkeypatch):
    monkeypatch.setattr(copies, "free_memory", lambda: 1)
    prepare(np.load("rows.npy"), "fork")
