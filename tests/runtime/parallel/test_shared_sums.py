import os
import tempfile
from pathlib import Path

import pytest
import torch
from torch import distributed

from groundrod.runtime.adapter.compat.stacks import is_lost_peer
from groundrod.runtime.parallel.peers import OutOfStep
from groundrod.runtime.parallel.shared_sums import shared_sums

from forking import on_ranks
from warm import linux

pytestmark = linux


def values(rank, size, dtype):
    return (100 * torch.randn(size, generator=torch.Generator().manual_seed(rank))).to(dtype)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_every_rank_gets_the_sum_that_is_rounded_once(ranks):
    def add(rank):
        tempfile.tempdir = tempfile.mkdtemp(dir=".")
        sums = shared_sums(rank, ranks)
        assert not [*Path(tempfile.tempdir).iterdir()]
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            for size in (0, 1, 7, 2**19 + 3):
                divisor = ranks if dtype.is_floating_point else 1
                sums.add(own := values(rank, size, dtype), divisor)
                total = sum(values(it, size, dtype).double() for it in range(ranks))
                assert torch.equal(own, (total / divisor).to(dtype)), (dtype, size)

    on_ranks(ranks, add)


@pytest.mark.parametrize(("broken", "where"), [("mkfifo", 0), ("open", 0), ("open", 1)])
def test_no_rank_uses_it_if_one_cannot(broken, where):
    def refuse(*_, **__):
        raise PermissionError

    def make(rank):
        if rank == where:
            setattr(os, broken, refuse if broken == "mkfifo" else only_for_pipes(os.open, refuse))
        assert shared_sums(rank, 2) is None

    on_ranks(2, make)


def only_for_pipes(stock, instead):
    return lambda name, *rest, **more: (instead if Path(name).is_fifo() else stock)(
        name, *rest, **more
    )


def test_other_sizes_and_a_rank_that_has_gone_are_errors():
    def add(rank):
        sums = shared_sums(rank, 2)
        with pytest.raises(OutOfStep, match="different sizes"):
            sums.add(torch.ones(3 + rank))
        distributed.barrier()
        if rank == 0:
            with pytest.raises(ConnectionError) as error:
                sums.add(torch.ones(3))
            assert is_lost_peer(error.value)

    on_ranks(2, add)
